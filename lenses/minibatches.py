"""The one way in which a fit or an evaluation reads states: a stage at a time, and a bounded number of rows at once.

A pass that needs no order takes `stored_blocks`. Gradient steps draw `minibatch_rows` by their place in the data, not
on disk, so that a fit does not depend on how extraction was divided or interrupted. For those, `hold_stage` reads each
chunk once, into memory or into a scratch file if the stage is large, and `read_minibatches` gathers from that.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from actcache.runtime.threads import map_ahead
from actcache.store.cache import Cache


def stored_blocks(cache: Cache, stage: int, size: int) -> Iterator[tuple[np.ndarray, Float[Tensor, "tokens d"]]]:
    """Every row once, in the order on disk: the rows' numbers in the view, and their states. It reads one ahead."""

    def read(rows: np.ndarray) -> tuple[np.ndarray, Tensor]:
        return rows, cache.take(rows).states(stage)

    return map_ahead(read, cache.blocks(size), ahead=1)


def subsample(cache: Cache, limit: int, seed: int) -> Cache:
    """At most `limit` rows, in random order."""
    return cache.take(np.random.default_rng(seed).permutation(len(cache))[:limit])


def hold_stage(cache: Cache, stage: int) -> Float[Tensor, "tokens d"]:
    """A stage's states, ready for random access."""
    return cache.read("stage", stage, spill=True)


def minibatch_rows(count: int, size: int, steps: int, seed: int) -> Iterator[Int[Tensor, "size"]]:
    """Rows for each step, from a permutation of `count` that is drawn again when it is used up."""
    generator = torch.Generator().manual_seed(seed)
    queue = torch.arange(0)
    for _ in range(steps):
        while len(queue) < size:
            queue = torch.cat([queue, torch.randperm(count, generator=generator)])
        yield queue[:size]
        queue = queue[size:]


def read_minibatches(held: Sequence[Tensor], batches: Iterable[Tensor], device: torch.device) -> Iterator[list[Tensor]]:
    """Each batch's rows of each held tensor, in float32 on the device. A GPU's are gathered while it works."""

    def gather(rows: Tensor) -> list[Tensor]:
        picked = [tensor.index_select(0, rows) for tensor in held]
        if device.type == "cuda":
            return [tensor.pin_memory() for tensor in picked]
        return picked

    for picked in map_ahead(gather, batches, ahead=0 if device.type == "cpu" else 2):
        yield [tensor.to(device, non_blocking=True).float() for tensor in picked]
