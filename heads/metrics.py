"""How right and how well calibrated a head's answers are, and the temperatures that calibrate them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from actcache.heads.datasets import Item
from actcache.heads.laya import Head
from actcache.heads.sequences import option_orders
from actcache.heads.settings import TYPES
from actcache.tracing.features import ImageFeatures

BINS = 15
MIN_ROWS = 30
TEMPERATURE_RANGE = (0.05, 20.0)


@dataclass(frozen=True)
class Answers:
    """Logits and targets [questions, options] in the labels' own order; an absent option's logit is -inf."""

    logits: Tensor
    targets: Tensor
    labels: Tensor
    types: np.ndarray
    groups: np.ndarray

    @classmethod
    def of(
        cls, head: Head, items: list[Item], features: ImageFeatures, *, reverse: bool = False, permutations: int = 1
    ) -> "Answers":
        places = sorted(range(len(items)), key=lambda at: items[at].state.image_key)  # So that a state's rows meet.
        orders = [option_orders(len(item.question.names), permutations) for item in items]
        found = head.stream(
            [(items[at], order[:: -1 if reverse else 1]) for at in places for order in orders[at]], features
        )
        logits = {at: torch.stack([next(found) for _ in orders[at]]).mean(0) for at in places}
        found.close()  # type: ignore[attr-defined]
        return cls(
            pad_sequence([logits[at] for at in range(len(items))], True, -math.inf).double(),
            pad_sequence([torch.tensor(item.target) for item in items], True).double(),
            torch.tensor([item.label for item in items]),
            np.array([item.question.type for item in items]),
            np.array([item.group for item in items]),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: np.ndarray) -> "Answers":
        return Answers(*(column[chosen] for column in vars(self).values()))

    def tempered(self, temperatures: Any) -> "Answers":
        """`temperatures` is one number, or one for each question."""
        divisor = torch.as_tensor(temperatures, dtype=torch.float64).reshape(-1, 1)
        return Answers(self.logits / divisor, self.targets, self.labels, self.types, self.groups)

    @property
    def choices(self) -> np.ndarray:
        return self.logits.argmax(1).numpy()

    @property
    def correct(self) -> np.ndarray:
        return self.choices == self.labels.numpy()

    @property
    def confidence(self) -> np.ndarray:
        return self.logits.softmax(1).amax(1).numpy()

    @property
    def nll(self) -> np.ndarray:
        return torch.nn.functional.cross_entropy(self.logits, self.labels, reduction="none").numpy()

    @property
    def soft_cross_entropy(self) -> float:
        return -(self.targets * self.logits.log_softmax(1).clamp_min(-1e30)).sum(1).mean().item()

    @property
    def bins(self) -> np.ndarray:
        """Of equal width in confidence, and open on the left."""
        return np.clip(np.ceil(self.confidence * BINS).astype(int) - 1, 0, BINS - 1)

    @property
    def overconfidence(self) -> np.ndarray:
        """[questions, bins]. The absolute values of the columns' means sum to the expected calibration error."""
        return np.eye(BINS)[self.bins] * (self.confidence - self.correct)[:, None]

    def summary(self) -> dict[str, Any]:
        levels, scores = torch.arange(self.logits.shape[1]).double(), self[self.types == "score"]
        gap = (scores.logits.softmax(1) - scores.targets) @ levels
        return {
            "questions": len(self),
            "accuracy": float(self.correct.mean()),
            "nll": float(self.nll.mean()),
            "ece": float(np.abs(self.overconfidence.mean(0)).sum()),
            "level_error": gap.abs().mean().item() if len(scores) else None,
        }


def fit_temperatures(answers: Answers) -> dict[str, float]:
    """One for each type that is there. Types with few questions share one, and too few in all give none."""
    if len(answers) < MIN_ROWS:
        return {}
    parts = {kind: answers[answers.types == kind] for kind in TYPES if kind in answers.types}
    return {kind: _best_temperature(part if len(part) >= MIN_ROWS else answers) for kind, part in parts.items()}


def _best_temperature(answers: Answers) -> float:
    """The cross-entropy is convex in 1 / T, so bisect on its slope."""
    (low, high), finite = TEMPERATURE_RANGE, answers.logits.nan_to_num(neginf=0)
    for _ in range(30):
        middle = math.sqrt(low * high)
        too_sharp = (((answers.logits / middle).softmax(1) - answers.targets) * finite).sum() > 0
        low, high = (middle, high) if too_sharp else (low, middle)
    return middle
