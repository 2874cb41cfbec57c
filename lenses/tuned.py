"""The tuned lens (Belrose et al., 2023, arXiv:2303.08112): an affine translator per stage, then the readout.

The logit lens (nostalgebraist, 2020) is the tuned lens whose translators are zero.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

import actcache
from actcache.lenses.exposure import Exposure
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Location
from actcache.runtime.stages import choose_stages, format_stages
from actcache.store.cache import Cache
from actcache.store.header import ModelIdentity
from actcache.store.readout import Readout


class Translator(NamedTuple):
    weight: Float[Tensor, "d d"]
    bias: Float[Tensor, "d"]

    def __call__(self, h: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
        h = h.float()
        return h + functional.linear(h, self.weight.to(h.device), self.bias.to(h.device))

    def to(self, device: torch.device | str) -> "Translator":
        return Translator(self.weight.to(device), self.bias.to(device))


class Top(NamedTuple):
    tokens: list[Any]
    """The tokens' text, nested as the leading axes of the states are."""
    probabilities: Float[Tensor, "... k"]
    ids: Int[Tensor, "... k"]


@dataclass(frozen=True, eq=False, repr=False)
class TunedLens:
    model: ModelIdentity
    readout: Readout
    tokenizer: Tokenizer
    translators: dict[int, Translator | None]
    """By stage. None is the zero translator."""
    seen: Exposure = field(default_factory=Exposure)
    """What the fit trained or validated on, and so what `evaluate` leaves out."""
    fit: dict[str, Any] = field(default_factory=dict)
    """The settings of the fit, and a summary of each stage."""
    history: list[dict[str, Any]] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<{self.name} for {self.model.name}, stages {format_stages(self.stages)}>"

    @property
    def name(self) -> str:
        return "tuned lens" if self.fit else "logit lens"

    @property
    def stages(self) -> list[int]:
        return sorted(self.translators)

    def __call__(self, h: Float[Tensor, "... d"], stage: int) -> Float[Tensor, "... vocabulary"]:
        """Logits for states at a stage."""
        return self.readout(self.translate(h, stage))

    def translate(self, h: Float[Tensor, "... d"], stage: int) -> Float[Tensor, "... d"]:
        if h.shape[-1:] != (self.model.width,):
            raise ActcacheError(
                f"the states have shape {tuple(h.shape)}, and {self.model.name}'s are {self.model.width} wide"
            )
        translator = self._translator(stage)
        return h.float() if translator is None else translator(h)

    def top(self, h: Float[Tensor, "... d"], stage: int, k: int = 10) -> Top:
        probabilities, ids = self(h, stage).softmax(-1).topk(k)
        return Top(self._decode(ids.tolist()), probabilities, ids)

    def direction(self, word: str, stage: int) -> Float[Tensor, "d"]:
        """The unit vector at this stage along which the lens reads more of the word, with a space before it."""
        ids = self.tokenizer.encode(f" {word.strip()}", add_special_tokens=False).ids
        if len(ids) != 1:
            raise ActcacheError(f"{word!r} is {len(ids)} tokens; only a template lens has directions for such words")
        readout, translator = self.readout, self._translator(stage)
        row = (readout.weight[ids[0]].float() - readout.weight.mean(0, dtype=torch.float32)) * readout.gain
        row = row - row.mean() if readout.centred else row
        return functional.normalize(row if translator is None else row + row @ translator.weight, dim=0)

    def require_model_of(self, cache: Cache) -> None:
        if cache.header.model.weights != self.model.weights:
            raise ActcacheError(f"this lens is for {self.model}, but {cache.folder} is of {cache.header.model}")

    def save(self, location: Location, *, overwrite: bool = False) -> None:
        from actcache.lenses.files import save

        save(self, location, overwrite)

    def _translator(self, stage: int) -> Translator | None:
        if stage != self.model.layers:  # The final stage needs no translating.
            choose_stages([stage], self.stages, "this lens")
        return self.translators.get(stage)

    def _decode(self, ids: Any) -> Any:
        if isinstance(ids, list):
            return [self._decode(item) for item in ids]
        return self.tokenizer.decode([ids], skip_special_tokens=False)


def logit_lens(cache: Cache | Location) -> TunedLens:
    """The logit lens of a cache's model."""
    cache = actcache.open(cache)
    return TunedLens(cache.header.model, cache.readout, cache.tokenizer, dict.fromkeys(range(cache.final_stage)))
