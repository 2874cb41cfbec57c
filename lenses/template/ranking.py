"""How high a lens ranks the right word. Validation and the diagnostic both count this way."""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor


def word_ranks(scores: Float[Tensor, "n words"], words: Int[Tensor, "n"]) -> np.ndarray:
    """From 1. A tie goes to the earlier column, so "black" beats "blackmail" where both are the token " black"."""
    own_scores = scores.gather(1, words[:, None])
    is_earlier = torch.arange(scores.shape[1], device=words.device) < words[:, None]
    beats = torch.where(is_earlier, scores >= own_scores, scores > own_scores)
    return 1 + beats.sum(1, dtype=torch.int32).cpu().numpy()


def balanced_weights(words: np.ndarray) -> np.ndarray:
    """For each passage, a weight. They sum to 1, and to the same for every word."""
    from sklearn.utils.class_weight import compute_sample_weight

    return compute_sample_weight("balanced", words) / len(words)
