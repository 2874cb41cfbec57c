"""What both recipes train from: states held for random access, batches of them, and exact validation.

Rows are drawn by their place in the data, not on disk, so a fit does not depend on how extraction was divided
or interrupted. Each chunk is read once, into memory or into a scratch file if it is large.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from actcache.lenses.tuned.divergence import Teacher, divergence
from actcache.lenses.tuned.lens import Translator
from actcache.lenses.tuned.vocabulary import Vocabulary
from actcache.runtime.scratch import scratch_array
from actcache.runtime.threads import map_ahead
from actcache.store.cache import Cache
from actcache.store.chunks import STORED_AS
from actcache.store.readout import Readout
from actcache.store.tensors import to_tensor

BLOCK_ROWS = 4096
VALIDATION_TOKENS = 1024


class Fitted(NamedTuple):
    """One stage's result."""

    translator: Translator | None
    summary: dict[str, Any]
    history: list[dict[str, Any]]


class Score(NamedTuple):
    kl: float
    top1: float

    @classmethod
    def of(cls, z: Float[Tensor, "tokens d"], teacher: Teacher, vocabulary: Vocabulary) -> "Score":
        result = divergence(z[None], teacher, vocabulary, report=True)
        return cls(result.kl.mean().item(), (result.softmax.top == teacher.softmax.top).float().mean().item())

    def entry(self, stage: int, step: int, rate: float) -> dict[str, Any]:
        """For the history. JSON cannot hold the KL of a step that diverged."""
        kl = self.kl if math.isfinite(self.kl) else None
        return {"stage": stage, "step": step, "val_kl": kl, "val_top1": self.top1, "lr": rate}


def subsample(cache: Cache, limit: int, seed: int) -> Cache:
    """At most `limit` rows, in random order."""
    return cache.take(np.random.default_rng(seed).permutation(len(cache))[:limit])


def hold(cache: Cache, stage: int) -> Float[Tensor, "tokens d"]:
    shape = len(cache), cache.header.model.width
    return to_tensor(cache.read_into(scratch_array(shape, STORED_AS[cache.header.dtype]), stage))


def batch_rows(count: int, size: int, steps: int, seed: int) -> Iterator[Tensor]:
    """Rows for each step, from a permutation that is drawn again when it is used up."""
    generator, queue = torch.Generator().manual_seed(seed), torch.arange(0)
    for _ in range(steps):
        while len(queue) < size:
            queue = torch.cat([queue, torch.randperm(count, generator=generator)])
        rows, queue = queue[:size], queue[size:]
        yield rows


def fetch(held: Sequence[Tensor], batches: Iterable[Tensor], device: torch.device) -> Iterator[list[Tensor]]:
    """Each batch's rows of each tensor, in float32 on the device. A GPU's are gathered while it works."""

    def gather(rows: Tensor) -> list[Tensor]:
        picked = [tensor.index_select(0, rows) for tensor in held]
        return [tensor.pin_memory() for tensor in picked] if device.type == "cuda" else picked

    for picked in map_ahead(gather, batches, ahead=0 if device.type == "cpu" else 2):
        yield [tensor.to(device, non_blocking=True).float() for tensor in picked]


def through_norm(readout: Readout, y: Tensor, teacher: Teacher, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    """For translated states [stages, tokens, d]: each token's KL, and its gradient in them."""
    y = y - y.mean(-1, keepdim=True) if readout.centred else y
    inverse_size = (y.norm(dim=-1, keepdim=True).square() / y.shape[-1] + readout.eps).rsqrt()
    z = y * inverse_size
    kl, slope, _ = divergence(z, teacher, vocabulary, gradient=True)
    # The norm undoes any change along z, and a centred one any change in the mean.
    slope.addcmul_(z, (slope * z).mean(-1, keepdim=True), value=-1)
    if readout.centred:
        slope -= slope.mean(-1, keepdim=True)
    return kl, slope.mul_(inverse_size)


@dataclass(frozen=True)
class Validation:
    cache: Cache
    vocabulary: Vocabulary

    def states(self, stage: int) -> Float[Tensor, "tokens d"]:
        return self.cache.states(stage).to(self.vocabulary.gain.device).float()

    @cached_property
    def teacher(self) -> Teacher:
        z = self.cache.readout.standardise(self.states(self.cache.final_stage))
        return Teacher.of(z, self.vocabulary, report=True)

    def score(self, translated: Float[Tensor, "tokens d"]) -> Score:
        """Exact: the whole vocabulary, in float32."""
        return Score.of(self.cache.readout.standardise(translated), self.teacher, self.vocabulary)


def summarise(stage: int, logit_lens: Score, best: Score, best_step: int, steps: int) -> dict[str, Any]:
    return {
        "stage": stage,
        "logit_lens_val_kl": logit_lens.kl,
        "logit_lens_val_top1": logit_lens.top1,
        "tuned_val_kl": best.kl,
        "tuned_val_top1": best.top1,
        "best_step": best_step,
        "steps": steps,
    }
