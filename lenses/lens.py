"""What every kind of lens is: something that scores the states of one model, stage by stage."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from actcache.lenses.exposure import Exposure
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Location
from actcache.runtime.stages import StageSpec, choose_stages, format_stages
from actcache.store.cache import Cache
from actcache.store.header import ModelIdentity


class Top(NamedTuple):
    tokens: list[Any]
    """The text of the tokens or words, nested as the leading axes of the states are."""
    scores: Float[Tensor, "... k"]
    """Probabilities for tokens, and cosines for words."""
    ids: Int[Tensor, "... k"]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Lens(ABC):
    name: str
    model: ModelIdentity
    seen: Exposure = field(default_factory=Exposure)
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
    def direction(self, word: str, stage: int) -> Float[Tensor, "d"]:
        """The unit vector at this stage along which the lens reads more of the word."""

    @abstractmethod
    def spell(self, column: int) -> str:
        """The token or word of a column of scores."""

    @abstractmethod
    def save(self, location: Location, *, overwrite: bool = False) -> None: ...

    def strengths(self, scores: Float[Tensor, "... columns"]) -> Float[Tensor, "... columns"]:
        """Scores as `top` reports them."""
        return scores

    @torch.no_grad()
    def top(self, h: Float[Tensor, "... d"], stage: int, k: int = 10) -> Top:
        def spelled(ids: Any) -> Any:
            return [spelled(item) for item in ids] if isinstance(ids, list) else self.spell(ids)

        strengths = self.strengths(self(h, stage))
        scores, ids = strengths.topk(min(k, strengths.shape[-1]))
        return Top(spelled(ids.tolist()), scores, ids)

    def stages_in(self, cache: Cache, wanted: StageSpec = None) -> list[int]:
        """The stages at which this lens can read a cache, which must be of its model."""
        if cache.header.model.weights != self.model.weights:
            raise ActcacheError(f"this lens is for {self.model}, but {cache.folder} is of {cache.header.model}")
        common = [stage for stage in self.stages if stage in cache.stages]
        if not common:
            raise ActcacheError(f"{cache.folder} has none of this lens's stages")
        return choose_stages(wanted, common, f"this lens with {cache.folder}")

    def _require_width(self, h: Tensor) -> None:
        if h.shape[-1:] != (self.model.width,):
            raise ActcacheError(
                f"the states have shape {tuple(h.shape)}, and {self.model.name}'s are {self.model.width} wide"
            )
