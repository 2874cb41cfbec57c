"""The element-wise work between a tile's two GEMMs, in torch. `kernels` has each pass as one Triton kernel."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from jaxtyping import Float, Int
from torch import Tensor

if TYPE_CHECKING:
    from actcache.lenses.tuned.vocabulary import Vocabulary

# exp() of anything lower is a denormal number, which some CPUs multiply a hundred times more slowly.
LOWEST_EXPONENT = -60.0
Tile = Float[Tensor, "tokens tile"]


@dataclass
class Running:
    """An online softmax (Milakov and Gimelshein, 2018): sums over the tiles so far, relative to their peak."""

    peak: Float[Tensor, "tokens"]
    total: Float[Tensor, "tokens"]

    @classmethod
    def before(cls, z: Tensor) -> "Running":
        return cls(z.new_full((len(z),), -1e30), z.new_zeros(len(z)))


@dataclass
class Report:
    """What evaluation wants beside the sums. It is found in torch on every device."""

    top: Int[Tensor, "tokens"]
    spread: Float[Tensor, "tokens"]
    """The sum of `w log w` over the weights."""
    seen: int = 0


def absorb(products: Tile, tile: "Vocabulary", running: Running, report: Report | None = None) -> tuple[Tile, Tensor]:
    """Take a tile in. Returns its weights, exp(logit - peak), and the factor by which earlier sums have shrunk."""
    logits = tile.weighted(tile.capped(products))
    best = logits.amax(1)
    if report:  # argmax is slow, and after the first tiles few tokens have a new favourite.
        changed = (best > running.peak).nonzero()[:, 0]
        report.top[changed] = report.seen + logits[changed].argmax(1)
    peak = torch.maximum(running.peak, best)
    fall = running.peak - peak
    shrink, exponents = fall.exp(), logits.sub_(peak[:, None]).clamp_min_(LOWEST_EXPONENT)
    weights = (exponents.exp() if report else exponents.exp_()).to(tile.dtype)
    if report:
        report.spread = (report.spread + running.total * fall) * shrink + exponents.mul_(weights).sum(1)
        report.seen += len(tile)
    running.peak, running.total = peak, running.total * shrink + weights.sum(1, dtype=torch.float32)
    return weights, shrink


def contrast(products: Tile, tile: "Vocabulary", logsumexp: Tensor, theirs: Tile, p: Tile) -> tuple[Tensor, Tile]:
    """Under a softcap: the sum of `p` times (the teacher's logit - the lens's), and the KL's slope in the products."""
    ours = tile.capped(products)
    gap = (theirs - ours).mul_(p).sum(1)
    error = probabilities(tile, ours, logsumexp).sub_(p)
    return gap, error.mul_(ours.div_(tile.softcap).square_().neg_().add_(1)).to(tile.dtype)


def probabilities(tile: "Vocabulary", logits: Tile, logsumexp: Tensor) -> Tile:
    return tile.weighted(logits - logsumexp[:, None]).clamp_min_(LOWEST_EXPONENT).exp_()
