"""What every kind of lens is: something that scores the states of one model, stage by stage."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Location
from actcache.runtime.identity import ModelIdentity
from actcache.runtime.products import full_precision
from actcache.runtime.stages import StageSpec, choose_stage, choose_stages, format_stages
from actcache.stats.seen import Seen
from actcache.store.cache import Cache

# The most scores that exist at once where only a few of each state's are wanted.
SCORES_AT_ONCE = 1 << 24


class Top(NamedTuple):
    tokens: list[Any]
    """The text of the tokens or words, nested as the leading axes of the states are."""
    scores: Float[Tensor, "... k"]
    """Probabilities for tokens, and cosines for words."""
    ids: Int[Tensor, "... k"]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Lens(ABC):
    kind: ClassVar[str]
    """The name of its folder in this package."""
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
    def stages(self) -> list[int]: ...

    @abstractmethod
    def __call__(self, h: Float[Tensor, "... d"], stage: int) -> Float[Tensor, "... columns"]:
        """A score for each token or word."""

    @abstractmethod
    def direction(self, word: str | int, stage: int) -> Float[Tensor, "d"]:
        """The unit vector at this stage along which the lens reads more of the word."""

    @property
    @abstractmethod
    def column_count(self) -> int:
        """How many tokens or words it scores."""

    @abstractmethod
    def spell_all(self, columns: list[int]) -> list[str]:
        """The token or word of each of these columns of scores."""

    @abstractmethod
    def columns_of(self, word: str) -> list[int]:
        """The columns that stand for a word, if any do."""

    @abstractmethod
    def measurer(self, final: Float[Tensor, "n d"] | None) -> Callable[[Tensor], dict[str, Tensor]]:
        """From some positions' final states, a function of their scores at any stage: what the viewer can colour by.

        Its first measure is the best column's strength.
        """

    @property
    def reads_final_stage(self) -> bool:
        """Whether it needs no fit to read the final stage."""
        return False

    def spell(self, column: int) -> str:
        """The token or word of a column of scores."""
        return self.spell_all([int(column)])[0]

    @abstractmethod
    def save(self, location: Location, *, overwrite: bool = False) -> None: ...

    def strengths(self, scores: Float[Tensor, "... columns"]) -> Float[Tensor, "... columns"]:
        """Scores as `top` reports them."""
        return scores

    @torch.no_grad()
    @full_precision()
    def top(self, h: Float[Tensor, "... d"], stage: int, k: int = 10) -> Top:
        self._require_width(h)
        k = min(k, self.column_count)
        states = h.reshape(-1, h.shape[-1])
        scores = torch.empty(len(states), k, device=h.device)
        ids = torch.empty(len(states), k, dtype=torch.long, device=h.device)
        for start in range(0, len(states), self.states_at_once):
            block = slice(start, start + self.states_at_once)
            scores[block], ids[block] = self.strengths(self(states[block], stage)).topk(k)
        distinct, places = ids.unique(return_inverse=True)
        tokens = np.array(self.spell_all(distinct.tolist()), object)[places.cpu().numpy()]
        shape = (*h.shape[:-1], k)
        return Top(tokens.reshape(shape).tolist(), scores.reshape(shape), ids.reshape(shape))

    @property
    def states_at_once(self) -> int:
        return max(1, SCORES_AT_ONCE // self.column_count)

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

    def _require_width(self, h: Tensor) -> None:
        if h.shape[-1:] != (self.model.width,):
            raise ActcacheError(
                f"the states have shape {tuple(h.shape)}, and {self.model.name}'s are {self.model.width} wide"
            )
