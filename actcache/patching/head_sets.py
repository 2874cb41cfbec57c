"""The top k heads together, beside random sets with as many heads in each layer.

Heads are ranked on some groups and the sets are patched on the others, since the heads that came out best by luck
would look good again on the same pairs.
"""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actcache.patching.recovery import moves_and_gaps

SIZES = (1, 2, 4, 8, 16, 32)
RANDOM_SETS = 20
Head = tuple[int, int]
"""A layer, and a head in it."""
HeadSets = dict[tuple[int, int], list[Head]]
"""By size and number. Number 0 is the top heads, and the largest size is all of them."""


def rank_heads(cells: pa.Table, orient: bool) -> list[Head]:
    """By their recovery at the last token, best first. `orient` is that of `moves_and_gaps`."""
    rows = cells.filter((pc.field("site") == "head") & (pc.field("where") == "last"))
    if not len(rows):
        return []
    moves, gaps = moves_and_gaps(rows, orient)
    moved = pa.array(moves if gaps.sum() >= 0 else -moves)
    sums = (
        rows.append_column("moved", moved).group_by(["layer", "head"], use_threads=False).aggregate([("moved", "sum")])
    )
    ranked = sums.sort_by([("moved_sum", "descending"), ("layer", "ascending"), ("head", "ascending")])
    return list(zip(ranked["layer"].to_pylist(), ranked["head"].to_pylist(), strict=True))


def head_sets(ranked: list[Head], seed: int) -> HeadSets:
    """A random set draws from all of a layer's heads, so it may include some of the top ones."""
    rng = np.random.default_rng(seed)
    heads_in = Counter(layer for layer, _ in ranked)
    sets: HeadSets = {}
    for size in (size for size in SIZES if size < len(ranked)):
        sets[size, 0] = ranked[:size]
        counts = Counter(layer for layer, _ in ranked[:size])
        for number in range(1, RANDOM_SETS + 1):
            drawn = {layer: rng.choice(heads_in[layer], count, replace=False) for layer, count in counts.items()}
            sets[size, number] = [(layer, int(head)) for layer, heads in drawn.items() for head in heads]
    if ranked:
        sets[len(ranked), 0] = ranked
    return sets
