"""From moments to templates: `t_w = (Sigma + lambda I)^-1 (mu_w - mu)`.

A ridge is lambda in units of the mean variance, `trace(Sigma) / d`. scikit-learn's shrinkage `a` is the ridge
`a / (1 - a)`.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import safetensors.torch
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from actcache.lenses.template.moments import Moments
from actcache.runtime.devices import allocate
from actcache.runtime.products import multiply, multiply_doubles

# Beyond these, the covariance is singular or has no effect.
LEAST_RIDGE = 1e-10
MOST_RIDGE = 1e6


class Templates(NamedTuple):
    """The templates of one stage, the mean state that they are read about, and the ridge that whitened them."""

    vectors: Float[Tensor, "words d"]
    mean: Float[Tensor, "d"]
    ridge: Float[Tensor, ""]

    def cosines(self, h: Float[Tensor, "... d"]) -> Float[Tensor, "... words"]:
        """Scores are cosines, since rare words have noisy, long templates that would win any dot product."""
        vectors = self.vectors.to(h.device)
        unit_states = functional.normalize(h.float() - self.mean.to(h.device), dim=-1)
        return unit_states @ vectors.T / vectors.norm(dim=1).clamp_min(1e-30)

    def to_bytes(self) -> bytes:
        return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in self._asdict().items()})

    @classmethod
    def from_bytes(cls, content: bytes) -> "Templates":
        return cls(**safetensors.torch.load(content))


def whiten(moments: Moments, ridge: float | str) -> Templates:
    """`ridge` is a number, "ledoit-wolf" or "oas"."""
    centred = moments.about(moments.mean)
    covariance, variance = _covariance(centred)
    if isinstance(ridge, str):
        share = shrinkage(centred, ridge)
        ridge = share / (1 - share) if share < 1 else MOST_RIDGE
    ridge = min(max(ridge, LEAST_RIDGE), MOST_RIDGE)
    covariance.diagonal().add_(ridge * variance)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
    differences = centred.sums.div_(centred.counts.clamp_min(1)[:, None])
    vectors = allocate(differences.shape, torch.float32, torch.device("cpu"))
    # The covariance is no longer needed, so its memory holds each block of float64 products.
    for rows, out in zip(differences.split(len(inverse)), vectors.split(len(inverse)), strict=True):
        out.copy_(multiply_doubles(rows, inverse, out=covariance[: len(rows)]))
    return Templates(vectors, centred.shift.float().cpu(), torch.tensor(ridge, dtype=torch.float64))


def cosines_by_ridge(moments: Moments, h: Float[Tensor, "n d"], ridges: Sequence[float]) -> Iterator[Tensor]:
    """Scores that rank the words for each state as `Templates.cosines` does. One eigendecomposition serves them all."""
    centred = moments.about(moments.mean)
    covariance, variance = _covariance(centred)
    spectrum, axes = torch.linalg.eigh(covariance / variance)
    # A word's sum is its difference of means times its count, a scale that the cosine ignores.
    differences = multiply(centred.sums, axes)
    states = multiply(h.to(axes) - centred.shift, axes)
    del centred, covariance  # A generator would keep these large matrices to its end.
    squares = differences.square()
    for ridge in ridges:
        gains = (1 / (spectrum.clamp_min(0) + ridge)).float()
        template_norms = (squares @ gains.square()).sqrt().clamp_min(1e-30)
        yield multiply(states * gains, differences.T).div_(template_norms)


def shrinkage(centred: Moments, method: str) -> float:
    """Ledoit and Wolf (2004), or Chen et al. (2010, arXiv:0907.4698), in the forms that scikit-learn uses.

    scikit-learn's own functions need every state in memory, and take no weights. With weights, the sample's size is
    `(sum v)^2 / sum v^2`.
    """
    covariance, variance = _covariance(centred)
    width = len(covariance)
    sample_size = centred.total**2 / (centred.weights.square() @ centred.counts)
    squared_norm = covariance.square().sum()
    # The share is the covariance's squared error, over its squared distance from a multiple of the identity.
    distance = squared_norm - width * variance**2
    if method == "oas":
        noise = (squared_norm + (width * variance) ** 2) / (sample_size + 1)
    else:
        noise = (centred.fourth / centred.total - squared_norm) / sample_size
    return (noise / distance).clamp(0, 1).item() if distance > 0 else 1.0


def _covariance(centred: Moments) -> tuple[Tensor, Tensor]:
    """The covariance, and the mean of its diagonal."""
    covariance = centred.second / centred.total
    variance = covariance.trace() / len(covariance)
    # Where every state is the same, as at stage 0 after one token, the templates are zero under any ridge.
    return covariance, variance if variance > 0 else torch.ones_like(variance)
