"""The tuned lens (Belrose et al., 2023, arXiv:2303.08112): an affine translator per stage, then the readout.

The logit lens (nostalgebraist, 2020) is the tuned lens whose translators are zero.
"""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import safetensors.torch
import torch
from jaxtyping import Float
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

import actcache
from actcache.lenses.files import TRANSLATORS_FILE, described, write_lens
from actcache.lenses.lens import Lens
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Location
from actcache.runtime.history import HISTORY_FILE, history_files
from actcache.runtime.sealed import Sealed
from actcache.runtime.stages import choose_stages
from actcache.store.cache import Cache
from actcache.store.header import READOUT_FILE, TOKENIZER_FILE
from actcache.store.readout import Readout

LOGIT_LENS = "logit lens"


class Translator(NamedTuple):
    weight: Float[Tensor, "d d"]
    bias: Float[Tensor, "d"]

    @classmethod
    def zero(cls, width: int) -> "Translator":
        return cls(torch.zeros(width, width), torch.zeros(width))

    def __call__(self, h: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
        h = h.float()
        return h + functional.linear(h, self.weight.to(h.device), self.bias.to(h.device))

    def to(self, device: torch.device | str) -> "Translator":
        return Translator(self.weight.to(device), self.bias.to(device))


Translators = dict[int, Translator | None]
"""By stage. None is the zero translator."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TunedLens(Lens):
    readout: Readout
    tokenizer: Tokenizer
    translators: Translators
    history: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def on(cls, cache: Cache, name: str, translators: Translators, **fields: Any) -> "TunedLens":
        """Translators, with the readout of a cache of their model."""
        bundle: dict[str, Any] = {"model": cache.header.model, "readout": cache.readout, "tokenizer": cache.tokenizer}
        return cls(name=name, translators=translators, **bundle | fields)

    @classmethod
    def read(cls, sealed: Sealed) -> "TunedLens":
        return cls(
            **described(sealed.fields),
            readout=Readout.from_bytes(sealed.read(READOUT_FILE)),
            tokenizer=Tokenizer.from_buffer(sealed.read(TOKENIZER_FILE)),
            translators=from_bytes(sealed.read(TRANSLATORS_FILE), sealed.fields["stages"]),
            history=[json.loads(line) for line in sealed.read(HISTORY_FILE).splitlines()],
        )

    def save(self, location: Location, *, overwrite: bool = False) -> None:
        files = {
            TRANSLATORS_FILE: to_bytes(self.translators),
            READOUT_FILE: self.readout.to_bytes(),
            TOKENIZER_FILE: self.tokenizer.to_str().encode(),
            **history_files(self.history, {"val_kl": "validation KL (nats)", "val_top1": "top-1 agreement"}),
        }
        write_lens(self, "tuned", files.items(), location, overwrite)

    @property
    def stages(self) -> list[int]:
        return sorted(self.translators)

    def __call__(self, h: Float[Tensor, "... d"], stage: int) -> Float[Tensor, "... vocabulary"]:
        """Logits for states at a stage."""
        return self.readout(self.translate(h, stage))

    def translate(self, h: Float[Tensor, "... d"], stage: int) -> Float[Tensor, "... d"]:
        self._require_width(h)
        translator = self._translator(stage)
        return h.float() if translator is None else translator(h)

    def strengths(self, scores: Tensor) -> Tensor:
        return scores.softmax(-1)

    def spell(self, column: int) -> str:
        return self.tokenizer.decode([column], skip_special_tokens=False)

    def direction(self, word: str, stage: int) -> Float[Tensor, "d"]:
        """The unit vector at this stage along which the lens reads more of the word, with a space before it."""
        ids = self.tokenizer.encode(f" {word.strip()}", add_special_tokens=False).ids
        if len(ids) != 1:
            raise ActcacheError(f"{word!r} is {len(ids)} tokens; only a template lens has directions for such words")
        readout, translator = self.readout, self._translator(stage)
        row = (readout.weight[ids[0]].float() - self._mean_row) * readout.gain
        row = row - row.mean() if readout.centred else row
        return functional.normalize(row if translator is None else row + row @ translator.weight, dim=0)

    @cached_property
    def _mean_row(self) -> Float[Tensor, "d"]:
        return self.readout.weight.mean(0, dtype=torch.float32)

    def _translator(self, stage: int) -> Translator | None:
        if stage != self.model.layers:  # The final stage needs no translating.
            choose_stages([stage], self.stages, "this lens")
        return self.translators.get(stage)


def logit_lens(cache: Cache | Location) -> TunedLens:
    """The logit lens of a cache's model."""
    cache = actcache.open(cache)
    return TunedLens.on(cache, LOGIT_LENS, dict.fromkeys(range(cache.final_stage)))


def to_bytes(translators: Translators) -> bytes:
    tensors = {
        f"{stage}.{name}": tensor.contiguous()
        for stage, translator in translators.items()
        if translator is not None
        for name, tensor in translator._asdict().items()
    }
    return safetensors.torch.save(tensors)


def from_bytes(content: bytes, stages: list[int]) -> Translators:
    tensors = safetensors.torch.load(content)
    return {
        stage: Translator(tensors[f"{stage}.weight"], tensors[f"{stage}.bias"]) if f"{stage}.bias" in tensors else None
        for stage in stages
    }
