"""Queries from files: one question a record, as Laya's datasets have them, or several about one `state`.

A field that would be misread or passed over is refused, with its record's place.
"""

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
from actcache.data.items import Item, is_item, read_items
from actcache.data.marks import numbered_images, numbered_parts
from actcache.data.sources import Data, Record, Source, open_source
from actcache.heads.questions import Question, State
from actcache.runtime.errors import ActcacheError, blaming
from actcache.runtime.hashes import digest, digest_json
from actcache.stats.splits import Origins

GROUPS = ("group", "scene_id", "image_id")
COLUMNS = {
    *("id", *GROUPS),
    *("image", "images", "state", "state_text"),
    *("question", "questions", "label", "labels", "target", "targets"),
}
IMAGE_NAMES = re.compile("image|img|photo|picture")
SINGLE_QUESTION = "question"
"""The id of a record's question, if it has only that one."""


class Query(NamedTuple):
    """One question about one state."""

    state: State
    question: Question
    source: str = ""
    """Its record's place, for messages."""
    name: str = SINGLE_QUESTION
    record_id: Any = None
    group: str = ""
    label: int = -1
    target: tuple[float, ...] = ()
    """A probability for each option."""

    @property
    def default_group(self) -> str:
        """The digest of its first image, or else of its text, or else of its instructions."""
        if self.state.images:
            return self.state.images[0].digest
        text = self.state.text or self.question.instructions
        return digest(text.encode(errors="replace"))


class WrittenLabel(NamedTuple):
    """A label and a target as a record has them. What the label means may depend on the rest of the file."""

    readings: Readings
    target: Any
    in_table: bool


def origins_of(queries: Sequence[Query]) -> Origins:
    """A query's subjects are digests of its images' bytes and pixels; or else of its text; or else of its question."""

    @cache
    def image_digests(image: ImageFile) -> list[str]:
        return [image.digest, pixel_digest(load_image(image))]

    def subjects(query: Query) -> list[str]:
        if query.state.images:
            with blaming(query.source):
                return [name for image in query.state.images for name in image_digests(image)]
        if query.state.text:
            return [query.default_group]
        return [digest_json(query.question)]

    return Origins.of([query.group for query in queries], [subjects(query) for query in queries])


def input_digests(queries: Sequence[Query]) -> np.ndarray:
    """64 bits for each query's whole input, which stands where a lens has a state's prefix."""
    digests = [digest_json([query.state.image_key, query.state.text, query.question]) for query in queries]
    return np.array([int(each[:16], 16) for each in digests], np.uint64)


def open_questions(data: Data) -> Source:
    return open_source(data, ["question", "questions"])


def read_queries(source: Source, scratch: Path, *, labelled: bool = True) -> list[Query]:
    """`scratch` is where embedded images wait while they are in use."""
    finder = ImageFinder(scratch)
    queries: list[Query] = []
    labels: list[WrittenLabel] = []
    for number, record in enumerate(_with_questions(source.records)):
        with blaming(record.place):
            for query, label, target in _record_queries(record, number, finder):
                queries.append(query)
                if labelled:
                    labels.append(WrittenLabel(_read_label(query, label, record), target, record.form == "table"))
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


def _with_questions(records: Iterator[Record]) -> Iterator[Record]:
    """The records, with each multiple-choice item as a `choice` among its options."""
    remedy = "write the answers as letters"
    for record, item in read_items(records, {}, "auto", remedy, is_item):
        with blaming(record.place):
            asked = record._replace(value=_as_choice(item), form="json") if item else record
        yield asked


def _as_choice(item: Item) -> dict[str, Any]:
    images = [image for name in ("image", "images") for image in as_list(item.columns.get(name))]
    if numbered := numbered_images(item.columns):
        _, images = numbered_parts(" ".join([item.question, *item.options]), numbered)
    state = {"images": images} | ({"context": item.hint} if item.hint else {})
    question = {"type": "choice", "instructions": item.question, "criteria": item.options}
    groups = {name: value for name, value in item.columns.items() if name.lower() in GROUPS}
    return groups | {"id": item.name, "state": state, "question": question, "label": item.correct}


