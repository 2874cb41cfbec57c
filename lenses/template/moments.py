"""What a template lens needs to know of a stage's states: each word's mean, and one covariance.

Every passage of word `w` weighs `1 / P_w`, so the passages are counted first. Sums are kept in float64 about a
fixed shift near the mean, since raw sums of squares lose a small spread around a large mean.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import safetensors.torch
import torch
from jaxtyping import Float, Int
from torch import Tensor

from actcache.runtime.devices import allocate
from actcache.runtime.errors import ActcacheError
from actcache.runtime.options import checks_options, public_names
from actcache.runtime.products import multiply_doubles, yielding_to_numpy

GRAM_ROWS = 8192
# The shift is the median of about this many states of the first batch.
SHIFT_SAMPLE = 128
# The passes before the Gram product take this many values at a time, which stay in a CPU's cache.
TILE_VALUES = {"cpu": 1 << 18, "cuda": 1 << 26}


@dataclass(repr=False, kw_only=True)
class Moments:
    """Running sums of one stage's states, for a template lens whose passages are too many to cache.

    Start with `expecting`, feed it with `add`, and give it to `TemplateLens.from_moments`. The moments of workers
    that shared the passages merge with `+`. In the fields, `y` is a state less `shift`, and `v` its word's weight.

    Example:
        >>> moments = Moments.expecting([2, 1], width=576)
        >>> moments.add(model.capture(passages).states(20), words=[0, 0, 1])
    """

    PUBLIC = ("expecting", "add", "add_all", "counts", "mean", "differences", "to")
    __dir__ = public_names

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

    def __repr__(self) -> str:
        passages = int(self.counts.sum())
        return f"<Moments of {len(self.counts):,} words, {len(self.shift)} wide, after {passages:,} passages>"

    @classmethod
    @checks_options
    def expecting(cls, counts: Tensor | list[int], width: int, device: torch.device | str = "cpu") -> "Moments":
        """Empty moments.

        Args:
            counts: How many passages each word will have in all, however they are shared among workers.
            width: Of the model's states.
            device: Where the sums are kept and computed, in float64.

        Example:
            >>> moments = Moments.expecting([40, 38], model.identity.width)
        """
        planned = torch.as_tensor(counts, dtype=torch.float64, device=device)
        zeros = planned.new_zeros
        return cls(
            weights=1 / planned,
            counts=zeros(len(planned)),
            shift=zeros(width),
            sums=zeros(len(planned), width),
            second=zeros(width, width),
            third=zeros(width),
            fourth=zeros(()),
        )

    @checks_options
    def add(self, h: Float[Tensor, "n d"], words: Int[Tensor, "n"] | list[int]) -> None:
        """Take in states.

        Args:
            h: The state at the end of each passage.
            words: For each, the number of its word: its place in the `counts` that `expecting` was given.

        Example:
            >>> moments.add(model.capture(passages).states(20), words=[0, 0, 1])
        """
        self.add_all([(h, words)])

    @checks_options
    def add_all(self, batches: Iterable[tuple[Tensor, Tensor | list[int]]]) -> None:
        """As `add` for each batch, but faster, since the batches share their working memory.

        Args:
            batches: Pairs of states and word numbers.

        Example:
            >>> moments.add_all((states, words[rows]) for rows, states in cache.batches(20))
        """
        device = self.shift.device
        width = len(self.shift)
        scaled = allocate((GRAM_ROWS, width), torch.float64, device)
        gram = allocate((width, width), torch.float64, device)
        for h, words in batches:
            h = h.detach().to(device)
            words = torch.as_tensor(words, device=device)
            if len(h) and not self.counts.any():
                sample = h[:: max(1, len(h) // SHIFT_SAMPLE)]
                self.shift = sample.double().median(0).values
            self.counts += words.bincount(minlength=len(self.counts))
            with yielding_to_numpy():
                for block, block_words in zip(h.split(GRAM_ROWS), words.split(GRAM_ROWS), strict=True):
                    y = scaled[: len(block)]
                    self._add_all_but_second(block, block_words, out=y)
                    self.second += multiply_doubles(y.T, y, out=gram)

    def _add_all_but_second(self, h: Tensor, words: Tensor, out: Tensor) -> None:
        """This leaves `sqrt(v) y` in `out`, whose Gram matrix is what `second` gains."""
        height = max(1, TILE_VALUES[out.device.type] // out.shape[1])
        for tile, tile_words, y in zip(h.split(height), words.split(height), out.split(height), strict=True):
            y.copy_(tile).sub_(self.shift)
            weights = self.weights[tile_words]
            squares = torch.linalg.vector_norm(y, dim=1).square()
            self.sums.index_add_(0, tile_words, y)
            self.third += (weights * squares) @ y
            self.fourth += weights @ squares.square()
            y.mul_(weights.sqrt()[:, None])

    def __add__(self, other: "Moments") -> "Moments":
        """The moments of both shares of the same words' passages."""
        if not torch.equal(self.weights, other.weights):
            raise ActcacheError("moments can be merged only if they expect the same counts")
        shift = self.shift if self.counts.any() else other.shift
        ours = self.about(shift)
        theirs = other.about(shift)
        return replace(
            ours,
            counts=ours.counts + theirs.counts,
            sums=ours.sums + theirs.sums,
            second=ours.second + theirs.second,
            third=ours.third + theirs.third,
            fourth=ours.fourth + theirs.fourth,
        )

    def followed_by(self, other: "Moments") -> "Moments":
        """The moments of these words and then some other words."""
        theirs = other.about(self.shift)
        return Moments(
            weights=torch.cat([self.weights, theirs.weights]),
            counts=torch.cat([self.counts, theirs.counts]),
            shift=self.shift,
            sums=torch.cat([self.sums, theirs.sums]),
            second=self.second + theirs.second,
            third=self.third + theirs.third,
            fourth=self.fourth + theirs.fourth,
        )

    def about(self, shift: Float[Tensor, "d"]) -> "Moments":
        """The same moments about another shift, by expanding each power of `y + step`."""
        step = self.shift - shift
        step_squared = step @ step
        first = self.weights @ self.sums
        first_step = first @ step
        second_step = self.second @ step
        trace = self.second.trace()
        total = self.total
        third = self.third + 2 * second_step + step_squared * first
        third += (trace + 2 * first_step + total * step_squared) * step
        fourth = self.fourth + 4 * (second_step + self.third) @ step
        fourth += step_squared * (2 * trace + 4 * first_step + total * step_squared)
        return replace(
            self,
            shift=shift,
            sums=torch.addr(self.sums, self.counts, step),
            second=torch.addr(self.second, first + total * step, step).addr_(step, first),
            third=third,
            fourth=fourth,
        )

    @property
    def total(self) -> Tensor:
        """The sum of `v`."""
        return self.weights @ self.counts

    @property
    def mean(self) -> Float[Tensor, "d"]:
        """The mean state, with every word weighted equally."""
        return self.shift + self.weights @ self.sums / self.total

    @property
    def differences(self) -> Float[Tensor, "words d"]:
        """Each word's mean less the mean of all: zero for a word that has had no passage."""
        return torch.addr(self.sums, self.counts, self.shift - self.mean).div_(self.counts.clamp_min(1)[:, None])

    @checks_options
    def to(self, device: torch.device | str) -> "Moments":
        """The same moments on another device.

        Args:
            device: As in "cpu" or "cuda:1".

        Example:
            >>> merged = first.to("cpu") + second.to("cpu")
        """
        return Moments(**{name: tensor.to(device) for name, tensor in vars(self).items()})

    def to_bytes(self) -> bytes:
        return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in vars(self).items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> "Moments":
        return cls(**safetensors.torch.load(content))
