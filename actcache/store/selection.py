"""Which rows a `--where` or a `cache.select` means."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actcache.runtime.boxes import centred_in
from actcache.runtime.errors import ActcacheError
from actcache.runtime.options import suggestion
from actcache.runtime.text.roles import ROLES
from actcache.store.contents import Contents
from actcache.store.parts import TOKEN_SCHEMA

VALUES_SHOWN = 8
# How a command line says that a value is missing, unless the column has this very text.
NULL = "null"


def matching_rows(contents: Contents, name: str, wanted: Any) -> np.ndarray:
    """A mask over all rows. A value that occurs nowhere is an error, since it is most likely a typo."""
    table, column = _find_column(contents, _qualified(contents, name, wanted))
    if table == "tokens" and pa.types.is_list(column.type) and not _says_null(wanted):
        return centred_in(boxes_of(column), wanted)
    if table == "examples" and _names_classes(contents, name, column, wanted):
        name = f"{name}_name"
        table, column = _find_column(contents, name)
    try:
        if isinstance(wanted, range | slice):
            if table == "tokens" and min(wanted.start or 0, wanted.stop or 0) < 0:
                raise ActcacheError(f"`{name}` counts from 0, and a negative bound would not count from the end")
            mask = _within(column, wanted)
        else:
            several = isinstance(wanted, Iterable) and not isinstance(wanted, str | bytes)
            mask = _among(contents, name, column, list(wanted) if several else [wanted])
    except pa.ArrowException:
        raise ActcacheError(f"cannot compare {wanted!r:.200} with `{name}`, a column of {column.type}") from None
    return mask if table == "tokens" else mask[contents.example_of_row]


def _says_null(wanted: Any) -> bool:
    return wanted is None or (isinstance(wanted, list) and wanted == [NULL])


def boxes_of(column: pa.ChunkedArray) -> np.ndarray:
    """[rows, 4], with NaN for a row that has no box."""
    boxes = np.full((len(column), 4), np.nan, np.float32)
    boxes[column.is_valid().to_numpy()] = pc.list_flatten(column).to_numpy().reshape(-1, 4)
    return boxes


def _qualified(contents: Contents, name: str, wanted: Any) -> str:
    """Datasets have these names too. A token's `image` is a number, its `box` four; only replies are `generated`."""
    if name.lower() not in ("image", "box", "generated") or name.lower() not in map(
        str.lower, contents.columns.column_names
    ):
        return name
    values = wanted if isinstance(wanted, list | tuple | set | range) else [wanted]
    is_tokens = {
        "image": all(str(value).isdecimal() for value in values),
        "box": len(values) == 4,
        "generated": bool(contents.header.settings.get("generate")),
    }
    return f"{'tokens' if is_tokens[name.lower()] else 'examples'}.{name}"


def as_mask(mask: Any, rows: int) -> np.ndarray:
    """A null, as a comparison with a missing value gives, counts as false."""
    if hasattr(mask, "iloc"):  # A frame that was sorted keeps its rows' numbers in its index.
        if not np.array_equal(mask.index, np.arange(len(mask))):
            raise ActcacheError("the mask's index is not that of `table()`; compute it before sorting or filtering")
        mask = pa.array(mask)
    if isinstance(mask, pa.Array | pa.ChunkedArray) and pa.types.is_boolean(mask.type):
        mask = mask.fill_null(False)
    flags = np.asarray(mask.cpu() if hasattr(mask, "cpu") else mask)
    if flags.dtype != bool or flags.shape != (rows,):
        raise ActcacheError(
            f"a mask needs {rows:,} flags, one for each row of this view, and this is {flags.dtype} {flags.shape}; "
            "give numbers of rows to `take`"
        )
    return flags


def _names_classes(contents: Contents, name: str, column: pa.ChunkedArray, wanted: Any) -> bool:
    """Whether a column numbers classes, and is asked for some by their names."""
    values = wanted if isinstance(wanted, list | tuple | set) else [wanted]
    by_name = any(isinstance(value, str) and not value.lstrip("-").isdecimal() and value != NULL for value in values)
    if not (by_name and pa.types.is_integer(column.type)):
        return False
    return f"{name.lower().removeprefix('examples.')}_name" in map(str.lower, contents.columns.column_names)


def _within(column: pa.ChunkedArray, bounds: range | slice) -> np.ndarray:
    """From the start, and up to but not at the stop."""
    if bounds.step not in (None, 1):
        return pc.is_in(column, pa.array(range(bounds.start, bounds.stop, bounds.step)).cast(column.type)).to_numpy()
    inside = column.is_valid()
    for compare, bound in ((pc.greater_equal, bounds.start), (pc.less, bounds.stop)):
        if bound is not None:
            inside = pc.and_kleene(inside, compare(column, bound))
    return inside.to_numpy()


def _among(contents: Contents, name: str, column: pa.ChunkedArray, wanted: list[Any]) -> np.ndarray:
    says_null = pa.types.is_string(column.type) and NULL in wanted and pc.index(column, NULL).as_py() >= 0
    given = [
        value for value in wanted if value is not None and (says_null or not isinstance(value, str) or value != NULL)
    ]
    mask = column.is_null().to_numpy() & (len(given) < len(wanted))
    if not given:
        return mask
    values = _as_type(given, column.type)
    found = pc.is_in(column, values, skip_nulls=True).to_numpy()
    for value in values.filter(pc.invert(pc.is_in(values, column.filter(found).combine_chunks()))).to_pylist():
        if not (name.lower() in ("role", "tokens.role") and value in ROLES):
            known = ", ".join(map(str, pc.unique(column.drop_null())[:VALUES_SHOWN].to_pylist()))
            raise ActcacheError(f"no row of {contents.folder} has {name}={value}; it has {known:.200}")
    return mask | found


def _as_type(values: list[Any], kind: pa.DataType) -> pa.Array:
    """The command line gives every value as text, and Python may mix types."""
    if len(set(map(type, values))) == 1:
        return pa.array(values).cast(kind)
    return pa.array([pa.scalar(value).cast(kind) for value in values], kind)


def _find_column(contents: Contents, name: str) -> tuple[str, pa.ChunkedArray]:
    """The column, after the name of its table."""
    if name.lower() in ("example_id", "group"):  # These need none of the dataset's columns parsed.
        return "examples", contents.examples[name.lower()]
    token_columns = [column for column in TOKEN_SCHEMA.names if column != "example_id"]
    tables = {"tokens": token_columns, "examples": contents.columns.column_names}
    found = [
        (table, column)
        for table, columns in tables.items()
        for column in columns
        if name.lower() in (column.lower(), f"{table}.{column}".lower())
    ]
    if len(found) > 1:
        raise ActcacheError(f"both tokens and examples have `{name}`; write tokens.{name} or examples.{name}")
    if not found:
        known = token_columns + contents.columns.column_names
        raise ActcacheError(f"{contents.folder} has no column `{name}`; {suggestion(name, known)}")
    ((table, column),) = found
    return table, (contents.tokens if table == "tokens" else contents.columns)[column]
