"""`elementwise`, in Triton: a program reads one token's row of a tile once, and writes it once, in 16 bits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from actcache.lenses.tuned.elementwise import Cells, RunningSums, Tile


def absorb(products: Cells, tile: Tile, sums: RunningSums) -> tuple[Cells, Tensor]:
    weights = torch.empty_like(products, dtype=tile.dtype)
    shrink = torch.empty_like(sums.peak)
    _launch(absorb_row, products, tile, sums.peak, sums.total, weights, shrink)
    return weights, shrink


def contrast(
    products: Cells, tile: Tile, logsumexp: Tensor, teacher_logits: Cells, teacher_probabilities: Cells
) -> tuple[Tensor, Cells]:
    gap = torch.empty_like(logsumexp)
    error = torch.empty_like(products, dtype=tile.dtype)
    _launch(contrast_row, products, tile, logsumexp, teacher_logits, teacher_probabilities, gap, error)
    return gap, error


def _launch(kernel: Any, products: Cells, tile: Tile, *tensors: Tensor) -> None:
    height, width = products.shape
    block = triton.next_power_of_2(width)
    sampled = tile.log_counts is not None
    log_counts = tile.log_counts if sampled else tile.bias  # Any pointer will do where it is not read.
    warps = min(max(block // 512, 1), 16)
    constants = {"CAP": tile.softcap, "SAMPLED": sampled, "BLOCK": block, "num_warps": warps}
    with torch.cuda.device_of(products):  # Triton launches on the current device, wherever the tensors are.
        kernel[(height,)](products, tile.bias, log_counts, width, *tensors, **constants)


@triton.jit
def _row(products, bias, log_counts, width, CAP: tl.constexpr, SAMPLED: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's cells, which of them exist, their logits, and the logits with the sample's weights."""
    columns = tl.arange(0, BLOCK)
    cells = tl.program_id(0).to(tl.int64) * width + columns
    inside = columns < width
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
    before = tl.load(peaks + token)
    total = tl.load(totals + token)
    peak = tl.maximum(before, tl.max(weighted))
    shrink = tl.exp(before - peak)
    rounded = tl.exp(weighted - peak).to(weights.dtype.element_ty)
    total = total * shrink + tl.sum(rounded.to(tl.float32))
    tl.debug_barrier()  # Every thread has read the running sums before one of them writes.
    tl.store(weights + cells, rounded, inside)
    tl.store(peaks + token, peak)
    tl.store(totals + token, total)
    tl.store(shrinks + token, shrink)


@triton.jit
def contrast_row(  # type: ignore[no-untyped-def]
    products, bias, log_counts, width, logsumexps, teacher_logits, teacher_probabilities, gaps, errors,
    CAP: tl.constexpr, SAMPLED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    cells, inside, logits, weighted = _row(products, bias, log_counts, width, CAP, SAMPLED, BLOCK)
    p = tl.load(teacher_probabilities + cells, inside, 0.0)
    tl.store(gaps + token, tl.sum(p * (tl.load(teacher_logits + cells, inside, 0.0) - logits)))
    error = (tl.exp(weighted - tl.load(logsumexps + token)) - p) * (1 - logits * logits / (CAP * CAP))
    tl.store(errors + cells, error.to(errors.dtype.element_ty), inside)
