"""What a template lens needs to know of a stage's states: each word's mean, and one covariance.

Every passage of word `w` weighs `1 / P_w`, so the passages are counted first. Sums are kept in float64 about a
fixed shift near the mean, since raw sums of squares lose a small spread around a large mean.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace

import safetensors.torch
import torch
from jaxtyping import Float, Int
from torch import Tensor

from actcache.runtime.devices import allocate
from actcache.runtime.errors import ActcacheError
from actcache.runtime.products import multiply_doubles, yielding_to_numpy

GRAM_ROWS = 8192
# The passes before the Gram product take this many values at a time, which stay in a CPU's cache.
TILE_VALUES = {"cpu": 1 << 18, "cuda": 1 << 26}


@dataclass
class Moments:
    """With `y` a state less the shift, and `v` its word's weight."""

    weights: Float[Tensor, "words"]
    """Of each of a word's passages. A ceiling phrase has 0: it gets a template and changes no other."""
    counts: Float[Tensor, "words"]
    shift: Float[Tensor, "d"]
    sums: Float[Tensor, "words d"]
    """Of `y`, by word."""
    second: Float[Tensor, "d d"]
    """The sum of `v y y'`."""
    third: Float[Tensor, "d"]
    """The sum of `v |y|^2 y`."""
    fourth: Float[Tensor, ""]
    """The sum of `v |y|^4`. Ledoit and Wolf's shrinkage needs these last two."""

    @classmethod
    def expecting(cls, counts: Tensor | list[int], width: int, device: torch.device | str = "cpu") -> "Moments":
        """Empty moments for words that will have `counts` passages in all, however they are shared among workers."""
        planned = torch.as_tensor(counts, dtype=torch.float64, device=device)
        shapes = len(planned), width, (len(planned), width), (width, width), width, ()
        return cls(1 / planned, *(planned.new_zeros(shape) for shape in shapes))

    def add(self, h: Float[Tensor, "n d"], words: Int[Tensor, "n"] | list[int]) -> None:
        """Take in states, each with the number of its word."""
        self.add_all([(h, words)])

    def add_all(self, batches: Iterable[tuple[Tensor, Tensor | list[int]]]) -> None:
        """`add` for each batch, in working memory that they share: fresh memory costs more than the passes over it."""
        device, width = self.shift.device, len(self.shift)
        scaled, gram = (allocate((rows, width), torch.float64, device) for rows in (GRAM_ROWS, width))
        for h, words in batches:
            h, words = h.detach().to(device), torch.as_tensor(words, device=device)
            if len(h) and not self.counts.any():
                self.shift = h[:: max(1, len(h) // 128)].double().median(0).values
            self.counts += words.bincount(minlength=len(self.counts))
            with yielding_to_numpy():
                for states, own in zip(h.split(GRAM_ROWS), words.split(GRAM_ROWS), strict=True):
                    y = self._add_but_second(states, own, scaled[: len(states)])
                    self.second += multiply_doubles(y.T, y, out=gram)

    def _add_but_second(self, h: Tensor, words: Tensor, out: Tensor) -> Tensor:
        """Returns `sqrt(v) y`, in `out`."""
        height = max(1, TILE_VALUES[out.device.type] // out.shape[1])
        for states, own, y in zip(h.split(height), words.split(height), out.split(height), strict=True):
            self.sums.index_add_(0, own, y.copy_(states).sub_(self.shift))
            weights, squares = self.weights[own], torch.linalg.vector_norm(y, dim=1).square()
            self.third += (weights * squares) @ y
            self.fourth += weights @ squares.square()
            y.mul_(weights.sqrt()[:, None])
        return out

    def __add__(self, other: "Moments") -> "Moments":
        """The moments of both shares of the same words' passages."""
        if not torch.equal(self.weights, other.weights):
            raise ActcacheError("moments can be merged only if they expect the same counts")
        ours, theirs = (part.about(self.shift if self.counts.any() else other.shift) for part in (self, other))
        summed = ("counts", "sums", "second", "third", "fourth")
        return replace(ours, **{name: getattr(ours, name) + getattr(theirs, name) for name in summed})

    def beside(self, other: "Moments") -> "Moments":
        """The moments of these words followed by other words."""
        theirs = other.about(self.shift)
        joined = {
            name: torch.cat([getattr(self, name), getattr(theirs, name)]) for name in ("weights", "counts", "sums")
        }
        pooled = {name: getattr(self, name) + getattr(theirs, name) for name in ("second", "third", "fourth")}
        return Moments(shift=self.shift, **joined, **pooled)

    def about(self, shift: Float[Tensor, "d"]) -> "Moments":
        """The same moments about another shift, by expanding each power of `y + step`."""
        step, first, trace = self.shift - shift, self.weights @ self.sums, self.second.trace()
        size, along, pushed = step @ step, first @ step, self.second @ step
        second = torch.addr(self.second, first + self.total * step, step).addr_(step, first)
        third = self.third + 2 * pushed + size * first + (trace + 2 * along + self.total * size) * step
        fourth = self.fourth + 4 * (pushed + self.third) @ step + size * (2 * trace + 4 * along + self.total * size)
        return Moments(
            self.weights, self.counts, shift, torch.addr(self.sums, self.counts, step), second, third, fourth
        )

    @property
    def total(self) -> Tensor:
        return self.weights @ self.counts

    @property
    def mean(self) -> Float[Tensor, "d"]:
        return self.shift + self.weights @ self.sums / self.total

    @property
    def differences(self) -> Float[Tensor, "words d"]:
        """Each word's mean less the mean of all: zero for a word that has had no passage."""
        return torch.addr(self.sums, self.counts, self.shift - self.mean).div_(self.counts.clamp_min(1)[:, None])

    def to(self, device: torch.device | str) -> "Moments":
        return Moments(*(getattr(self, field.name).to(device) for field in fields(self)))

    def to_bytes(self) -> bytes:
        return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in vars(self).items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> "Moments":
        return cls(**safetensors.torch.load(content))
