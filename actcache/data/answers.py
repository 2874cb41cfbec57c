"""Whether a file's answers are their options' texts or their indices. It is decided once, for the whole file.

With the options 1, 2, 3 and 4, the answer 1 could be the first or the second. One row cannot tell, but a file
usually can: some other row fits only one reading.
"""

from collections.abc import Sequence
from typing import NamedTuple

from actcache.runtime.errors import RowError


class Readings(NamedTuple):
    """Which option one answer names, under each reading that it fits."""

    place: str
    answer: object
    as_text: int | None
    as_index: int | None


def choose_answers(rows: Sequence[Readings], remedy: str) -> list[int]:
    """Each row's option. `remedy` says how to settle a file that could be read in both ways."""
    for row in rows:
        if row.as_text is None and row.as_index is None:
            raise RowError(
                row.place, f"the answer {row.answer!r} is neither the text of an option nor its index from 0"
            )
    as_texts = [row.as_text for row in rows if row.as_text is not None]
    as_indices = [row.as_index for row in rows if row.as_index is not None]
    if len(as_texts) == len(rows) > len(as_indices):
        return as_texts
    if len(as_indices) == len(rows) > len(as_texts):
        return as_indices
    for row in rows:
        if None not in (row.as_text, row.as_index) and row.as_text != row.as_index:
            raise RowError(row.place, f"the answer {row.answer} could be an index or a name; {remedy}")
    return [row.as_index or 0 if row.as_text is None else row.as_text for row in rows]
