"""Softmax statistics over a vocabulary, a tile at a time, so that no tokens x vocabulary matrix ever exists.

Here a state is `z`: standardised as the final norm does, but before the norm's gain and shift. Its logits are
`softcap(W (gain * z) + u)`, where `u` holds the shift and the head's bias.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from actcache.runtime.devices import has_bfloat16
from actcache.store.readout import Readout

# Tokens by vocabulary entries. On a CPU a tile stays in cache; on a GPU it fills the card's tensor cores.
TILES = {"cpu": (1024, 768), "cuda": (8192, 8192)}
# exp() of anything lower is a denormal number, which some CPUs multiply a hundred times more slowly.
LOWEST_EXPONENT = -60.0


class Softmax(NamedTuple):
    """For each token, what was asked for of its distribution `q`."""

    logsumexp: Float[Tensor, "tokens"]
    mean: Float[Tensor, "tokens d"]
    """`q W * gain`. Without a softcap, this is the gradient of `logsumexp` in `z`."""
    top: Int[Tensor, "tokens"] = torch.empty(0)


def multiply(a: Tensor, b: Tensor, dtype: torch.dtype, into: Tensor | None = None) -> Tensor:
    """`a @ b`, added to `into` if given, with operands in `dtype` and accumulation in float32."""
    a, b = a.to(dtype), b.to(dtype)
    product, add = (torch.mm, torch.addmm) if a.ndim == 2 else (torch.bmm, torch.baddbmm)
    if a.is_cuda and dtype != torch.float32:
        result = product(a, b, out_dtype=torch.float32)
        return result if into is None else into.add_(result)
    return product(a.float(), b.float()) if into is None else add(into, a.float(), b.float(), out=into)


@dataclass(frozen=True)
class Vocabulary:
    weight: Float[Tensor, "vocabulary d"]
    gain: Float[Tensor, "d"]
    bias: Float[Tensor, "vocabulary"]
    softcap: float
    log_counts: Float[Tensor, "vocabulary"] | None = None
    """In a sample of the vocabulary, the log of how many tokens each one stands for."""
    dtype: torch.dtype = torch.float32
    """Of the GEMMs' operands. A KL that is compared or reported needs float32."""

    @classmethod
    def of(cls, readout: Readout, device: torch.device) -> "Vocabulary":
        weight, shift = readout.weight.to(device), readout.shift.to(device)
        weight = weight.float() if device.type == "cpu" else weight  # A card's memory is worth a cast per tile.
        shifted = torch.cat([rows.float() @ shift for rows in weight.split(TILES["cuda"][1])])
        return cls(weight, readout.gain.to(device), readout.bias.to(device) + shifted, readout.softcap)

    def for_training(self) -> "Vocabulary":
        """With 16-bit operands on a GPU. Standardised states fit float16, which cards without bfloat16 have."""
        device = self.weight.device
        if device.type != "cuda":
            return self
        return replace(self, dtype=torch.bfloat16 if has_bfloat16(device) else torch.float16)

    def __len__(self) -> int:
        return len(self.weight)

    def __getitem__(self, tokens: Tensor | slice) -> "Vocabulary":
        log_counts = None if self.log_counts is None else self.log_counts[tokens]
        return replace(self, weight=self.weight[tokens], bias=self.bias[tokens], log_counts=log_counts)

    @property
    def tile_shape(self) -> tuple[int, int]:
        return TILES[self.weight.device.type]

    def tiles(self) -> Iterator[tuple[int, "Vocabulary"]]:
        """Runs of the vocabulary, each with its first token."""
        width = self.tile_shape[1]
        return ((first, self[first : first + width]) for first in range(0, len(self), width))

    def capped(self, products: Tensor) -> Tensor:
        """Logits from `W (gain * z)`, in place."""
        logits = products.add_(self.bias)
        return logits.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else logits

    def weighted(self, logits: Tensor) -> Tensor:
        return logits if self.log_counts is None else logits.add_(self.log_counts)

    def logits(self, z: Float[Tensor, "tokens d"]) -> Float[Tensor, "tokens vocabulary"]:
        """For a tile or a small sample."""
        return self.capped(multiply(z * self.gain, self.weight.T, self.dtype))

    def softmax(self, z: Float[Tensor, "... d"], *, mean: bool = False, report: bool = False) -> Softmax:
        """`mean` costs a second GEMM. `report` adds the likeliest token."""
        blocks = z.flatten(0, -2).split(self.tile_shape[0])
        pieces = zip(*(self._softmax(block, mean, report) for block in blocks), strict=True)
        return Softmax(*(torch.cat(piece).unflatten(0, z.shape[:-1]) for piece in pieces))

    def _softmax(self, z: Tensor, mean: bool, report: bool) -> Softmax:
        operand = (z * self.gain).to(self.dtype)
        peak, total = z.new_full((len(z),), -1e30), z.new_zeros(len(z))
        moment, top = z.new_zeros(len(z), z.shape[1] if mean else 0), z.new_zeros(len(z), dtype=torch.long)
        # The online softmax (Milakov and Gimelshein, 2018): sums are kept relative to the peak so far.
        for first, tile in self.tiles():
            rows = tile.weight.to(self.dtype)
            logits = tile.weighted(tile.capped(multiply(operand, rows.T, self.dtype)))
            best = logits.amax(1)
            if report:  # argmax is slow, and after the first tiles few tokens have a new favourite.
                changed = (best > peak).nonzero()[:, 0]
                top[changed] = first + logits[changed].argmax(1)
            higher = torch.maximum(peak, best)
            shrink, peak = (peak - higher).exp_(), higher
            weights = logits.sub_(peak[:, None]).clamp_min_(LOWEST_EXPONENT).exp_().to(self.dtype)
            total = total * shrink + weights.sum(1, dtype=torch.float32)
            if mean:
                multiply(weights, rows, self.dtype, into=moment.mul_(shrink[:, None]))
        moment = moment.mul_(self.gain).div_(total[:, None]) if mean else moment
        return Softmax(peak + total.log(), moment, top)
