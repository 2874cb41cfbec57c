"""Questions from files: one a line, as Laya's datasets have them, or several about one `state`."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from actcache.data.fields import as_list, lowered
from actcache.data.images import ImageFinder, looks_like_image
from actcache.data.sources import Data, open_source
from actcache.heads.questions import Question, State
from actcache.runtime.errors import ActcacheError, blaming
from actcache.runtime.hashes import digest

GROUPS = ("group", "scene_id", "image_id")
COLUMNS = {"id", "image", "images", "state", "state_text", "question", "questions", *GROUPS}
COLUMNS |= {"label", "labels", "target", "targets"}
IMAGE_NAMES = re.compile("image|img|photo|picture")


class Item(NamedTuple):
    """One question about one state."""

    state: State
    question: Question
    source: str = ""
    name: str = "question"
    record_id: Any = None
    group: str = ""
    label: int = -1
    target: tuple[float, ...] = ()

    @property
    def subjects(self) -> list[str]:
        """Digests of its images, or else of its text. They outlast a change of ids or groups."""
        text = self.state.text or self.question.instructions
        return [image.digest for image in self.state.images] or [digest(text.encode(errors="replace"))]


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Embedded images wait here while they are in use."""
    with tempfile.TemporaryDirectory(prefix="actcache-") as folder:
        yield Path(folder)


def read_items(data: Data, scratch: Path, *, labelled: bool = True) -> list[Item]:
    source, items = open_source(data, ["question", "questions"]), list[Item]()
    finder = ImageFinder(source.base, scratch)
    for number, (place, record) in enumerate(source.records):
        with blaming(place):
            items += _items(lowered(record), place, number, finder, labelled, source.form)
    if not items:
        raise ActcacheError(f"{source.name} is empty")
    return items


def parse_questions(questions: Any, form: str = "json") -> dict[str, Question]:
    if not isinstance(questions, Mapping) or not questions:
        raise ActcacheError("`questions` maps each question's id to the question")
    parsed = {}
    for name, question in questions.items():
        with blaming(f"question {name!r}"):
            parsed[name] = Question.parse(question, form)
    return parsed


def _items(
    record: dict[str, Any], place: str, number: int, finder: ImageFinder, labelled: bool, form: str
) -> Iterator[Item]:
    state = _state(record, finder)
    if record.get("questions") is not None:
        questions = parse_questions(record["questions"], form)
        labels, targets = record.get("labels"), record.get("targets")
    else:
        questions = {"question": Question.parse(record.get("question"), form)}
        labels, targets = ({"question": record.get(field)} for field in ("label", "target"))
    group = next((str(record[field]) for field in GROUPS if record.get(field) is not None), "")
    if isinstance(targets, Mapping) and (strays := targets.keys() - questions.keys()):
        raise ActcacheError(f"`targets` names {min(strays)!r}, which is not one of the questions")
    for name, question in questions.items():
        item = Item(state, question, place, name, record.get("id", number))
        item = item._replace(group=group or item.subjects[0])
        if labelled:
            if not isinstance(labels, Mapping) or labels.get(name) is None:
                raise ActcacheError("it has no `label`" if name == "question" else f"`labels` has none for {name!r}")
            label = question.index_of(labels[name], form)
            given = targets.get(name) if isinstance(targets, Mapping) else targets
            item = item._replace(label=label, target=_target(given, label, len(question.names)))
        yield item


def _state(record: dict[str, Any], finder: ImageFinder) -> State:
    loose = {"image": record["image"]} if record.get("image") is not None else {"images": as_list(record.get("images"))}
    loose |= {"context": record["state_text"]} if record.get("state_text") else {}
    if record.get("state") is not None and loose != {"images": []}:
        raise ActcacheError("it has a `state`, so its images and text belong in there")
    state = State.parse(loose if record.get("state") is None else record["state"], finder)
    unread = [name for name, value in record.items() if name not in COLUMNS and value is not None]
    missed = [name for name in unread if not state.text or IMAGE_NAMES.match(name) or looks_like_image(record[name])]
    if missed and not state.images and record.get("state") is None:
        raise ActcacheError(
            f"it has no `image`, and `{missed[0]}` is not read; rename that `image` or `state_text`, or give a `state`"
        )
    return state


def _target(given: Any, label: int, count: int) -> tuple[float, ...]:
    if given is None:
        return tuple(float(at == label) for at in range(count))
    numbers = as_list(given)
    values = np.array([value if type(value) in (int, float) else np.nan for value in numbers], float)
    if len(values) != count or not (np.isfinite(values).all() and values.min() >= 0 and values.sum() > 0):
        raise ActcacheError(f"`target` must be {count} numbers, one for each option, none negative and not all 0")
    return tuple((values / values.sum()).tolist())
