"""Softmax statistics over a vocabulary, a tile at a time, so that no tokens x vocabulary matrix ever exists.

Here a state is `z`: standardised as the final norm does, but before the norm's gain and shift. Its logits are
`softcap(W (gain * z) + u)`, where `u` holds the shift and the head's bias.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import ModuleType
from typing import NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from actcache.lenses.tuned import elementwise
from actcache.lenses.tuned.elementwise import RunningStatistics, RunningSums
from actcache.runtime.devices import free_bytes
from actcache.runtime.products import multiply
from actcache.store.readout import Readout

# Tokens by vocabulary entries. On a CPU a tile stays in cache; on a GPU it fills the card's tensor cores.
TILES = {"cpu": (1024, 768), "cuda": (8192, 8192)}
# Under a softcap, four float32 tiles exist at once. They may take a quarter of a card's free memory.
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
    """A readout on one device: all of its tokens, a tile of them, or a weighted sample."""

    weight: Float[Tensor, "vocabulary d"]
    gain: Float[Tensor, "d"]
    bias: Float[Tensor, "vocabulary"]
    softcap: float
    tile_shape: tuple[int, int]
    log_counts: Float[Tensor, "vocabulary"] | None = None
    """In a sample of the vocabulary, the log of how many tokens each one stands for."""
    dtype: torch.dtype = torch.float32
    """Of the matrix products' operands. A KL that is compared or reported needs float32."""
    fused: bool = False
    """Whether Triton does the work between the matrix products."""

    @classmethod
    def of(cls, readout: Readout, device: torch.device) -> "Vocabulary":
        weight = readout.weight.to(device)
        if device.type == "cpu":  # On a card it stays in 16 bits, since memory is worth a cast for each tile.
            weight = weight.float()
        shift = readout.shift.to(device)
        shift_logits = torch.cat([rows.float() @ shift for rows in weight.split(TILES["cuda"][1])])
        return cls(
            weight=weight,
            gain=readout.gain.to(device),
            bias=readout.bias.to(device) + shift_logits,
            softcap=readout.softcap,
            tile_shape=_tile_shape(device),
        )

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
    def elementwise(self) -> ModuleType:
        """The module whose `absorb` and `contrast` to use."""
        if not self.fused:
            return elementwise
        from actcache.lenses.tuned import kernels  # It imports Triton, which may be absent.

        return kernels

    def tiles(self) -> Iterator["Vocabulary"]:
        width = self.tile_shape[1]
        return (self[first : first + width] for first in range(0, len(self), width))

    def capped(self, products: Tensor) -> Tensor:
        """Logits from `W (gain * z)`, in place."""
        logits = products.add_(self.bias)
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits

    def weighted(self, logits: Tensor) -> Tensor:
        """In place, make each token of a sample count for all those that it stands for."""
        return logits if self.log_counts is None else logits.add_(self.log_counts)

    def logits(self, z: Float[Tensor, "tokens d"]) -> Float[Tensor, "tokens vocabulary"]:
        """For a tile or a small sample."""
        return self.capped(self.products(z))

    def products(self, z: Float[Tensor, "tokens d"]) -> Float[Tensor, "tokens vocabulary"]:
        return multiply(z * self.gain, self.weight.T, self.dtype)

    def softmax(self, z: Float[Tensor, "... d"], *, mean: bool = False, statistics: bool = False) -> Softmax:
        """`mean` costs a second matrix product. `statistics` adds the likeliest token and the entropy."""
        states = rearrange(z, "... d -> (...) d")
        blocks = [self._softmax(block, mean, statistics) for block in states.split(self.tile_shape[0])]
        # Each field, joined over the blocks, gets the leading axes of `z` back.
        fields = (torch.cat(pieces) for pieces in zip(*blocks, strict=True))
        return Softmax(*(field.unflatten(0, z.shape[:-1]) for field in fields))

    def _softmax(self, z: Float[Tensor, "tokens d"], mean: bool, statistics: bool) -> Softmax:
        operand = (z * self.gain).to(self.dtype)
        sums = RunningSums.empty(z)
        running = RunningStatistics.empty(z)
        mean_row = z.new_zeros(len(z), z.shape[1] if mean else 0)
        for tile in self.tiles():
            rows = tile.weight.to(self.dtype)
            products = multiply(operand, rows.T, self.dtype)
            if statistics:
                weights, shrink = elementwise.absorb(products, tile, sums, running)
            else:
                weights, shrink = self.elementwise.absorb(products, tile, sums)
            del products  # Otherwise it would still exist while the next tile's are made.
            if mean:
                mean_row.mul_(shrink[:, None])
                multiply(weights, rows, self.dtype, into=mean_row)
        if mean:
            mean_row.mul_(self.gain).div_(sums.total[:, None])
        log_total = sums.total.log()
        return Softmax(
            logsumexp=sums.peak + log_total,
            mean=mean_row,
            top=running.top,
            entropy=log_total - running.weighted_logs / sums.total,
        )


def _tile_shape(device: torch.device) -> tuple[int, int]:
    height, width = TILES[device.type]
    if device.type == "cuda":
        affordable = free_bytes(device) // (BYTES_PER_CELL * width)
        height = min(height, max(affordable // 256, 1) * 256)
    return height, width
