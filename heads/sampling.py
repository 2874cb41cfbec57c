"""The order in which training draws its questions. It is a function of the seed, so a resumed run replays it."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence

from actcache.heads.datasets import Query

# This many questions about one state are drawn together, and so share its prefix.
TOGETHER = 4


def draw(datasets: Sequence[list[Query]], weights: Sequence[float], seed: int) -> Iterator[tuple[Query, list[int]]]:
    """Endless questions, each with a fresh order of its options. A dataset is gone through whole before it repeats."""
    rng = random.Random(seed)
    states = [_by_state(queries) for queries in datasets]
    sizes = [
        len(queries) / sum(-(-len(asked) // TOGETHER) for asked in each)
        for queries, each in zip(datasets, states, strict=True)
    ]
    chances = [weight / size for weight, size in zip(weights, sizes, strict=True)]
    streams = [_bundles(each, rng) for each in states]
    while True:
        for query in next(rng.choices(streams, chances)[0]):
            yield query, rng.sample(range(len(query.target)), len(query.target))


def _by_state(queries: list[Query]) -> list[list[Query]]:
    found = defaultdict(list)
    for query in queries:
        found[query.state.image_key, query.state.text].append(query)
    return list(found.values())


def _bundles(states: list[list[Query]], rng: random.Random) -> Iterator[list[Query]]:
    while True:
        mixed = (rng.sample(asked, len(asked)) for asked in states)
        bundles = [asked[start : start + TOGETHER] for asked in mixed for start in range(0, len(asked), TOGETHER)]
        yield from rng.sample(bundles, len(bundles))
