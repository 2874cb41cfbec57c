"""The order in which training draws its queries. It is a function of the seed, so a resumed run replays it.

Queries are drawn in bundles: a few about one state, which then share its prefix in the batch.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence

from actcache.heads.datasets import Query

BUNDLE_SIZE = 4


def draw(datasets: Sequence[list[Query]], weights: Sequence[float], seed: int) -> Iterator[tuple[Query, list[int]]]:
    """Endless queries, each with a fresh order of its options. A dataset is gone through whole before it repeats.

    `weights` are the datasets' shares of the queries.
    """
    rng = random.Random(seed)
    streams = []
    chances = []
    for dataset, weight in zip(datasets, weights, strict=True):
        by_state = _by_state(dataset)
        bundles = sum(math.ceil(len(queries) / BUNDLE_SIZE) for queries in by_state)
        mean_bundle_size = len(dataset) / bundles
        chances.append(weight / mean_bundle_size)
        streams.append(_endless_bundles(by_state, rng))
    while True:
        (stream,) = rng.choices(streams, chances)
        for query in next(stream):
            options = len(query.target)
            yield query, rng.sample(range(options), options)


def _by_state(queries: list[Query]) -> list[list[Query]]:
    by_state = defaultdict(list)
    for query in queries:
        by_state[query.state.image_key, query.state.text].append(query)
    return list(by_state.values())


def _endless_bundles(by_state: list[list[Query]], rng: random.Random) -> Iterator[list[Query]]:
    while True:
        bundles = []
        for queries in by_state:
            shuffled = rng.sample(queries, len(queries))
            bundles += [shuffled[start : start + BUNDLE_SIZE] for start in range(0, len(shuffled), BUNDLE_SIZE)]
        yield from rng.sample(bundles, len(bundles))
