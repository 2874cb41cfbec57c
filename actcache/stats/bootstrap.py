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


def ratio_intervals(
    numerators: np.ndarray, denominators: np.ndarray, groups: np.ndarray, keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each key: the ratio of its rows' two sums, and the two ends of its 95% percentile interval.

    `groups` and `keys` number each row's, from 0. NaN stands for a ratio over 0, and for the interval of a key that has
    too few groups.
    """
    from scipy.sparse import csc_array

    present, groups = np.unique(groups, return_inverse=True)
    shape = len(present), keys.max(initial=-1) + 1
    ratios, lows, highs = np.full((3, shape[1]), np.nan)
    if not len(keys):
        return ratios, lows, highs
    sums = [csc_array((values, (groups, keys)), shape) for values in (numerators, denominators, np.ones(len(keys)))]
    block = CELLS_AT_ONCE // max(DRAWS, len(present))
    for start in range(0, shape[1], block):
        columns = slice(start, start + block)
        above, below, counts = (each[:, columns].toarray() for each in sums)
        ratios[columns] = _divide(above.sum(0), below.sum(0))
        enough = np.flatnonzero(((counts > 0).sum(0) >= MIN_GROUPS) & ~np.isnan(ratios[columns]))
        if len(enough):
            draws = [_divide(drawn @ above[:, enough], drawn @ below[:, enough]) for drawn in _resamples(len(present))]
            lows[start + enough], highs[start + enough] = np.nanpercentile(np.concatenate(draws), [2.5, 97.5], axis=0)
    return ratios, lows, highs


def _divide(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(above.shape, np.nan), where=below != 0)


def _resamples(groups: int) -> Iterator[np.ndarray]:
    """How often each group is drawn, a block of resamples at a time."""
    rng = np.random.default_rng(0)
    block = max(1, CELLS_AT_ONCE // groups)
    for start in range(0, DRAWS, block):
        yield rng.multinomial(groups, np.full(groups, 1 / groups), min(block, DRAWS - start)).astype(float)
