"""RLCD, Laya's objective: noisy copies of the logits are rewarded by proper scoring rules, beside a cross-entropy.

The policy is a Gaussian around the logits, and its gradient is estimated from a few samples of it:

    z = logits + SIGMA * centred noise          q = softmax(z)
    reward = log score + 0.75 spherical score - ranked probability score (for `score` questions alone)
    loss = -mean(advantage * log N(z | logits, SIGMA))

Logits are in the labels' own order here, whatever order was shown, so the ranked score runs over the levels.
"""

from collections.abc import Callable

import torch
from jaxtyping import Bool, Float
from torch import Tensor

SAMPLES = 4
SIGMA = 0.3
SPHERICAL_WEIGHT = 0.75
LOWEST_LOG = -9.21
"""The floor of the log score, which is that of a probability of 1e-4."""


def cross_entropy(
    logits: Float[Tensor, "rows options"], targets: Float[Tensor, "rows options"]
) -> Float[Tensor, "rows"]:
    return -(targets * logits.log_softmax(-1)).sum(-1)


def policy_loss(
    logits: Float[Tensor, "rows options"],
    targets: Float[Tensor, "rows options"],
    present: Bool[Tensor, "rows options"],
    ordinal: Bool[Tensor, "rows"],
    noise: Float[Tensor, "samples rows options"],
    sum_over_ranks: Callable[[Tensor], Tensor] = lambda value: value,
) -> Float[Tensor, "rows"]:
    """`present` marks the options that a row has, and `ordinal` the `score` questions. `noise` is standard normal."""
    with torch.no_grad():
        noise = SIGMA * noise * present
        mean_noise = noise.sum(-1, keepdim=True) / present.sum(-1, keepdim=True)
        sampled = logits + (noise - mean_noise) * present
        reward = _reward(sampled.softmax(-1), targets, present, ordinal)
        advantage = reward - reward.mean(0)
        # The spread is that of the whole batch, which several processes may share.
        own_totals = torch.stack([advantage.square().sum(), advantage.new_tensor(advantage.numel())])
        squares, count = sum_over_ranks(own_totals)
        advantage /= (squares / (count - 1)).sqrt() + 1e-6
    squared_distance = (sampled - logits).square().sum(-1)
    return (advantage * squared_distance).mean(0) / (2 * SIGMA**2)


def _reward(
    probabilities: Float[Tensor, "samples rows options"],
    targets: Float[Tensor, "rows options"],
    present: Bool[Tensor, "rows options"],
    ordinal: Bool[Tensor, "rows"],
) -> Float[Tensor, "samples rows"]:
    log_probabilities = probabilities.clamp_min(1e-12).log().clamp_min(LOWEST_LOG)
    log_score = (targets * log_probabilities).sum(-1)
    overlap = (targets * probabilities).sum(-1)
    weighted_spherical_score = SPHERICAL_WEIGHT * overlap / probabilities.norm(dim=-1).clamp_min(1e-9)
    cumulative_gaps = (probabilities - targets).cumsum(-1)
    thresholds = present.sum(-1).clamp_min(2) - 1
    ranked_score = (cumulative_gaps.square() * present).sum(-1) / thresholds
    return log_score + weighted_spherical_score - ordinal * ranked_score
