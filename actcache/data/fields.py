"""The fields of a record, under whatever names its file gives them."""

import ast
import io
import json
import math
import re
import tokenize
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from actcache.runtime.errors import ActcacheError

CONTENT = ("text", "prompt", "messages")
# ShareGPT's name for `messages`.
CHATS = ("conversations",)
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
    record = {name: None if is_missing(value) else value for name, value in record.items()}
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
    """One value or several. A table cell holds several as a list in JSON or in Python."""
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        return _parse_list(value)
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


def as_json(value: Any) -> Any:
    """The value as JSON can hold it. Embedded images and other binary values become null."""
    if isinstance(value, Mapping):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    if getattr(value, "ndim", 0) > 1 and str(value.dtype).endswith("uint8"):
        return None
    if hasattr(value, "tolist"):
        return as_json(value.tolist())
    return None if isinstance(value, bytes) or hasattr(value, "tobytes") else str(value)


def _parse_list(text: str) -> list[Any]:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        cause = error.msg
    # NumPy prints ['a' 'b'], which Python would read as one text.
    with suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings(action="ignore"):
        values = ast.literal_eval(text.strip())
        tokens = [token.type for token in tokenize.generate_tokens(io.StringIO(text.strip()).readline)]
        if isinstance(values, list) and tokens.count(tokenize.STRING) == sum(isinstance(each, str) for each in values):
            return values
    raise ActcacheError(f"{text[:40]!r} is not a JSON list, nor Python's: {cause}")


def is_missing(value: Any) -> bool:
    """pandas has three more ways to say so."""
    return (
        value is None
        or (isinstance(value, float) and math.isnan(value))
        or type(value).__name__ in ("NAType", "NaTType")
    )
