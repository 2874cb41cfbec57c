"""Confidence intervals that resample whole groups, since the examples of one group are not independent."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

DRAWS = 2000
# Fewer groups cannot show their own spread, and get no interval.
MIN_GROUPS = 5
CELLS_AT_ONCE = 1 << 22


class Interval(NamedTuple):
    mean: float
    ci_low: float | None
    ci_high: float | None


def group_intervals(values: np.ndarray, groups: Sequence[str]) -> list[Interval]:
    """For each column of `values` [examples, columns]: the mean and its 95% percentile interval."""
    draws = group_means(values, groups)
    bounds = [(None, None)] * values.shape[1] if draws is None else np.percentile(draws, [2.5, 97.5], axis=0).T.tolist()
    return [Interval(mean, *bound) for mean, bound in zip(values.mean(0).tolist(), bounds, strict=True)]


def group_means(values: np.ndarray, groups: Sequence[str]) -> np.ndarray | None:
    """The columns' means in each resample, [draws, columns]. The same groups always get the same resamples."""
    names, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(names) < MIN_GROUPS:
        return None
    sums = np.zeros((len(names), values.shape[1]))
    np.add.at(sums, members, values)
    return np.concatenate([counts @ sums / (counts @ sizes)[:, None] for counts in _resamples(len(names))])


def _resamples(groups: int) -> Iterator[np.ndarray]:
    """How often each group is drawn, a block of resamples at a time."""
    rng, block = np.random.default_rng(0), max(1, CELLS_AT_ONCE // groups)
    for start in range(0, DRAWS, block):
        yield rng.multinomial(groups, np.full(groups, 1 / groups), min(block, DRAWS - start)).astype(float)
