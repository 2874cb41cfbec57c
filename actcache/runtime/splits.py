"""Training, validation and test sets, made of whole groups."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from actcache.runtime.errors import ActcacheError
from actcache.runtime.hashes import digest

HELD_OUT_SHARE = 0.1


class Split(NamedTuple):
    training: list[str]
    validation: list[str]
    test: list[str]


def split_examples(groups: Sequence[str], subjects: Sequence[Sequence[str]], seed: int) -> Split:
    """From each example's group, and the digests of its images or text.

    A group that the user did not name bears its first digest. It is tied to its other images, and to every group
    that has its image. The user's own groups may share an image on purpose.
    """
    named = set(groups)
    ties = (
        {group, *(name for name in own if group == own[0] or name in named)}
        for group, own in zip(groups, subjects, strict=True)
    )
    return split_groups(named, seed, (sorted(tie) for tie in ties if len(tie) > 1))


def split_groups(groups: Iterable[str], seed: int, ties: Iterable[Sequence[str]] = ()) -> Split:
    """Order the groups by a seeded hash and cut. Ranks, unlike thresholds, leave no set empty.

    The names in each of `ties` stay on one side, as one group.
    """
    leaders: dict[str, str] = {}

    def leader(name: str) -> str:
        while (above := leaders.get(name, name)) != name:
            leaders[name], name = leaders.get(above, above), above
        return name

    for tie in ties:
        tied = {leader(name) for name in tie}
        leaders |= dict.fromkeys(tied, min(tied))
    clusters = defaultdict(list)
    for group in sorted(set(groups)):
        clusters[leader(group)].append(group)
    ranked = [clusters[name] for name in sorted(clusters, key=lambda name: digest(f"{seed}:{name}".encode()))]
    if len(ranked) < 3:
        raise ActcacheError(
            f"a fit needs at least 3 groups (training, validation, test) and these examples form "
            f"{len(ranked)}; add images or documents, or give the records a finer `group` column"
        )
    held = max(1, round(HELD_OUT_SHARE * len(ranked)))
    return Split(*(list(chain(*share)) for share in (ranked[2 * held :], ranked[held : 2 * held], ranked[:held])))
