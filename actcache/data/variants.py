"""Multiple-choice variants: each question with its answer at every position, under every alphabet of labels.

The fields and the default wording are those of CLEVR-MCQ-4 (VLM-MCQA, github.com/DivyG007/vlm-mcqa).
"""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from actcache.data.fields import name_fields
from actcache.data.sources import open_source
from actcache.data.wordings import ALPHABETS, DEFAULT_WORDING, WORDINGS
from actcache.runtime.errors import ActcacheError, RowError, require_choice
from actcache.runtime.folders import Folder, Location, local_file


def make_variants(items: Location, out: Location, *, wording: str = DEFAULT_WORDING, overwrite: bool = False) -> int:
    """Write the variants of each item (`question`, `options`, `answer`) as JSONL, and return their number."""
    require_choice("wording", wording, tuple(WORDINGS))
    target = local_file(out)
    folder = Folder.at(target.parent)
    folder.require_vacant(target.name, overwrite)
    source = open_source(items, ["question"])
    lines = []
    for number, (place, record) in enumerate(source.records):
        try:
            if isinstance(record, ActcacheError):
                raise record
            item = _rebase_images(name_fields(record, {}), source.base, target.parent)
            lines += [json.dumps(variant) + "\n" for variant in _variants(item, number, WORDINGS[wording])]
        except (ActcacheError, TypeError, json.JSONDecodeError) as error:
            raise RowError(place, str(error)) from None
    if not lines:
        raise ActcacheError(f"{source.name} is empty")
    folder.write(target.name, "".join(lines).encode())
    return len(lines)


def _variants(item: dict[str, Any], number: int, wording: str) -> Iterator[dict[str, Any]]:
    question, listed, answer = item.get("question"), item.pop("options", None), item.pop("answer", None)
    listed = json.loads(listed) if isinstance(listed, str) and listed.startswith("[") else listed
    if not isinstance(question, str) or not isinstance(listed, list) or answer is None:
        raise ActcacheError("an item needs a `question`, a list of `options` and an `answer`")
    options, answer = [str(option) for option in listed], str(answer)
    if not 2 <= len(set(options)) == len(options) <= len(ALPHABETS["letters"]):
        raise ActcacheError(f"an item needs 2 to {len(ALPHABETS['letters'])} options, all different")
    if answer not in options:
        raise ActcacheError(f"the answer {answer!r} is not the text of an option")
    names = [item.pop(field, None) for field in ("item_id", "id")]
    name = next((str(name) for name in names if name is not None), str(number))
    if not any(item.get(field) not in (None, "", []) for field in ("group", "scene_id", "image", "images")):
        item["group"] = name
    for scheme, alphabet in ALPHABETS.items():
        labels = list(alphabet[: len(options)])
        for position in range(len(options)):
            shown = _rotate(options, options.index(answer) - position)
            lines = "\n".join(f"{label}. {option}" for label, option in zip(labels, shown, strict=True))
            noun = "number" if alphabet.isdigit() else "letter"
            yield item | {
                "variant_id": f"{name}|{scheme}|p{position}",
                "item_id": name,
                "prompt": wording.format(question=question, options=lines, label=noun),
                "label_scheme": scheme,
                "labels": labels,
                "option_contents": shown,
                "semantic_answer": answer,
                "correct_index": position,
                "correct_symbol": labels[position],
            }


def _rotate(options: Sequence[str], by: int) -> list[str]:
    return [options[(at + by) % len(options)] for at in range(len(options))]


def _rebase_images(item: dict[str, Any], old: Path, new: Path) -> dict[str, Any]:
    """Keep image paths right when the variants are written to another folder."""

    def rebase(value: Any) -> Any:
        if isinstance(value, list):
            return [rebase(path) for path in value]
        if not isinstance(value, str):
            raise ActcacheError("an item's images must be paths")
        return Path(os.path.relpath((old / value).resolve(), new.resolve())).as_posix()

    return item | {field: rebase(item[field]) for field in ("image", "images") if item.get(field)}
