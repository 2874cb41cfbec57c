"""Choose a reply's next token: the likeliest, or a draw that depends on the seed and the example alone."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from actcache.runtime.hashes import digest_json


class Sampling(NamedTuple):
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    seed: int = 0

    def choose(self, logits: Float[Tensor, "n vocabulary"], example_ids: Sequence[str], step: int) -> Int[Tensor, "n"]:
        """A draw is the largest of the probabilities over exponential noise (the Gumbel-max trick).

        Rounding changes that only where the two largest nearly tie. With a cumulative sum it would shift every draw.
        """
        if not self.temperature:
            return logits.argmax(1)
        probabilities = (logits.float() / self.temperature).softmax(1)
        if self.top_p < 1:
            ranked, order = probabilities.sort(1, descending=True)
            beyond = ranked.cumsum(1) - ranked >= self.top_p
            probabilities = probabilities.scatter(1, order, ranked.masked_fill(beyond, 0))
        noise = torch.empty_like(probabilities)
        generator = torch.Generator(logits.device)
        for row, name in zip(noise, example_ids, strict=True):
            generator.manual_seed(int(digest_json([self.seed, name, step])[:15], 16))
            row.uniform_(generator=generator)
        return (probabilities / -noise.log_()).argmax(1)
