"""The order in which training draws its questions. It is a function of the seed, so a resumed run replays it."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence

from actcache.heads.datasets import Item

# This many questions about one state are drawn together, and so share its prefix.
TOGETHER = 4


def draw(datasets: Sequence[list[Item]], weights: Sequence[float], seed: int) -> Iterator[tuple[Item, list[int]]]:
    """Endless questions, each with a fresh order of its options. A dataset is gone through whole before it repeats."""
    rng = random.Random(seed)
    states = [_by_state(items) for items in datasets]
    sizes = [
        len(items) / sum(-(-len(asked) // TOGETHER) for asked in each)
        for items, each in zip(datasets, states, strict=True)
    ]
    chances = [weight / size for weight, size in zip(weights, sizes, strict=True)]
    streams = [_bundles(each, rng) for each in states]
    while True:
        for item in next(rng.choices(streams, chances)[0]):
            yield item, rng.sample(range(len(item.target)), len(item.target))


def _by_state(items: list[Item]) -> list[list[Item]]:
    found = defaultdict(list)
    for item in items:
        found[item.state.image_key, item.state.text].append(item)
    return list(found.values())


def _bundles(states: list[list[Item]], rng: random.Random) -> Iterator[list[Item]]:
    while True:
        mixed = (rng.sample(asked, len(asked)) for asked in states)
        bundles = [asked[start : start + TOGETHER] for asked in mixed for start in range(0, len(asked), TOGETHER)]
        yield from rng.sample(bundles, len(bundles))
