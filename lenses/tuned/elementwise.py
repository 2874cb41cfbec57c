"""The element-wise work between a tile's two matrix products, in torch. `kernels` does the same in Triton.

A tile is a slice of the vocabulary. The first product gives its logits; the softmax's weights then go into the second.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

# exp() of anything lower is a denormal number, which some CPUs multiply a hundred times more slowly.
LOWEST_EXPONENT = -60.0
Cells = Float[Tensor, "tokens tile"]


class Tile(Protocol):
    """What this work needs of a slice of a `Vocabulary`."""

    @property
    def bias(self) -> Tensor: ...

    @property
    def softcap(self) -> float: ...

    @property
    def log_counts(self) -> Tensor | None: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def capped(self, products: Cells) -> Cells: ...

    def weighted(self, logits: Cells) -> Cells: ...


@dataclass
class RunningSums:
    """An online softmax (Milakov and Gimelshein, 2018): the sum of exp(logit - peak) over the tiles so far."""

    peak: Float[Tensor, "tokens"]
    total: Float[Tensor, "tokens"]

    @classmethod
    def empty(cls, z: Float[Tensor, "tokens d"]) -> "RunningSums":
        return cls(peak=z.new_full((len(z),), -1e30), total=z.new_zeros(len(z)))


@dataclass
class RunningStatistics:
    """What gives the likeliest token and the entropy. It is found in torch on every device."""

    top: Int[Tensor, "tokens"]
    weighted_logs: Float[Tensor, "tokens"]
    """The sum of `w log w` over the weights."""
    columns_seen: int = 0

    @classmethod
    def empty(cls, z: Float[Tensor, "tokens d"]) -> "RunningStatistics":
        return cls(top=z.new_zeros(len(z), dtype=torch.long), weighted_logs=z.new_zeros(len(z)))


def absorb(
    products: Cells, tile: Tile, sums: RunningSums, statistics: RunningStatistics | None = None
) -> tuple[Cells, Tensor]:
    """Add a tile to the sums. Returns its weights, exp(logit - peak), and the factor by which earlier sums shrank."""
    logits = tile.weighted(tile.capped(products))
    best = logits.amax(1)
    if statistics:  # argmax is slow, and after the first tiles few tokens have a new favourite.
        changed = (best > sums.peak).nonzero()[:, 0]
        statistics.top[changed] = statistics.columns_seen + logits[changed].argmax(1)
        statistics.columns_seen += logits.shape[1]
    peak = torch.maximum(sums.peak, best)
    log_shrink = sums.peak - peak
    shrink = log_shrink.exp()
    exponents = logits.sub_(peak[:, None]).clamp_min_(LOWEST_EXPONENT)
    if statistics:
        weights = exponents.exp().to(tile.dtype)
        earlier = (statistics.weighted_logs + sums.total * log_shrink) * shrink
        statistics.weighted_logs = earlier + exponents.mul_(weights).sum(1)
    else:
        weights = exponents.exp_().to(tile.dtype)
    sums.peak = peak
    sums.total = sums.total * shrink + weights.sum(1, dtype=torch.float32)
    return weights, shrink


def contrast(
    products: Cells, tile: Tile, logsumexp: Tensor, teacher_logits: Cells, teacher_probabilities: Cells
) -> tuple[Tensor, Cells]:
    """Under a softcap: the tile's share of the teacher's mean of (its logit - the lens's), and dKL / d products."""
    logits = tile.capped(products)
    gap = (teacher_logits - logits).mul_(teacher_probabilities).sum(1)
    error = probabilities(tile, logits, logsumexp).sub_(teacher_probabilities)
    cap_derivative = logits.div_(tile.softcap).square_().neg_().add_(1)  # 1 - tanh^2, in place.
    return gap, error.mul_(cap_derivative).to(tile.dtype)


def probabilities(tile: Tile, logits: Cells, logsumexp: Tensor) -> Cells:
    return tile.weighted(logits - logsumexp[:, None]).clamp_min_(LOWEST_EXPONENT).exp_()
