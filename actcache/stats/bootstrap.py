"""Confidence intervals that resample whole groups, since the examples of one group are not independent."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from actcache.stats.splits import Origins

DRAWS = 2000
# Fewer groups cannot show their own spread, and get no interval.
MIN_GROUPS = 5
CELLS_AT_ONCE = 1 << 22


class Interval(NamedTuple):
    mean: float
    ci_low: float | None
    ci_high: float | None


def independent_units(origins: Origins) -> list[str]:
    """For each example, what it is resampled with: its cluster, since groups that share an image are not independent.

    With only a few clusters, a study is about those very images, and its groups are what varies.
    """
    groups = origins.groups.to_pylist()
    cluster_of = origins.clusters()
    if len(set(cluster_of.values())) < MIN_GROUPS:
        return groups
    return [cluster_of[group] for group in groups]


def group_intervals(values: np.ndarray, groups: Sequence[str]) -> list[Interval]:
    """For each column of `values` [examples, columns]: the mean and its 95% percentile interval."""
    draws = group_means(values, groups)
    means = values.mean(0).tolist()
    if draws is None:
        return [Interval(mean, None, None) for mean in means]
    lows, highs = np.percentile(draws, [2.5, 97.5], axis=0).tolist()
    return [Interval(*column) for column in zip(means, lows, highs, strict=True)]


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
    rng = np.random.default_rng(0)
    block = max(1, CELLS_AT_ONCE // groups)
    for start in range(0, DRAWS, block):
        yield rng.multinomial(groups, np.full(groups, 1 / groups), min(block, DRAWS - start)).astype(float)
