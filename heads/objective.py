"""RLCD, Laya's objective: noisy copies of the logits are rewarded by proper scoring rules, beside a cross-entropy.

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
Options = Float[Tensor, "rows options"]


def cross_entropy(logits: Options, targets: Options) -> Float[Tensor, "rows"]:
    return -(targets * logits.log_softmax(-1)).sum(-1)


def policy_loss(
    logits: Options,
    targets: Options,
    present: Bool[Tensor, "rows options"],
    ordinal: Bool[Tensor, "rows"],
    noise: Float[Tensor, "samples rows options"],
    total: Callable[[Tensor], Tensor] = lambda value: value,
) -> Float[Tensor, "rows"]:
    """`noise` is standard normal. `total` sums a tensor over the processes that share the batch."""
    counts = present.sum(-1)
    with torch.no_grad():
        noise = SIGMA * noise * present
        z = logits + (noise - noise.sum(-1, keepdim=True) / counts[:, None]) * present
        q = z.softmax(-1)
        reward = (targets * q.clamp_min(1e-12).log().clamp_min(LOWEST_LOG)).sum(-1)
        reward += SPHERICAL_WEIGHT * (targets * q).sum(-1) / q.norm(dim=-1).clamp_min(1e-9)
        reward -= ordinal * ((q - targets).cumsum(-1).square() * present).sum(-1) / (counts.clamp_min(2) - 1)
        advantage = reward - reward.mean(0)
        squares, size = total(torch.stack([advantage.square().sum(), advantage.new_tensor(advantage.numel())]))
        advantage /= (squares / (size - 1)).sqrt() + 1e-6
    return (advantage * (z - logits).square().sum(-1)).mean(0) / (2 * SIGMA**2)
