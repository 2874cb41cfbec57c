"""`passes`, in Triton: a program takes one token's row of a tile, reads it once and writes it once, in 16 bits."""

from typing import TYPE_CHECKING, Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from actcache.lenses.tuned.passes import Running, Tile

if TYPE_CHECKING:
    from actcache.lenses.tuned.vocabulary import Vocabulary


def absorb(products: Tile, tile: "Vocabulary", running: Running) -> tuple[Tile, Tensor]:
    weights, shrink = torch.empty_like(products, dtype=tile.dtype), torch.empty_like(running.peak)
    _launch(absorb_row, products, tile, running.peak, running.total, weights, shrink)
    return weights, shrink


def contrast(products: Tile, tile: "Vocabulary", logsumexp: Tensor, theirs: Tile, p: Tile) -> tuple[Tensor, Tile]:
    gap, error = torch.empty_like(logsumexp), torch.empty_like(products, dtype=tile.dtype)
    _launch(contrast_row, products, tile, logsumexp, theirs, p, gap, error)
    return gap, error


def _launch(kernel: Any, products: Tile, tile: "Vocabulary", *tensors: Tensor) -> None:
    height, width = products.shape
    block = triton.next_power_of_2(width)
    sampled = tile.log_counts is not None
    constants = {"CAP": tile.softcap, "SAMPLED": sampled, "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}
    with torch.cuda.device_of(products):  # Triton launches on the current device, wherever the tensors are.
        kernel[(height,)](products, tile.bias, tile.log_counts if sampled else tile.bias, width, *tensors, **constants)


@triton.jit
def _row(products, bias, log_counts, width, CAP: tl.constexpr, SAMPLED: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's cells, which of them exist, their logits, and the logits with the sample's weights."""
    columns = tl.arange(0, BLOCK)
    cells, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    logits = tl.load(products + cells, inside, 0.0) + tl.load(bias + columns, inside, 0.0)
    if CAP > 0:
        logits = CAP * (2 * tl.sigmoid(logits * (2 / CAP)) - 1)  # CAP * tanh(logits / CAP)
    weighted = logits
    if SAMPLED:
        weighted += tl.load(log_counts + columns, inside, 0.0)
    return cells, inside, logits, tl.where(inside, weighted, float("-inf"))


@triton.jit
def absorb_row(  # type: ignore[no-untyped-def]
    products, bias, log_counts, width, peaks, totals, weights, shrinks,
    CAP: tl.constexpr, SAMPLED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    cells, inside, _, weighted = _row(products, bias, log_counts, width, CAP, SAMPLED, BLOCK)
    before, total = tl.load(peaks + token), tl.load(totals + token)
    peak = tl.maximum(before, tl.max(weighted))
    shrink, rounded = tl.exp(before - peak), tl.exp(weighted - peak).to(weights.dtype.element_ty)
    total = total * shrink + tl.sum(rounded.to(tl.float32))
    tl.debug_barrier()  # Every thread has read the running sums before one of them writes.
    tl.store(weights + cells, rounded, inside)
    tl.store(peaks + token, peak)
    tl.store(totals + token, total)
    tl.store(shrinks + token, shrink)


@triton.jit
def contrast_row(  # type: ignore[no-untyped-def]
    products, bias, log_counts, width, logsumexps, theirs, probabilities, gaps, errors,
    CAP: tl.constexpr, SAMPLED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    cells, inside, ours, weighted = _row(products, bias, log_counts, width, CAP, SAMPLED, BLOCK)
    p = tl.load(probabilities + cells, inside, 0.0)
    tl.store(gaps + token, tl.sum(p * (tl.load(theirs + cells, inside, 0.0) - ours)))
    error = (tl.exp(weighted - tl.load(logsumexps + token)) - p) * (1 - ours * ours / (CAP * CAP))
    tl.store(errors + cells, error.to(errors.dtype.element_ty), inside)
