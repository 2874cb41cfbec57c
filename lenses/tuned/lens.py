"""The tuned lens (Belrose et al., 2023, arXiv:2303.08112): an affine translator per stage, then the readout.

The logit lens (nostalgebraist, 2020) is the tuned lens whose translators are zero.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import safetensors.torch
import torch
from jaxtyping import Float
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

from actcache.lenses.files import claim_lens, publish_lens, read_description
from actcache.lenses.lens import Lens
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Location
from actcache.runtime.outputs import Draft
from actcache.runtime.products import full_precision
from actcache.runtime.records import Sealed
from actcache.runtime.reports.history import HISTORY_FIGURE, HISTORY_FILE, history_files
from actcache.runtime.text.spelling import encode_midtext, spell_tokens
from actcache.store.cache import Cache, open
from actcache.store.header import READOUT_FILE, TOKENIZER_FILE
from actcache.store.readout import Readout

LOGIT_LENS = "logit lens"
TRANSLATORS_FILE = "translators.safetensors"
FILES = (TRANSLATORS_FILE, READOUT_FILE, TOKENIZER_FILE, HISTORY_FILE, HISTORY_FIGURE)
CONTENTS = "This holds the model's unembedding and tokenizer, and the names of the groups that it was fitted on."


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
    kind = "tuned"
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
            **read_description(sealed),
            readout=Readout.from_bytes(sealed.read(READOUT_FILE)),
            tokenizer=Tokenizer.from_buffer(sealed.read(TOKENIZER_FILE)),
            translators=from_bytes(sealed.read(TRANSLATORS_FILE), sealed.fields["stages"]),
            history=[json.loads(line) for line in sealed.read(HISTORY_FILE).splitlines()],
        )

    def save(self, location: Location, *, overwrite: bool = False) -> None:
        self.publish(claim_lens(location, FILES, overwrite).draft())

    def publish(self, draft: Draft) -> None:
        files = {
            TRANSLATORS_FILE: to_bytes(self.translators),
            READOUT_FILE: self.readout.to_bytes(),
            TOKENIZER_FILE: self.tokenizer.to_str().encode(),
            **history_files(self.history, {"val_kl": "validation KL (nats)", "val_top1": "top-1 agreement"}),
        }
        for name, content in files.items():
            draft.write(name, content)
        publish_lens(self, draft, list(files), CONTENTS)

    @property
    def stages(self) -> list[int]:
        return sorted(self.translators)

    def __call__(self, h: Float[Tensor, "... d"], stage: int) -> Float[Tensor, "... vocabulary"]:
        """Logits for states at a stage."""
        return self.readout(self.translate(h, stage))

    @full_precision()
    def translate(self, h: Float[Tensor, "... d"], stage: int) -> Float[Tensor, "... d"]:
        self._require_width(h)
        translator = self._translator(stage)
        return h.float() if translator is None else translator(h)

    def strengths(self, scores: Tensor) -> Tensor:
        return scores.softmax(-1)

    @property
    def column_count(self) -> int:
        return len(self.readout.weight)

    @property
    def reads_final_stage(self) -> bool:
        return True

    def spell_all(self, columns: list[int]) -> list[str]:
        return spell_tokens(self.tokenizer, columns)

    def columns_of(self, word: str) -> list[int]:
        """Its token with a space before it, and as it is written. Which can come next depends on the place."""
        spellings = (encode_midtext(self.tokenizer, text) for text in (f" {word.strip()}", word))
        return [ids[0] for ids in spellings if len(ids) == 1]

    def measurer(self, final: Tensor | None) -> Callable[[Tensor], dict[str, Tensor]]:
        teacher = None if final is None else self.readout(final).log_softmax(-1)

        def measure(scores: Tensor) -> dict[str, Tensor]:
            logs = scores.log_softmax(-1)
            probabilities = logs.exp()
            found = {"probability": probabilities.amax(-1), "entropy": -(probabilities * logs).sum(-1)}
            if teacher is not None:
                found["kl"] = (teacher.exp() * (teacher - logs)).sum(-1).clamp_min(0)
            return found

        return measure

    @full_precision()
    def direction(self, word: str | int, stage: int) -> Float[Tensor, "d"]:
        """The unit vector at this stage along which the lens reads more of a token.

        A word stands for its token with a space before it, or else, as "1" often must, for its token without one.
        """
        readout = self.readout
        translator = self._translator(stage)
        row = (readout.weight[self._token_of(word)].float() - self._mean_row) * readout.gain
        row = row - row.mean() if readout.centred else row
        return functional.normalize(row if translator is None else row + row @ translator.weight, dim=0)

    @cached_property
    def _mean_row(self) -> Float[Tensor, "d"]:
        return self.readout.weight.mean(0, dtype=torch.float32)

    def _token_of(self, word: str | int) -> int:
        if not isinstance(word, str):
            if not 0 <= int(word) < self.column_count:
                raise ActcacheError(f"token {int(word)} does not exist: the model has 0 to {self.column_count - 1}")
            return int(word)
        if columns := self.columns_of(word):
            return columns[0]
        count = len(encode_midtext(self.tokenizer, f" {word.strip()}"))
        raise ActcacheError(f"{word!r} is {count} tokens; only a template lens has directions for such words")

    def _translator(self, stage: int) -> Translator | None:
        return self.translators.get(self.choose_stage(stage))


def logit_lens(cache: Cache | Location) -> TunedLens:
    """The logit lens of a cache's model."""
    cache = open(cache)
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
