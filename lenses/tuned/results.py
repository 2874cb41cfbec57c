"""What a recipe gives for a stage, and the files that hold it until the whole lens is saved."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from actcache.lenses.tuned.translators import Translator, translators_from_bytes, translators_to_bytes
from actcache.lenses.tuned.validation import ValidationScore


class StageResult(NamedTuple):
    translator: Translator | None
    """None where nothing beat the logit lens."""
    summary: dict[str, Any]
    history: list[dict[str, Any]]

    def to_files(self, stage: int) -> Iterator[bytes]:
        """In the order of `checkpoint_files`."""
        yield translators_to_bytes({stage: self.translator})
        yield json.dumps([self.summary, self.history]).encode()

    @classmethod
    def from_files(cls, stage: int, contents: list[bytes]) -> "StageResult":
        tensors, record = contents
        summary, history = json.loads(record)
        return cls(translators_from_bytes(tensors, [stage])[stage], summary, history)


def checkpoint_files(stage: int) -> list[str]:
    return [f"{stage}.safetensors", f"{stage}.json"]


def stage_summary(
    stage: int, *, logit_lens: ValidationScore, best: ValidationScore, best_step: int, steps: int
) -> dict[str, Any]:
    return {
        "stage": stage,
        "logit_lens_val_kl": logit_lens.kl,
        "logit_lens_val_top1": logit_lens.top1,
        "tuned_val_kl": best.kl,
        "tuned_val_top1": best.top1,
        "best_step": best_step,
        "steps": steps,
    }
