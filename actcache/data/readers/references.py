"""VLMEvalKit's tables hold each image once, in base64. Other rows that show it give that row's `index`."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import IO, Any

from actcache.data.locations import is_inline
from actcache.data.readers.lines import Rows
from actcache.runtime.errors import ActcacheError


def with_referenced_images(read: Callable[[], Rows]) -> Rows:
    """The rows of `read`. At the first reference the table is read once more, since one may point ahead."""
    with ExitStack() as stack:
        places: dict[str, tuple[int, int]] | None = None
        for place, row in read():
            if _is_reference(row):
                if places is None:
                    spool = stack.enter_context(tempfile.TemporaryFile())
                    places = _spool_images(read(), spool)
                if row["image"].strip() in places:
                    start, size = places[row["image"].strip()]
                    spool.seek(start)
                    row = row | {"image": spool.read(size).decode()}
                elif places:
                    row = ActcacheError(f"its image is that of the index {row['image']}, and no such row has one")
            yield place, row


def _is_reference(row: Any) -> bool:
    return isinstance(row, dict) and "index" in row and (row.get("image") or "").strip().isdecimal()


def _spool_images(rows: Rows, spool: IO[bytes]) -> dict[str, tuple[int, int]]:
    places = {}
    for _, row in rows:
        if isinstance(row, dict) and row["index"] and is_inline((row["image"] or "").lstrip("['\" ")):
            places[row["index"].strip()] = spool.tell(), spool.write(row["image"].encode())
    return places
