"""Whether a file's answers are their options' texts, indices or letters. It is decided once, for the whole file.

With the options 1, 2, 3 and 4, the answer 1 could be the first or the second. One row cannot tell, but a file
usually can: some other row fits only one reading.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from actcache.runtime.errors import RowError

Owner = TypeVar("Owner")
NAMES = {"as_index": "an index", "as_text": "a name", "as_letter": "a letter"}


class Readings(NamedTuple):
    """Which option one answer names, under each reading that it fits."""

    place: str
    answer: object
    as_text: int | None
    as_index: int | None
    as_letter: int | None = None
    usually_text: bool = False
    """Whether it is a text unless the file shows otherwise, as a string in JSON is."""

    @property
    def fitting(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in NAMES if getattr(self, name) is not None}


def settle_answers(rows: Iterable[tuple[Owner, Readings | None]], remedy: str) -> Iterator[tuple[Owner, int | None]]:
    """Each row's option, in order. A row waits only until the rows so far leave it one meaning.

    `remedy` says how to settle a file that could be read in several ways.
    """
    surviving = set(NAMES)
    waiting: deque[tuple[Owner, Readings | None]] = deque()
    settled_by_others: Readings | None = None
    for owner, readings in rows:
        waiting.append((owner, readings))
        if readings is not None:
            surviving &= readings.fitting.keys()
        if settled_by_others and not surviving:
            raise _ambiguous(settled_by_others, remedy)
        while waiting:
            first, own = waiting[0]
            fitting = own.fitting if own else {}
            meanings = {fitting[name] for name in surviving.intersection(fitting) or fitting}
            if len(meanings) > 1:
                break
            if len(set(fitting.values())) > 1:
                settled_by_others = settled_by_others or own
            waiting.popleft()
            yield first, next(iter(meanings), None)
        if waiting and not surviving and (undecided := waiting[0][1]):
            raise _ambiguous(undecided, remedy)
    for owner, own in waiting:
        meanings = {option for name, option in own.fitting.items() if name in surviving} if own else set()
        if own and len(meanings) != 1:
            if not (own.usually_text and "as_text" in surviving):
                raise _ambiguous(own, remedy)
            meanings = {own.fitting["as_text"]}
        yield owner, next(iter(meanings), None)


def choose_answers(rows: Sequence[Readings], remedy: str) -> list[int]:
    """The same, for rows that each fit some reading."""
    return [option or 0 for _, option in settle_answers(((row, row) for row in rows), remedy)]


def _ambiguous(row: Readings, remedy: str) -> RowError:
    kinds = " or ".join(NAMES[name] for name in row.fitting)
    return RowError(row.place, f"the answer {row.answer} could be {kinds}; {remedy}")
