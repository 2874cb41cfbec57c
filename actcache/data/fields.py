"""The fields of a record, under whatever names its file gives them."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from actcache.runtime.errors import ActcacheError

CONTENT = ("text", "prompt", "messages")
PASSAGE = ("t", "w", "s", "ceiling", "document")
IMAGES = ("image", "images")
IDS = ("id", "example_id", "variant_id")
GROUPS = ("group", "scene_id")
CHOICES = ("labels", "correct_index", "option_contents")
FIELDS = (*CONTENT, *IMAGES, *IDS, *GROUPS, *CHOICES)
# Columns that other tools give to the model, each with what to do here. They are refused, since a record that has one
# would be traced as something else than its author meant. `--column NAME=` keeps one as an ordinary column.
UNAPPLIED = {
    "prefill": "pass it as --prefill",
    "system": "put it into `messages`",
    "system_prompt": "put it into `messages`",
    "tools": "describe them in `messages`",
    "chat_template_kwargs": "pass them in --template",
    "min_pixels": "pass it in --processor",
    "max_pixels": "pass it in --processor",
    "video": "give its frames as `images`",
    "videos": "give their frames as `images`",
    "audio": "only text and images are supported",
    "audios": "only text and images are supported",
}


def name_fields(record: Any, mapping: Mapping[str, str]) -> dict[str, Any]:
    """The record under actcache's names, in any letter case. `mapping` gives a field's column."""
    if not isinstance(record, Mapping):
        raise ActcacheError(f"a record must be an object with named fields, not {type(record).__name__}")
    record = {name: None if _is_missing(value) else value for name, value in record.items()}
    spellings = {str(name).strip().lower(): name for name in record}
    named = {}
    for name, value in record.items():
        lower = str(name).strip().lower()
        if lower in FIELDS and spellings[lower] != name:
            raise ActcacheError(f"both {name!r} and {spellings[lower]!r} could be the field `{lower}`")
        named[lower if lower in FIELDS else str(name)] = value
    # A chosen column displaces its rivals, which stay as ordinary columns under another name.
    chosen = {column.strip().lower() for column in mapping.values()}
    for rivals in (CONTENT, IMAGES, IDS, GROUPS):
        if mapping.keys() & rivals:
            displaced = {name: named.pop(name) for name in rivals if name in named}
            named |= {f"original_{name}": value for name, value in displaced.items() if name not in chosen}
    for field, column in mapping.items():
        if field in UNAPPLIED:
            continue
        name = spellings.get(column.strip().lower())
        if name is None and field not in IMAGES:
            raise ActcacheError(f"it has no column {column!r} to use as `{field}`; it has {list_fields(record)}")
        named[field] = record.get(name)
    return named


def lowered(record: Any) -> dict[str, Any]:
    """The record with all its names in lower case."""
    return {name.strip().lower(): value for name, value in name_fields(record, {}).items()}


def as_list(value: Any) -> list[Any]:
    """One value or several. A table cell holds several as a JSON list."""
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        try:
            return json.loads(value)
        except json.JSONDecodeError as error:
            raise ActcacheError(f"{value[:40]!r} is not a JSON list: {error.msg}") from None
    if value is None or (isinstance(value, str) and not value):
        return []
    if getattr(value, "ndim", None) == 1:  # pandas holds a list as an array.
        return value.tolist()
    return list(value) if isinstance(value, list | tuple) else [value]


def read_index(value: Any, count: int) -> int | None:
    """The value as one of `count` places, if it is one. A table holds it as text, and pandas perhaps as a float."""
    match = re.fullmatch(r"([0-9]{1,9})(\.0)?", str(value.item() if hasattr(value, "item") else value).strip())
    return int(match[1]) if match and int(match[1]) < count else None


def as_index(value: Any, count: int, name: str) -> int:
    index = read_index(value, count)
    if index is None:
        raise ActcacheError(f"{name} is {value!r:.40}; it must be a whole number from 0 to {count - 1}")
    return index


def list_fields(record: Mapping[str, Any]) -> str:
    return ", ".join(f"`{name}`" for name, value in record.items() if value is not None) or "no values"


def _is_missing(value: Any) -> bool:
    """pandas has three ways to say so."""
    return (isinstance(value, float) and math.isnan(value)) or type(value).__name__ in ("NAType", "NaTType")
