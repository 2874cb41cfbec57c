"""The rule of `actcache.stats.seen`, applied to the rows of a cache."""

from typing import NamedTuple

import numpy as np

from actcache.stats.seen import Seen
from actcache.stats.splits import Origins, Split, split_examples
from actcache.store.cache import Cache


class HeldOut(NamedTuple):
    """What a lens may be scored on, and how much of the cache that leaves out."""

    cache: Cache
    groups_left_out: int
    tokens_left_out: int
    """Of the examples that the fit has not seen, the states whose prefix it has."""


def origins_of(cache: Cache) -> Origins:
    """An entry for each of `cache.examples`."""
    examples = cache.contents.examples.select(["group", "subjects"]).take(cache.example_numbers)
    return Origins(examples["group"].combine_chunks(), examples["subjects"].combine_chunks())


def split_cache(cache: Cache, seed: int, by_group: bool = False) -> Split:
    return split_examples(origins_of(cache), seed, by_group)


def seen_by_fit(cache: Cache, split: Split) -> Seen:
    fitted = cache.in_groups(split.training + split.validation)
    return Seen.of(origins_of(cache), split, cache.prefixes[fitted])


def validation_rows(cache: Cache, split: Split) -> np.ndarray:
    """A mask of the validation groups' rows, less those whose very state is among the training groups'."""
    prefixes = cache.prefixes
    trained_on = np.isin(prefixes, prefixes[cache.in_groups(split.training)])
    return cache.in_groups(split.validation) & ~trained_on


def distinct_states(cache: Cache) -> Cache:
    """The first row with each prefix. A template's opening would otherwise weigh as much as all that follows it."""
    _, firsts = np.unique(cache.prefixes, return_index=True)
    return cache.take(np.sort(firsts))


def seen_examples(seen: Seen, cache: Cache) -> np.ndarray:
    """For each row, whether the fit has seen its example."""
    flags = np.zeros(len(cache.contents.examples), bool)
    flags[cache.example_numbers] = seen.has_examples(origins_of(cache))
    return flags[cache.example_of_row]


def held_out(seen: Seen, cache: Cache) -> HeldOut:
    """The rows whose example and whose prefix the fit has not seen."""
    if seen.prefixes is not None and not seen.groups and not len(seen.prefixes):  # As for the logit lens.
        return HeldOut(cache, groups_left_out=0, tokens_left_out=0)
    new_examples = cache.take(~seen_examples(seen, cache))
    if seen.prefixes is None:
        repeated = np.isin(new_examples.prefixes, _presumed_prefixes(seen, Cache(cache.contents)))
    else:
        repeated = seen.has_prefixes(new_examples.prefixes)
    return HeldOut(
        new_examples.take(~repeated),
        groups_left_out=len(cache.groups) - len(new_examples.groups),
        tokens_left_out=int(repeated.sum()),
    )


def describe_scope(groups: int, groups_left_out: int, tokens_left_out: int) -> str:
    """For the first line of an evaluation's summary."""
    left_out = []
    if groups_left_out:
        left_out.append(f"{groups_left_out:,} that the lens has seen")
    if tokens_left_out:
        left_out.append(f"{tokens_left_out:,} tokens whose whole prefix it was fitted on")
    return f"{groups:,} groups, leaving out {' and '.join(left_out)}" if left_out else f"{groups:,} groups"


def _presumed_prefixes(seen: Seen, whole: Cache) -> np.ndarray:
    """For a lens of format 1, which records none: those of its own examples here, or else those that all here have."""
    if not seen.groups:
        return np.empty(0, np.uint64)
    own = seen_examples(seen, whole)
    if own.any():
        return whole.prefixes[own]
    if len(whole.groups) < 2:
        return np.empty(0, np.uint64)
    prefixes, counts = np.unique(whole.prefixes, return_counts=True)
    return prefixes[counts >= len(whole.example_numbers)]
