"""Score a translator on held-out states while it is fitted. Both recipes keep the one that scores best here."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from actcache.lenses.tuned.divergence import Teacher, divergence
from actcache.lenses.tuned.vocabulary import Vocabulary
from actcache.store.cache import Cache

VALIDATION_TOKENS = 1024


class ValidationScore(NamedTuple):
    kl: float
    top1: float

    @classmethod
    def of(cls, z: Float[Tensor, "tokens d"], teacher: Teacher, vocabulary: Vocabulary) -> "ValidationScore":
        result = divergence(rearrange(z, "tokens d -> 1 tokens d"), teacher, vocabulary, statistics=True)
        agrees = result.softmax.top == teacher.softmax.top
        return cls(kl=result.kl.mean().item(), top1=agrees.float().mean().item())

    def history_entry(self, stage: int, step: int, learning_rate: float) -> dict[str, Any]:
        # JSON cannot hold the KL of a step that diverged.
        kl = self.kl if math.isfinite(self.kl) else None
        return {"stage": stage, "step": step, "val_kl": kl, "val_top1": self.top1, "lr": learning_rate}


@dataclass(frozen=True)
class Validation:
    cache: Cache
    vocabulary: Vocabulary

    def states(self, stage: int) -> Float[Tensor, "tokens d"]:
        return self.cache.states(stage).to(self.vocabulary.device).float()

    @cached_property
    def teacher(self) -> Teacher:
        z = self.cache.readout.standardise(self.states(self.cache.final_stage))
        return Teacher.of(z, self.vocabulary, statistics=True)

    def score(self, translated: Float[Tensor, "tokens d"]) -> ValidationScore:
        """Exact: the whole vocabulary, in float32."""
        return ValidationScore.of(self.cache.readout.standardise(translated), self.teacher, self.vocabulary)
