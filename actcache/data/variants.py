"""Multiple-choice variants: each question with its answer at every position, under every alphabet of labels.

The fields and the default wording are those of CLEVR-MCQ-4 (VLM-MCQA, github.com/DivyG007/vlm-mcqa).
"""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from actcache.data.answers import Readings, choose_answers
from actcache.data.fields import GROUPS, IMAGES, as_list, name_fields, read_index
from actcache.data.images import looks_like_image
from actcache.data.sources import Data, Record, open_source
from actcache.data.wordings import ALPHABETS, ANSWER_READINGS, DEFAULT_WORDING, WORDINGS
from actcache.runtime.errors import ActcacheError, blaming, require_choice
from actcache.runtime.folders import Location
from actcache.runtime.options import checks_options
from actcache.runtime.outputs import OutputFile
from actcache.runtime.progress import notify

MAX_OPTIONS = len(ALPHABETS["letters"])
OWN = ("question", "options", "answer", "item_id")


class Item(NamedTuple):
    """One question, before its options are labelled."""

    name: str
    columns: dict[str, Any]
    options: list[str]
    answer: Readings


@checks_options
def make_variants(
    items: Data, out: Location, *, wording: str = DEFAULT_WORDING, answer: str = "auto", overwrite: bool = False
) -> int:
    """Write each question with its answer at every position, under three alphabets, and return how many that makes.

    Args:
        items: A file, a folder or records, each with a `question`, 2 to 9 `options` and the `answer`.
        out: The JSONL file to write.
        wording: How a question is put: "clevr-mcq" or "smolvlm".
        answer: Whether `answer` is an option's "text" or its "index" from 0. "auto" takes the reading that fits every
            item, and refuses if both do and they differ.
        overwrite: Replace variants that actcache wrote there.

    Example:
        >>> actcache.data.make_variants("items.jsonl", "variants.jsonl")
    """
    require_choice("wording", wording, tuple(WORDINGS))
    require_choice("answer", answer, ANSWER_READINGS)
    source = open_source(items, ["question"])
    output = OutputFile.claim(out, overwrite=overwrite, inputs=source.files)
    parsed = []
    for number, record in enumerate(source.records):
        with blaming(record.place):
            parsed.append(_parse_item(record, number, answer, Path(output.folder.path)))
    if not parsed:
        raise ActcacheError(f"{source.name} is empty")
    correct = choose_answers([item.answer for item in parsed], "pass --answer text or --answer index")
    if answer == "auto" and 0 not in correct and any(item.answer.as_text is None for item in parsed):
        notify(f"reading the answers of {source.name} as indices from 0, though none of them is 0")
    lines = [
        json.dumps(variant) + "\n"
        for item, index in zip(parsed, correct, strict=True)
        for variant in _variants(item, index, WORDINGS[wording])
    ]
    output.write("".join(lines).encode())
    return len(lines)


def _parse_item(record: Record, number: int, reading: str, folder: Path) -> Item:
    """`folder` is where the variants go."""
    fields = name_fields(record.read(), {})
    columns = {name.strip().lower() if name.strip().lower() in OWN else name: fields[name] for name in fields}
    options = [str(option) for option in as_list(columns.pop("options", None))]
    answer = columns.pop("answer", None)
    if not isinstance(columns.get("question"), str) or not options or answer is None:
        raise ActcacheError("an item needs a `question`, a list of `options` and an `answer`")
    if not 2 <= len(set(options)) == len(options) <= MAX_OPTIONS:
        raise ActcacheError(f"an item needs 2 to {MAX_OPTIONS} options, all different")
    as_text = options.index(str(answer)) if str(answer) in options and reading != "index" else None
    # Where a file has types, a string that is an option's text means that option.
    is_text = reading == "text" or (as_text is not None and isinstance(answer, str) and record.form != "table")
    as_index = None if is_text else read_index(answer, len(options))
    names = [columns.pop(field, None) for field in ("item_id", "id")]
    name = next((str(name) for name in names if name is not None), str(number))
    if not any(columns.get(field) not in (None, "", []) for field in (*GROUPS, *IMAGES)):
        columns["group"] = name
    columns = rebase_images(columns, record.base, folder)
    try:
        json.dumps(columns)
    except TypeError as error:
        raise ActcacheError(str(error)) from None
    return Item(name, columns, options, Readings(record.place, answer, as_text, as_index))


def _variants(item: Item, correct: int, wording: str) -> Iterator[dict[str, Any]]:
    for scheme, alphabet in ALPHABETS.items():
        labels = list(alphabet[: len(item.options)])
        noun = "number" if alphabet.isdigit() else "letter"
        for position in range(len(item.options)):
            shown = _rotate(item.options, correct - position)
            lines = "\n".join(f"{label}. {option}" for label, option in zip(labels, shown, strict=True))
            yield item.columns | {
                "variant_id": f"{item.name}|{scheme}|p{position}",
                "item_id": item.name,
                "prompt": wording.format(question=item.columns["question"], options=lines, label=noun),
                "label_scheme": scheme,
                "labels": labels,
                "option_contents": shown,
                "semantic_answer": item.options[correct],
                "correct_index": position,
                "correct_symbol": labels[position],
            }


def _rotate(options: Sequence[str], by: int) -> list[str]:
    return [options[(place + by) % len(options)] for place in range(len(options))]


def rebase_images(item: dict[str, Any], old: Path, new: Path) -> dict[str, Any]:
    """Keep image paths right when the variants are written to another folder."""

    def rebase(value: Any) -> Any:
        if isinstance(value, list):
            return [rebase(path) for path in value]
        if not isinstance(value, str):
            raise ActcacheError("an item's images must be paths")
        return Path(os.path.relpath((old / value).resolve(), new.resolve())).as_posix()

    def is_path(name: str, value: Any) -> bool:
        if name in IMAGES:
            return bool(value)
        return isinstance(value, str) and looks_like_image(value) and os.path.isfile(old / value)  # noqa: PTH113

    listed = {name: as_list(value) if name == "images" else value for name, value in item.items()}
    return item | {name: rebase(value) for name, value in listed.items() if is_path(name, value)}
