"""Questions from files: one a line, as Laya's datasets have them, or several about one `state`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from actcache.data.answers import Readings, choose_answers
from actcache.data.fields import as_list, lowered
from actcache.data.images import ImageFile, ImageFinder, load_image, looks_like_image, pixel_digest
from actcache.data.sources import Data, Record, Source, open_source
from actcache.heads.questions import Question, State
from actcache.runtime.errors import ActcacheError, blaming
from actcache.runtime.hashes import digest, digest_json
from actcache.stats.splits import Origins

GROUPS = ("group", "scene_id", "image_id")
COLUMNS = {"id", "image", "images", "state", "state_text", "question", "questions", *GROUPS}
COLUMNS |= {"label", "labels", "target", "targets"}
IMAGE_NAMES = re.compile("image|img|photo|picture")


class Query(NamedTuple):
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
    def default_group(self) -> str:
        if self.state.images:
            return self.state.images[0].digest
        return digest((self.state.text or self.question.instructions).encode(errors="replace"))


def origins_of(queries: Sequence[Query]) -> Origins:
    """An query's subjects are digests of its images' bytes and pixels; or else of its text; or else of its question."""

    @cache
    def image_digests(image: ImageFile) -> list[str]:
        return [image.digest, pixel_digest(load_image(image))]

    def subjects(query: Query) -> list[str]:
        if query.state.images:
            with blaming(query.source):
                return [name for image in query.state.images for name in image_digests(image)]
        return [query.default_group if query.state.text else digest_json(query.question)]

    return Origins.of([query.group for query in queries], [subjects(query) for query in queries])


def input_digests(queries: Sequence[Query]) -> np.ndarray:
    """Of each query's whole input, which stands where a lens has a state's prefix."""
    digests = (digest_json([query.state.image_key, query.state.text, query.question]) for query in queries)
    return np.array([int(each[:16], 16) for each in digests], np.uint64)


def open_questions(data: Data) -> Source:
    return open_source(data, ["question", "questions"])


def read_items(source: Source, scratch: Path, *, labelled: bool = True) -> list[Query]:
    """`scratch` is where embedded images wait while they are in use."""
    finder = ImageFinder(scratch)
    queries: list[Query] = []
    labels: list[tuple[Readings, Any]] = []
    for number, record in enumerate(source.records):
        with blaming(record.place):
            fields = lowered(record.read())
            for query, label, target in _items(fields, record, number, finder):
                queries.append(query)
                if labelled:
                    labels.append((_read_label(query, label, record), target))
    if not queries:
        raise ActcacheError(f"{source.name} is empty")
    return _with_labels(queries, labels) if labelled else queries


def parse_questions(questions: Any, form: str = "json") -> dict[str, Question]:
    if not isinstance(questions, Mapping) or not questions:
        raise ActcacheError("`questions` maps each question's id to the question")
    parsed = {}
    for name, question in questions.items():
        with blaming(f"question {name!r}"):
            parsed[name] = Question.parse(question, form)
    return parsed


def _items(
    fields: dict[str, Any], record: Record, number: int, finder: ImageFinder
) -> Iterator[tuple[Query, Any, Any]]:
    """A record's questions, each with its label and its target as they are written."""
    state = _state(fields, record, finder)
    if fields.get("questions") is not None:
        questions = parse_questions(_from_cell(fields["questions"], record), record.form)
        labels = _from_cell(fields.get("labels"), record)
        targets = _from_cell(fields.get("targets"), record)
    else:
        questions = {"question": Question.parse(fields.get("question"), record.form)}
        labels = {"question": fields.get("label")}
        targets = {"question": fields.get("target")}
    group = next((str(fields[name]) for name in GROUPS if fields.get(name) is not None), "")
    if isinstance(targets, Mapping) and (strays := targets.keys() - questions.keys()):
        raise ActcacheError(f"`targets` names {min(strays)!r}, which is not one of the questions")
    for name, question in questions.items():
        query = Query(state, question, record.place, name, fields.get("id", number))
        label = labels.get(name) if isinstance(labels, Mapping) else None
        target = targets.get(name) if isinstance(targets, Mapping) else targets
        yield query._replace(group=group or query.default_group), label, target


def _state(fields: dict[str, Any], record: Record, finder: ImageFinder) -> State:
    given = _from_cell(fields.get("state"), record)
    loose = {"image": fields.get("image"), "images": as_list(fields.get("images")) or None}
    loose = {name: value for name, value in loose.items() if value is not None}
    if fields.get("state_text"):
        loose["context"] = fields["state_text"]
    if given is not None and loose:
        raise ActcacheError("it has a `state`, so its images and text belong in there")
    if record.form == "table" and isinstance(given, str) and looks_like_image(given):
        raise ActcacheError("its `state` is an image's path, which would be read as text; name the column `image`")
    state = State.parse(loose if given is None else given, finder, record.base)
    if state.images:
        return state
    for name, value in fields.items():
        if name in COLUMNS or value is None:
            continue
        could_be_the_state = given is None and (not state.text or IMAGE_NAMES.match(name))
        if could_be_the_state or looks_like_image(value):
            raise ActcacheError(
                f"it has no `image`, and `{name}` is not read; rename that `image` or `state_text`, or use `state`"
            )
    if given is None and not state.text:
        raise ActcacheError('it has no `image`, `state_text` or `state`; a question about nothing has "state": {}')
    return state


def _from_cell(value: Any, record: Record) -> Any:
    """A table's cell holds a map as JSON."""
    if record.form == "table" and isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            return json.loads(value)
        except ValueError:
            raise ActcacheError(f"{value[:40]!r} is not valid JSON") from None
    return value


def _read_label(query: Query, label: Any, record: Record) -> Readings:
    if label is None:
        raise ActcacheError(
            "it has no `label`" if query.name == "question" else f"`labels` has none for {query.name!r}"
        )
    return query.question.read_label(label, record.place, record.form)


def _with_labels(queries: list[Query], labels: list[tuple[Readings, Any]]) -> list[Query]:
    """Whether labels are names or indices is decided once for all the questions that have the same options."""
    alike = defaultdict(list)
    for number, query in enumerate(queries):
        alike[query.question.names, query.question.descriptions].append(number)
    labelled = list(queries)
    for numbers in alike.values():
        chosen = choose_answers([labels[number][0] for number in numbers], "save the file as JSONL")
        for number, label in zip(numbers, chosen, strict=True):
            query = queries[number]
            with blaming(query.source):
                target = _target(labels[number][1], label, len(query.question.names))
            labelled[number] = query._replace(label=label, target=target)
    return labelled


def _target(given: Any, label: int, count: int) -> tuple[float, ...]:
    if given is None:
        return tuple(float(at == label) for at in range(count))
    numbers = as_list(given)
    values = np.array([value if type(value) in (int, float) else np.nan for value in numbers], float)
    if len(values) != count or not (np.isfinite(values).all() and values.min() >= 0 and values.sum() > 0):
        raise ActcacheError(f"`target` must be {count} numbers, one for each option, none negative and not all 0")
    return tuple((values / values.sum()).tolist())
