"""The tuned lens (Belrose et al., 2023, arXiv:2303.08112): an affine translator per stage, then the readout.

The logit lens (nostalgebraist, 2020) is the tuned lens whose translators are zero.
"""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

from actcache.lenses.files import claim_lens, publish_lens, read_description
from actcache.lenses.lens import Lens, Measurer
from actcache.lenses.tuned.translators import Translator, Translators, translators_from_bytes, translators_to_bytes
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Location
from actcache.runtime.options import checks_options
from actcache.runtime.outputs import Draft
from actcache.runtime.products import full_precision
from actcache.runtime.records import Sealed
from actcache.runtime.reports.history import HISTORY_FIGURE, HISTORY_FILE, history_files
from actcache.runtime.text.spelling import encode_midtext, spell_tokens
from actcache.store.cache import Cache, open
from actcache.store.header import READOUT_FILE, TOKENIZER_FILE
from actcache.store.readout import Readout

LOGIT_LENS = "logit lens"
TUNED_LENS = "tuned lens"
TRANSLATORS_FILE = "translators.safetensors"
FILES = (TRANSLATORS_FILE, READOUT_FILE, TOKENIZER_FILE, HISTORY_FILE, HISTORY_FIGURE)
CONTENTS = "This holds the model's unembedding and tokenizer, and the names of the groups that it was fitted on."


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TunedLens(Lens):
    """A lens whose scores are logits over the model's vocabulary. `fit_tuned`, `logit_lens` and `load` make one.

    It reads the final stage too, as the model does. `translators` has each stage's `weight` and `bias`, or None where
    the lens is the logit lens, and `history` has the fit's validation scores.

    Example:
        >>> lens = actcache.lenses.load("runs/lens")
        >>> logits = lens(cache.select(last=True).states(20), stage=20)
    """

    PUBLIC = (*Lens.PUBLIC, "translate", "translators", "readout", "tokenizer", "history")

    kind = "tuned"
    strength_name = "probability"
    readout: Readout
    tokenizer: Tokenizer
    translators: Translators
    history: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def from_translators(cls, cache: Cache, **fields: Any) -> "TunedLens":
        """With the readout and the tokenizer of a cache of their model."""
        fields.setdefault("model", cache.header.model)
        return cls(readout=cache.readout, tokenizer=cache.tokenizer, **fields)

    @classmethod
    def read(cls, sealed: Sealed) -> "TunedLens":
        return cls(
            **read_description(sealed),
            readout=Readout.from_bytes(sealed.read(READOUT_FILE)),
            tokenizer=Tokenizer.from_buffer(sealed.read(TOKENIZER_FILE)),
            translators=translators_from_bytes(sealed.read(TRANSLATORS_FILE), sealed.fields["stages"]),
            history=[json.loads(line) for line in sealed.read(HISTORY_FILE).splitlines()],
        )

    @checks_options
    def save(self, location: Location, *, overwrite: bool = False) -> None:
        self.publish(claim_lens(location, FILES, overwrite).draft())

    def publish(self, draft: Draft) -> None:
        files = {
            TRANSLATORS_FILE: translators_to_bytes(self.translators),
            READOUT_FILE: self.readout.to_bytes(),
            TOKENIZER_FILE: self.tokenizer.to_str().encode(),
            **history_files(self.history, {"val_kl": "validation KL (nats)", "val_top1": "top-1 agreement"}),
        }
        for name, content in files.items():
            draft.write(name, content)
        publish_lens(self, draft, list(files), CONTENTS)

    @property
    def stages(self) -> list[int]:
        """Those that it has a translator for, in order."""
        return sorted(self.translators)

    def __call__(self, h: Float[Tensor, "... d"], stage: int) -> Float[Tensor, "... vocabulary"]:
        """Logits for states at a stage."""
        return self.readout(self.translate(h, stage))

    @checks_options
    @full_precision()
    def translate(self, h: Float[Tensor, "... d"], stage: int) -> Float[Tensor, "... d"]:
        """The lens's guess at the final state, `h + h W' + b`, in float32. The readout turns that into logits.

        Args:
            h: States, with any leading axes.
            stage: The stage that they are of. A negative one counts back from the final stage, which is -1.

        Example:
            >>> logits = lens.readout(lens.translate(h, stage=20))
        """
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

    @property
    def reads_images(self) -> bool:
        return self.name == LOGIT_LENS or super().reads_images

    def spell_all(self, columns: list[int]) -> list[str]:
        return spell_tokens(self.tokenizer, columns)

    @checks_options
    def columns_of(self, word: str) -> list[int]:
        spellings = (encode_midtext(self.tokenizer, text) for text in (f" {word.strip()}", word))
        return [ids[0] for ids in spellings if len(ids) == 1]

    def measurer(self, final: Tensor | None) -> Measurer:
        teacher = None if final is None else self.readout(final).log_softmax(-1)

        def measure(scores: Tensor) -> dict[str, Tensor]:
            log_probabilities = scores.log_softmax(-1)
            probabilities = log_probabilities.exp()
            measures = {"probability": probabilities.amax(-1), "entropy": -(probabilities * log_probabilities).sum(-1)}
            if teacher is not None:
                measures["kl"] = (teacher.exp() * (teacher - log_probabilities)).sum(-1).clamp_min(0)
            return measures

        return measure

    @checks_options
    @full_precision()
    def direction(self, word: str | int, stage: int) -> Float[Tensor, "d"]:
        """The unit vector at a stage along which the lens reads more of a token than of the average token.

        Args:
            word: A token's id, or a word. A word stands for its token with a space before it, or else, as "1" often
                must, for its token without one.
            stage: One of `stages`, or the final stage. A negative one counts back from that, which is -1.

        Example:
            >>> blue = lens.direction("blue", stage=20)
        """
        translator = self._translator(stage)
        row = self.readout.weight[self._token_of(word)].float()
        direction = (row - self._mean_row) * self.readout.gain
        if self.readout.centred:
            direction = direction - direction.mean()
        if translator is not None:
            direction = direction + direction @ translator.weight
        return functional.normalize(direction, dim=0)

    @cached_property
    def _mean_row(self) -> Float[Tensor, "d"]:
        return self.readout.weight.mean(0, dtype=torch.float32)

    def _token_of(self, word: str | int) -> int:
        if not isinstance(word, str):
            return self._checked_column(word)
        if columns := self.columns_of(word):
            return columns[0]
        count = len(encode_midtext(self.tokenizer, f" {word.strip()}"))
        raise ActcacheError(f"{word!r} is {count} tokens; only a template lens has directions for such words")

    def _translator(self, stage: int) -> Translator | None:
        return self.translators.get(self.choose_stage(stage))


@checks_options
def logit_lens(cache: Cache | Location) -> TunedLens:
    """The logit lens, which puts any stage's states straight through the model's final norm and unembedding.

    Args:
        cache: Any cache of the model, or its path or URL. Only its readout and tokenizer are used.

    Example:
        >>> actcache.lenses.logit_lens(cache).top(cache.states(20)[-1], stage=20).tokens
    """
    cache = open(cache)
    return TunedLens.from_translators(cache, name=LOGIT_LENS, translators=dict.fromkeys(range(cache.final_stage)))
