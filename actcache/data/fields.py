"""The fields of a record, under whatever names its file gives them."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from actcache.runtime.errors import ActcacheError

CONTENT = ("text", "prompt", "messages")
PASSAGE = ("t", "w", "s", "ceiling")
IMAGES = ("image", "images")
IDS = ("id", "example_id", "variant_id")
GROUPS = ("group", "scene_id")
CHOICES = ("labels", "correct_index", "option_contents")
FIELDS = (*CONTENT, *IMAGES, *IDS, *GROUPS, *CHOICES)


def name_fields(record: Any, mapping: Mapping[str, str]) -> dict[str, Any]:
    """The record under actcache's names, in any letter case. `mapping` gives a field's column."""
    if not isinstance(record, Mapping):
        raise ActcacheError(f"a record must be an object with named fields, not {type(record).__name__}")
    # pandas writes a missing value as NaN.
    record = {name: None if isinstance(value, float) and math.isnan(value) else value for name, value in record.items()}
    present = {str(name).strip().lower(): name for name in record}
    named = {}
    for name, value in record.items():
        plain = str(name).strip().lower()
        if plain in FIELDS and present[plain] != name:
            raise ActcacheError(f"both {name!r} and {present[plain]!r} could be the field `{plain}`")
        named[plain if plain in FIELDS else str(name)] = value
    # A chosen column displaces its rivals, which stay as ordinary columns under another name.
    sources = {column.strip().lower() for column in mapping.values()}
    for rivals in (CONTENT, IMAGES, IDS, GROUPS):
        if mapping.keys() & rivals:
            displaced = {name: named.pop(name) for name in rivals if name in named}
            named |= {f"original_{name}": value for name, value in displaced.items() if name not in sources}
    for field, column in mapping.items():
        name = present.get(column.strip().lower())
        if name is None and field not in IMAGES:
            raise ActcacheError(f"it has no column {column!r} to use as `{field}`; it has {list_fields(record)}")
        named[field] = record.get(name)
    return named


def lowered(record: Any) -> dict[str, Any]:
    """A reader's record with all its names in lower case. One that could not be read raises its error."""
    if isinstance(record, ActcacheError):
        raise record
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


def as_index(value: Any, count: int, name: str) -> int:
    """One of `count` places. A table cell holds it as text, and pandas may have made it a float."""
    if not (match := re.fullmatch(r"([0-9]{1,9})(\.0)?", str(value).strip())) or int(match[1]) >= count:
        raise ActcacheError(f"{name} is {value!r:.40}; it must be a whole number from 0 to {count - 1}")
    return int(match[1])


def list_fields(record: Mapping[str, Any]) -> str:
    return ", ".join(f"`{name}`" for name, value in record.items() if value is not None) or "no values"
