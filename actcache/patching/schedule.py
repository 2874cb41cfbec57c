"""The order of a study's pairs: both directions, in two halves that share nothing, and in steps of several groups."""

from collections import defaultdict
from itertools import zip_longest

import numpy as np

from actcache.patching.job import runs_of
from actcache.patching.pairs import Pair, origins_of
from actcache.runtime.errors import RowError
from actcache.runtime.hashes import digest

HALVES = ("discovery", "confirmation")
# A step has this many runs of pairs, each from one group. Its random donors come from among them, at no extra cost.
RUNS_IN_A_STEP = 3
PROMPTS_IN_A_RUN = 4


def both_directions(pairs: list[Pair]) -> list[Pair]:
    """The pairs as they are numbered, and then each reverse that is not among them."""
    known = {pair.key for pair in pairs}
    reverses = [pair.reversed() for pair in pairs if not pair.directed]
    return pairs + [pair for pair in reverses if pair.key not in known]


def clusters_of(pairs: list[Pair]) -> list[str]:
    """For each pair, a name that it shares with all those that are tied to it by an image, a text or a group."""
    cluster_of = origins_of(pairs).clusters()
    return [cluster_of[pair.group] for pair in pairs]


def halves_of(pairs: list[Pair], clusters: list[str], seed: int) -> list[str]:
    """For each pair, its half. The file's own `split` holds if it has just these two."""
    own = [str(pair.split).lower() for pair in pairs]
    if set(own) == set(HALVES):
        firsts: dict[str, int] = {}
        for number, cluster in enumerate(clusters):
            if own[first := firsts.setdefault(cluster, number)] != own[number]:
                cause = f"it is tied by an image, a text or a group to {pairs[first].place}, whose `split` is the other"
                raise RowError(pairs[number].place, f"{cause}; move one of them, or remove that column")
        return own
    half_of = {name: HALVES[rank % 2] for rank, name in enumerate(_shuffled(set(clusters), seed))}
    return [half_of[name] for name in clusters]


def steps_of(pairs: list[Pair], numbers: list[int], seed: int) -> list[list[int]]:
    """Groups take turns, so that a step has several."""
    by_group = defaultdict(list)
    for number in numbers:
        by_group[pairs[number].group].append(number)

    def runs_in(group: str) -> list[list[int]]:
        # A pair and its reverse have the same prompts, so they go side by side.
        places: dict[str, int] = {}
        for number in by_group[group]:
            places.setdefault(pairs[number].key, number)
            places.setdefault(pairs[number].reversed().key, number)
        ordered = sorted(by_group[group], key=lambda number: places[pairs[number].key])
        return list(runs_of(ordered, lambda n: (pairs[n].recipient, pairs[n].donor), PROMPTS_IN_A_RUN))

    turns = zip_longest(*map(runs_in, _shuffled(set(by_group), seed)))
    runs = [run for turn in turns for run in turn if run]
    if not runs:
        return []
    shares = np.array_split(np.arange(len(runs)), max(len(runs) // RUNS_IN_A_STEP, 1))
    return [[number for place in share for number in runs[place]] for share in shares]


def _shuffled(names: set[str], seed: int) -> list[str]:
    return sorted(names, key=lambda name: digest(f"{seed}:{name}".encode()))
