"""Which rows a `--where` or a `cache.select` means."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actcache.runtime.errors import ActcacheError
from actcache.runtime.options import suggestion
from actcache.runtime.text.roles import ROLES
from actcache.store.contents import Contents
from actcache.store.parts import TOKEN_SCHEMA

VALUES_SHOWN = 8


def matching_rows(contents: Contents, name: str, wanted: Any) -> np.ndarray:
    """A mask over all rows. A value that occurs nowhere is an error, since it is most likely a typo."""
    table, column = _find_column(contents, name)
    several = isinstance(wanted, Iterable) and not isinstance(wanted, str | bytes)
    try:
        values = _as_type(list(wanted) if several else [wanted], column.type)
        mask = pc.is_in(column, values, skip_nulls=True).to_numpy()
    except pa.ArrowException:
        raise ActcacheError(f"cannot compare {wanted!r:.200} with `{name}`, a column of {column.type}") from None
    for value in values.filter(pc.invert(pc.is_in(values, column.filter(mask).combine_chunks()))).to_pylist():
        if not (table == "tokens" and value in ROLES):
            known = ", ".join(map(str, pc.unique(column.drop_null())[:VALUES_SHOWN].to_pylist()))
            raise ActcacheError(f"no row of {contents.folder} has {name}={value}; it has {known:.200}")
    return mask if table == "tokens" else mask[contents.example_of_row]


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
