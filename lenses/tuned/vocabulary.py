"""Softmax statistics over a vocabulary, a tile at a time, so that no tokens x vocabulary matrix ever exists.

Here a state is `z`: standardised as the final norm does, but before the norm's gain and shift. Its logits are
`softcap(W (gain * z) + u)`, where `u` holds the shift and the head's bias.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from actcache.lenses.tuned import passes
from actcache.lenses.tuned.passes import Report, Running
from actcache.runtime.devices import free_bytes
from actcache.runtime.products import multiply
from actcache.store.readout import Readout

# Tokens by vocabulary entries. On a CPU a tile stays in cache; on a GPU it fills the card's tensor cores.
TILES = {"cpu": (1024, 768), "cuda": (8192, 8192)}
# The most tiles that exist at once is under a softcap, and they get a quarter of the free memory.
BYTES_PER_CELL = 4 * 16


class Softmax(NamedTuple):
    """For each token, what was asked for of its distribution `q`."""

    logsumexp: Float[Tensor, "tokens"]
    mean: Float[Tensor, "tokens d"]
    """`q W * gain`. Without a softcap, this is the gradient of `logsumexp` in `z`."""
    top: Int[Tensor, "tokens"] = torch.empty(0)
    entropy: Float[Tensor, "tokens"] = torch.empty(0)


@dataclass(frozen=True)
class Vocabulary:
    weight: Float[Tensor, "vocabulary d"]
    gain: Float[Tensor, "d"]
    bias: Float[Tensor, "vocabulary"]
    softcap: float
    tile_shape: tuple[int, int]
    log_counts: Float[Tensor, "vocabulary"] | None = None
    """In a sample of the vocabulary, the log of how many tokens each one stands for."""
    dtype: torch.dtype = torch.float32
    """Of the GEMMs' operands. A KL that is compared or reported needs float32."""
    fused: bool = False
    """Whether Triton does the work between the GEMMs."""

    @classmethod
    def of(cls, readout: Readout, device: torch.device) -> "Vocabulary":
        weight, shift = readout.weight.to(device), readout.shift.to(device)
        weight = weight.float() if device.type == "cpu" else weight  # A card's memory is worth a cast per tile.
        shifted = torch.cat([rows.float() @ shift for rows in weight.split(TILES["cuda"][1])])
        height, width = TILES[device.type]
        if device.type == "cuda":
            height = min(height, max(free_bytes(device) // (BYTES_PER_CELL * width) // 256, 1) * 256)
        return cls(weight, readout.gain.to(device), readout.bias.to(device) + shifted, readout.softcap, (height, width))

    def __len__(self) -> int:
        return len(self.weight)

    def __getitem__(self, tokens: Tensor | slice) -> "Vocabulary":
        log_counts = None if self.log_counts is None else self.log_counts[tokens]
        return replace(self, weight=self.weight[tokens], bias=self.bias[tokens], log_counts=log_counts)

    @property
    def device(self) -> torch.device:
        return self.gain.device

    def logit_of(self, tokens: Int[Tensor, "tokens"], z: Float[Tensor, "... tokens d"]) -> Float[Tensor, "... tokens"]:
        """Each state's logit for one token of its own."""
        rows = self[tokens]
        return rows.capped((z * (rows.gain * rows.weight)).sum(-1))

    @property
    def passes(self) -> ModuleType:
        return import_module("actcache.lenses.tuned.kernels") if self.fused else passes

    def tiles(self) -> Iterator["Vocabulary"]:
        width = self.tile_shape[1]
        return (self[first : first + width] for first in range(0, len(self), width))

    def capped(self, products: Tensor) -> Tensor:
        """Logits from `W (gain * z)`, in place."""
        logits = products.add_(self.bias)
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits

    def weighted(self, logits: Tensor) -> Tensor:
        return logits if self.log_counts is None else logits.add_(self.log_counts)

    def logits(self, z: Float[Tensor, "tokens d"]) -> Float[Tensor, "tokens vocabulary"]:
        """For a tile or a small sample."""
        return self.capped(self.products(z))

    def products(self, z: Float[Tensor, "tokens d"]) -> Float[Tensor, "tokens vocabulary"]:
        return multiply(z * self.gain, self.weight.T, self.dtype)

    def softmax(self, z: Float[Tensor, "... d"], *, mean: bool = False, report: bool = False) -> Softmax:
        """`mean` costs a second GEMM. `report` adds the likeliest token and the entropy."""
        blocks = z.flatten(0, -2).split(self.tile_shape[0])
        pieces = zip(*(self._softmax(block, mean, report) for block in blocks), strict=True)
        return Softmax(*(torch.cat(piece).unflatten(0, z.shape[:-1]) for piece in pieces))

    def _softmax(self, z: Tensor, mean: bool, report: bool) -> Softmax:
        operand, running = (z * self.gain).to(self.dtype), Running.before(z)
        notes = Report(z.new_zeros(len(z), dtype=torch.long), z.new_zeros(len(z)))
        absorb = partial(passes.absorb, report=notes) if report else self.passes.absorb
        moment = z.new_zeros(len(z), z.shape[1] if mean else 0)
        for tile in self.tiles():
            rows = tile.weight.to(self.dtype)
            weights, shrink = absorb(multiply(operand, rows.T, self.dtype), tile, running)
            if mean:
                multiply(weights, rows, self.dtype, into=moment.mul_(shrink[:, None]))
        moment = moment.mul_(self.gain).div_(running.total[:, None]) if mean else moment
        log_total = running.total.log()
        return Softmax(running.peak + log_total, moment, notes.top, log_total - notes.spread / running.total)
