"""What every kind of lens is: something that scores the states of one model, stage by stage.

A lens's scores have a column for each token, or for each whole word. The viewer and `top` know no more than that.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Location
from actcache.runtime.identity import ModelIdentity
from actcache.runtime.options import checks_options, public_names
from actcache.runtime.products import full_precision
from actcache.runtime.stages import StageSpec, choose_stage, choose_stages, format_stages
from actcache.stats.seen import Seen
from actcache.store.cache import Cache

# The most scores that exist at once where only a few of each state's are wanted.
SCORES_AT_ONCE = 1 << 24
Measurer = Callable[[Float[Tensor, "positions columns"]], dict[str, Float[Tensor, "positions"]]]
"""From a stage's scores, the values that the viewer can colour cells by. The first is the best column's strength."""


class Top(NamedTuple):
    """The best columns for each state, best first."""

    tokens: list[Any]
    """The text of the tokens or words, nested as the leading axes of the states are."""
    scores: Float[Tensor, "... k"]
    """Probabilities for tokens, and cosines for words."""
    ids: Int[Tensor, "... k"]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Lens(ABC):
    """Reads one model's states as scores for tokens or words. `load`, `logit_lens` and the `fit_` functions make one.

    Call it as `lens(h, stage)` for all the scores, or use `top` for the best few. `model` says what it was fitted
    for, `fit` how, and `seen` on what.

    Example:
        >>> lens = actcache.lenses.load("runs/lens")
        >>> scores = lens(cache.select(last=True).states(20), stage=20)
    """

    PUBLIC: ClassVar[tuple[str, ...]] = (
        "stages",
        "top",
        "direction",
        "spell",
        "columns_of",
        "save",
        "name",
        "model",
        "fit",
        "seen",
    )
    __dir__ = public_names

    kind: ClassVar[str]
    """The name of its folder in this package."""
    strength_name: ClassVar[str]
    """What `strengths` are."""
    name: str
    model: ModelIdentity
    seen: Seen = field(default_factory=Seen)
    """What the fit trained or validated on, and so what `evaluate` leaves out."""
    fit: dict[str, Any] = field(default_factory=dict)
    """The settings of the fit, and a summary of each stage."""

    def __repr__(self) -> str:
        return f"<{self.name} for {self.model.name}, stages {format_stages(self.stages)}>"

    @property
    @abstractmethod
    def stages(self) -> list[int]:
        """Those that it was fitted for, in order."""

    @abstractmethod
    def __call__(self, h: Float[Tensor, "... d"], stage: int) -> Float[Tensor, "... columns"]:
        """A score for each token or word."""

    @checks_options
    @torch.no_grad()
    @full_precision()
    def top(self, h: Float[Tensor, "... d"], stage: int, k: int = 10) -> Top:
        """The best tokens or words for each state. Any number of states fits in memory.

        Args:
            h: States, with any leading axes.
            stage: The stage that they are of. A negative one counts back from the final stage, which is -1.
            k: How many to give for each state.

        Returns:
            `tokens` as text; `scores`, which are probabilities for tokens and cosines for words; and their `ids`.

        Example:
            >>> lens.top(cache.select(last=True).states(20), stage=20, k=5).tokens
        """
        self._require_width(h)
        k = min(k, self.column_count)
        states = rearrange(h, "... d -> (...) d")
        scores = torch.empty(len(states), k, device=h.device)
        ids = torch.empty(len(states), k, dtype=torch.long, device=h.device)
        for block in self.blocks(len(states)):
            scores[block], ids[block] = self.strengths(self(states[block], stage)).topk(k)
        distinct, places = ids.unique(return_inverse=True)
        tokens = np.array(self.spell_all(distinct.tolist()), object)[places.cpu().numpy()]
        shape = (*h.shape[:-1], k)
        return Top(tokens=tokens.reshape(shape).tolist(), scores=scores.reshape(shape), ids=ids.reshape(shape))

    @checks_options
    @abstractmethod
    def direction(self, word: str | int, stage: int) -> Float[Tensor, "d"]:
        """The unit vector at a stage along which the lens reads more of a token or word.

        Args:
            word: Its text, or its column of scores, as in the `ids` of `top`.
            stage: One of `stages`. A negative one counts back from the final stage, which is -1.

        Example:
            >>> blue = lens.direction("blue", stage=20)
        """

    @checks_options
    def spell(self, column: int) -> str:
        """The token or word of a column of scores.

        Args:
            column: From 0. For a lens of tokens, this is the token's id.

        Example:
            >>> lens.spell(lens(h[-1], stage=20).argmax())
        """
        return self.spell_all([self._checked_column(column)])[0]

    @checks_options
    @abstractmethod
    def columns_of(self, word: str) -> list[int]:
        """The columns of scores that stand for a word. There are none if the lens cannot read it.

        Args:
            word: For a lens of tokens, this finds its token with a space before it, and as it is written.

        Example:
            >>> lens(h, stage=20)[:, lens.columns_of("blue")]
        """

    @checks_options
    @abstractmethod
    def save(self, location: Location, *, overwrite: bool = False) -> None:
        """Write the lens into a folder, for `actcache.lenses.load`.

        Args:
            location: A path or an fsspec URL.
            overwrite: Replace a lens that is there. It stays until the new one is whole.

        Example:
            >>> lens.save("runs/lens")
        """

    # The rest is for actcache's own evaluations and viewer.

    @property
    @abstractmethod
    def column_count(self) -> int:
        """How many tokens or words it scores."""

    @abstractmethod
    def spell_all(self, columns: list[int]) -> list[str]:
        """The token or word of each of these columns of scores."""

    @abstractmethod
    def measurer(self, final: Float[Tensor, "positions d"] | None) -> Measurer:
        """For the positions that have these final states, which a cache may lack."""

    @property
    def reads_final_stage(self) -> bool:
        """Whether it needs no fit to read the final stage."""
        return False

    @property
    def reads_images(self) -> bool:
        """Whether it was fitted on image tokens too, or needs no fit."""
        return bool(self.fit.get("image_tokens"))

    def strengths(self, scores: Float[Tensor, "... columns"]) -> Float[Tensor, "... columns"]:
        """Scores as `top` reports them."""
        return scores

    def blocks(self, states: int) -> Iterator[slice]:
        """Divide this many states so that each block's scores are within SCORES_AT_ONCE."""
        size = max(1, SCORES_AT_ONCE // self.column_count)
        return (slice(start, start + size) for start in range(0, states, size))

    def choose_stage(self, stage: int) -> int:
        readable = [*self.stages, self.model.layers] if self.reads_final_stage else self.stages
        return choose_stage(stage, readable, "this lens", self.model.layers)

    def stages_in(self, cache: Cache, wanted: StageSpec = None) -> list[int]:
        """The stages at which this lens can read a cache, which must be of its model."""
        if not self.model.matches(cache.header.model):
            raise ActcacheError(f"this lens is for {self.model}, but {cache.folder} is of {cache.header.model}")
        common = [stage for stage in self.stages if stage in cache.stages]
        if not common:
            raise ActcacheError(f"{cache.folder} has none of this lens's stages")
        return choose_stages(wanted, common, f"this lens with {cache.folder}", self.model.layers)

    @property
    def _known_columns(self) -> int:
        """How many columns have a text and a direction. A kind may have more of those than it scores by default."""
        return self.column_count

    def _checked_column(self, column: int) -> int:
        try:
            number = operator.index(column)
        except TypeError:
            raise ActcacheError(f"a token's id or a column is a whole number, not {column!r}") from None
        if not 0 <= number < self._known_columns:
            raise ActcacheError(f"id {number} does not exist: this lens has 0 to {self._known_columns - 1}")
        return number

    def _require_width(self, h: Tensor) -> None:
        if h.shape[-1:] != (self.model.width,):
            raise ActcacheError(
                f"the states have shape {tuple(h.shape)}, and {self.model.name}'s are {self.model.width} wide"
            )