def _record_queries(record: Record, number: int, finder: ImageFinder) -> Iterator[tuple[Query, Any, Any]]:
    """A record's queries, each with its label and its target as they are written."""
    fields = lowered(record.read())
    state = _state(fields, record, finder)
    if fields.get("questions") is not None:
        questions = parse_questions(_from_cell(fields["questions"], record), record.form)
        labels = _from_cell(fields.get("labels"), record)
        targets = _from_cell(fields.get("targets"), record)
        unused = ["question", "target"]
    else:
        questions = {SINGLE_QUESTION: Question.parse(fields.get("question"), record.form)}
        labels = {SINGLE_QUESTION: fields.get("label")}
        targets = {SINGLE_QUESTION: fields.get("target")}
        unused = ["targets"]
    if isinstance(targets, Mapping) and (strays := targets.keys() - questions.keys()):
        raise ActcacheError(f"`targets` names {min(strays)!r}, which is not one of the questions")
    for name in unused:
        if fields.get(name) is not None:
            raise ActcacheError(
                f"`{name}` would not be read; give `question` and `target`, or `questions` and `targets`"
            )
    group = next((str(fields[name]) for name in GROUPS if fields.get(name) is not None), "")
    for name, question in questions.items():
        query = Query(state, question, source=record.place, name=name, record_id=fields.get("id", number))
        label = labels.get(name) if isinstance(labels, Mapping) else None
        target = targets.get(name) if isinstance(targets, Mapping) else targets
        yield query._replace(group=group or query.default_group), label, target


def _state(fields: dict[str, Any], record: Record, finder: ImageFinder) -> State:
    """From the record's `state`, or else from its `image`, `images` and `state_text`."""
    whole = _from_cell(fields.get("state"), record)
    parts = {}
    if fields.get("image") is not None:
        parts["image"] = fields["image"]
    if images := as_list(fields.get("images")):
        parts["images"] = images
    if fields.get("state_text"):
        parts["context"] = fields["state_text"]
    if whole is not None and parts:
        raise ActcacheError("it has a `state`, so its images and text belong in there")
    if record.form == "table" and isinstance(whole, str) and looks_like_image(whole):
        raise ActcacheError("its `state` is an image's path, which would be read as text; name the column `image`")
    state = State.parse(parts if whole is None else whole, finder, record.base)
    if not state.images:
        _require_nothing_missed(fields, has_state=whole is not None, has_text=bool(state.text))
    return state


def _require_nothing_missed(fields: dict[str, Any], has_state: bool, has_text: bool) -> None:
    """For a record with no image: no column that is not read may hold what its author took for the state."""
    for name, value in fields.items():
        if name in COLUMNS or value is None:
            continue
        could_be_the_state = not has_state and (not has_text or IMAGE_NAMES.match(name))
        if could_be_the_state or looks_like_image(value):
            raise ActcacheError(
                f"it has no `image`, and `{name}` is not read; rename that `image` or `state_text`, or use `state`"
            )
    if not has_state and not has_text:
        raise ActcacheError('it has no `image`, `state_text` or `state`; a question about nothing has "state": {}')


def _from_cell(value: Any, record: Record) -> Any:
    """A table's cell holds a map as JSON."""
    if record.form == "table" and isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            return json.loads(value)
        except ValueError:
            raise ActcacheError(f"{value[:40]!r} is not valid JSON") from None
    return value


def _read_label(query: Query, label: Any, record: Record) -> Readings:
    if label is None and query.name == SINGLE_QUESTION:
        raise ActcacheError("it has no `label`")
    if label is None:
        raise ActcacheError(f"`labels` has none for {query.name!r}")
    return query.question.read_label(label, record.place, record.form)


def _with_labels(queries: list[Query], labels: list[WrittenLabel]) -> list[Query]:
    """Whether labels are names or indices is decided once for all the questions that have the same options."""
    by_options = defaultdict(list)
    for index, query in enumerate(queries):
        by_options[query.question.names, query.question.descriptions].append(index)
    labelled = list(queries)
    for indices in by_options.values():
        chosen = _choose_options([labels[index] for index in indices])
        for index, label in zip(indices, chosen, strict=True):
            query = queries[index]
            with blaming(query.source):
                target = _target(labels[index].target, label, len(query.question.names))
            labelled[index] = query._replace(label=label, target=target)
    return labelled


def _choose_options(labels: list[WrittenLabel]) -> list[int]:
    """Outside a table, strings are names if all of them can be. A table's cells do not say what they are."""
    strings = [label.readings for label in labels if isinstance(label.readings.answer, str)]
    strings_are_names = all(readings.as_text is not None for readings in strings)
    all_readings = []
    for readings, _, in_table in labels:
        is_name = strings_are_names and not in_table and readings.as_text is not None
        all_readings.append(readings._replace(as_index=None) if is_name else readings)
    return choose_answers(all_readings, "write JSONL, with names as strings or with indices as numbers")


def _target(given: Any, label: int, options: int) -> tuple[float, ...]:
    """The given weights as probabilities, or else certainty about the label."""
    if given is None:
        return tuple(float(option == label) for option in range(options))
    weights = np.array([value if type(value) in (int, float) else np.nan for value in as_list(given)], float)
    is_valid = len(weights) == options and np.isfinite(weights).all() and weights.min() >= 0 and weights.sum() > 0
    if not is_valid:
        raise ActcacheError(f"`target` must be {options} numbers, one for each option, none negative and not all 0")
    return tuple((weights / weights.sum()).tolist())
