"""How right and how well calibrated a head's predictions are, and the temperatures that calibrate them.

Temperature scaling and the expected calibration error (ECE) are those of Guo et al., 2017, arXiv:1706.04599.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from actcache.heads.datasets import Query
from actcache.heads.head import Head
from actcache.heads.sequences import option_orders
from actcache.heads.settings import TYPES
from actcache.tracing.features import ImageFeatures

BINS = 15
MIN_QUESTIONS = 30
"""The fewest that a temperature is fitted on."""
TEMPERATURE_RANGE = (0.05, 20.0)
BISECTIONS = 30


@dataclass(frozen=True)
class Predictions:
    """A head's logits for labelled questions, in the labels' own order. An absent option's logit is -inf."""

    logits: Float[Tensor, "questions options"]
    targets: Float[Tensor, "questions options"]
    labels: Int[Tensor, "questions"]
    types: np.ndarray

    @classmethod
    def of(
        cls, head: Head, queries: list[Query], features: ImageFeatures, *, reverse: bool = False, permutations: int = 1
    ) -> "Predictions":
        """Ask the head, with no temperature. `reverse` shows each order of the options backwards."""
        # Rows about the same images are made neighbours, so that they share a prefix.
        by_image = sorted(range(len(queries)), key=lambda index: queries[index].state.image_key)
        owners = []
        pairs = []
        for index in by_image:
            for order in option_orders(len(queries[index].question.names), permutations):
                owners.append(index)
                pairs.append((queries[index], order[::-1] if reverse else order))
        by_order: list[list[Tensor]] = [[] for _ in queries]
        for index, row_logits in zip(owners, head.stream(pairs, features), strict=True):
            by_order[index].append(row_logits)
        logits = [torch.stack(each).mean(0) for each in by_order]
        return cls(
            logits=pad_sequence(logits, batch_first=True, padding_value=-math.inf).double(),
            targets=pad_sequence([torch.tensor(query.target) for query in queries], batch_first=True).double(),
            labels=torch.tensor([query.label for query in queries]),
            types=np.array([query.question.type for query in queries]),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: np.ndarray) -> "Predictions":
        return Predictions(self.logits[chosen], self.targets[chosen], self.labels[chosen], self.types[chosen])

    def of_type(self, kind: str) -> "Predictions":
        return self[self.types == kind]

    def tempered(self, temperatures: list[float]) -> "Predictions":
        """`temperatures` has one for each question."""
        divisors = rearrange(torch.tensor(temperatures, dtype=torch.float64), "questions -> questions 1")
        return replace(self, logits=self.logits / divisors)

    @property
    def choices(self) -> np.ndarray:
        return self.logits.argmax(1).numpy()

    @property
    def correct(self) -> np.ndarray:
        return self.choices == self.labels.numpy()

    @property
    def confidence(self) -> np.ndarray:
        """The top probability."""
        return self.logits.softmax(1).amax(1).numpy()

    @property
    def nll(self) -> np.ndarray:
        """From the logits: scikit-learn's `log_loss` clips probabilities, which would flatter a confident mistake."""
        return functional.cross_entropy(self.logits, self.labels, reduction="none").numpy()

    @property
    def bins(self) -> np.ndarray:
        """Of equal width in confidence and open on the left, as in scikit-learn's `calibration_curve`."""
        inner_edges = np.linspace(0, 1, BINS + 1)[1:-1]
        return np.searchsorted(inner_edges, self.confidence)

    @property
    def overconfidence(self) -> np.ndarray:
        """[questions, bins]: each question's confidence less its correctness, in its own bin, and 0 in the others."""
        in_bin = np.eye(BINS)[self.bins]
        return in_bin * (self.confidence - self.correct)[:, None]

    @property
    def ece(self) -> float:
        return float(np.abs(self.overconfidence.mean(0)).sum())

    @property
    def level_error(self) -> float | None:
        """Over the `score` questions, the mean distance between the expected level and the target's."""
        from sklearn.metrics import mean_absolute_error

        scores = self.of_type("score")
        if not len(scores):
            return None
        levels = torch.arange(self.logits.shape[1]).double()
        expected = scores.logits.softmax(1) @ levels
        wanted = scores.targets @ levels
        return float(mean_absolute_error(wanted.numpy(), expected.numpy()))

    def summary(self) -> dict[str, Any]:
        from sklearn.metrics import accuracy_score

        return {
            "questions": len(self),
            "accuracy": float(accuracy_score(self.labels.numpy(), self.choices)),
            "nll": float(self.nll.mean()),
            "ece": self.ece,
            "level_error": self.level_error,
        }


def fit_temperatures(predictions: Predictions) -> dict[str, float]:
    """One for each type that is there. A type with few questions is fitted on all, and too few in all give none."""
    if len(predictions) < MIN_QUESTIONS:
        return {}
    temperatures = {}
    for kind in TYPES:
        own = predictions.of_type(kind)
        if len(own):
            temperatures[kind] = _best_temperature(own if len(own) >= MIN_QUESTIONS else predictions)
    return temperatures


def _best_temperature(predictions: Predictions) -> float:
    """The cross-entropy with the targets is convex in 1 / T, so bisect on its slope."""
    low, high = TEMPERATURE_RANGE
    finite_logits = predictions.logits.nan_to_num(neginf=0)
    for _ in range(BISECTIONS):
        middle = math.sqrt(low * high)
        probabilities = (predictions.logits / middle).softmax(1)
        slope = ((probabilities - predictions.targets) * finite_logits).sum()
        if slope > 0:  # The probabilities are too sharp.
            low = middle
        else:
            high = middle
    return middle
