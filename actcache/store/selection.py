"""Which rows a `--where` or a `cache.select` means."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actcache.runtime.errors import ActcacheError
from actcache.store.contents import Contents
from actcache.store.header import ROLES
from actcache.store.parts import TOKEN_SCHEMA


def matching_rows(contents: Contents, name: str, wanted: Any) -> np.ndarray:
    """A mask over all rows. A value that occurs nowhere is an error, since it is most likely a typo."""
    table, column = _find_column(contents, name)
    values = list(wanted) if isinstance(wanted, list | tuple | set | range | np.ndarray) else [wanted]
    mask = np.zeros(len(column), bool)
    for value in values:
        try:
            hits = pc.equal(column, pa.scalar(value).cast(column.type)).fill_null(False).to_numpy()
        except pa.ArrowException:
            raise ActcacheError(f"cannot compare {value!r} with `{name}`, a column of {column.type}") from None
        if not hits.any() and not (table == "tokens" and value in ROLES):
            known = ", ".join(map(str, pc.unique(column.drop_null())[:8].to_pylist()))
            raise ActcacheError(f"no row of {contents.folder} has {name}={value}; it has {known:.200}")
        mask |= hits
    return mask if table == "tokens" else mask[contents.example_of_row]


def _find_column(contents: Contents, name: str) -> tuple[str, pa.ChunkedArray]:
    of_tokens = [column for column in TOKEN_SCHEMA.names if column != "example_id"]
    tables = {"tokens": of_tokens, "examples": contents.columns.column_names}
    found = [
        (kind, column)
        for kind, columns in tables.items()
        for column in columns
        if name.lower() in (column.lower(), f"{kind}.{column}".lower())
    ]
    if len(found) > 1:
        raise ActcacheError(f"both tokens and examples have `{name}`; write tokens.{name} or examples.{name}")
    if not found:
        known = ", ".join(column for columns in tables.values() for column in columns)
        raise ActcacheError(f"{contents.folder} has no column `{name}`; it has {known}")
    ((kind, column),) = found
    return kind, (contents.tokens if kind == "tokens" else contents.columns)[column]
