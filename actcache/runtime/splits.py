"""Training, validation and test sets, made of whole groups."""

from collections.abc import Iterable
from typing import NamedTuple

from actcache.runtime.errors import ActcacheError
from actcache.runtime.hashes import digest

HELD_OUT_SHARE = 0.1


class Split(NamedTuple):
    training: list[str]
    validation: list[str]
    test: list[str]


def split_groups(groups: Iterable[str], seed: int) -> Split:
    """Order the groups by a seeded hash and cut. Ranks, unlike thresholds, leave no set empty."""
    ranked = sorted(set(groups), key=lambda group: digest(f"{seed}:{group}".encode()))
    if len(ranked) < 3:
        raise ActcacheError(
            f"a fit needs at least 3 groups (training, validation, test) and these examples form "
            f"{len(ranked)}; add images or documents, or give the records a finer `group` column"
        )
    held = max(1, round(HELD_OUT_SHARE * len(ranked)))
    return Split(ranked[2 * held :], ranked[held : 2 * held], ranked[:held])
