"""What the teacher's distributions look like on average: which tokens matter, and which directions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import repeat

import torch
from jaxtyping import Float
from torch import Tensor

from actcache.lenses.tuned.elementwise import probabilities
from actcache.lenses.tuned.vocabulary import Vocabulary
from actcache.runtime.devices import send


@dataclass(frozen=True)
class Geometry:
    vocabulary: Vocabulary
    frequencies: Float[Tensor, "vocabulary"]
    """The teacher's mean probability of each token, on the CPU."""
    fisher: Float[Tensor, "d d"]
    """The curvature of the KL in `z`: the mean covariance of the unembedding's rows under the teacher."""

    @classmethod
    def of(cls, z: Float[Tensor, "tokens d"], vocabulary: Vocabulary) -> "Geometry":
        teacher = vocabulary.softmax(z, mean=True)
        centre = teacher.mean.mean(0)  # The rows share a large mean, which would swamp their covariance.
        spread = teacher.mean - centre
        fisher = -spread.T @ spread / len(z)
        # Made at once: a small result kept from each tile would pin the freed tiles' memory between them.
        frequencies = z.new_empty(len(vocabulary))
        for tile, tile_frequencies in zip(vocabulary.tiles(), frequencies.split(vocabulary.tile_shape[1]), strict=True):
            torch.mean(probabilities(tile, tile.logits(z), teacher.logsumexp), 0, out=tile_frequencies)
            rows = (tile.weight * tile.gain - centre) * tile_frequencies.sqrt()[:, None]
            fisher.addmm_(rows.T, rows)
        return cls(vocabulary, frequencies.cpu(), fisher)

    def inverse_fisher(self, damping: float) -> Float[Tensor, "d d"]:
        """`damping` is in units of the mean diagonal."""
        ridge = damping * self.fisher.diagonal().mean().clamp_min(1e-8)
        return torch.linalg.inv(self.fisher + ridge * torch.eye(len(self.fisher), device=self.fisher.device))

    def samples(self, size: int, seed: int) -> Iterator[Vocabulary]:
        """Endless sets of about `size` tokens that stand for the vocabulary, drawn as the root of their frequency.

        Likely tokens are always in; each of the others counts for as many as its chance leaves out.
        """
        if size >= len(self.frequencies):
            yield from repeat(self.vocabulary)
        weights = self.frequencies.double().sqrt().clamp_min(1e-9)
        chances = (weights * size / weights.sum()).clamp_max(1)
        for _ in range(4):  # Share out what the certain tokens cannot use.
            certain = chances >= 1
            chances = chances * (size - certain.sum()) / chances[~certain].sum()
            chances = chances.clamp_max(1).maximum(certain)
        generator = torch.Generator().manual_seed(seed)
        device = self.fisher.device
        while True:
            tokens = (torch.rand(len(chances), generator=generator) < chances).nonzero()[:, 0]
            log_counts = -chances[tokens].log().float()
            yield replace(self.vocabulary[send(tokens, device)], log_counts=send(log_counts, device))
