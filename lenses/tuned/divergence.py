"""KL(teacher || lens) and its gradient, without a backward pass through the unembedding.

With `m` the teacher's mean unembedding row and `t` its standardised state,

    KL = logsumexp(z) - logsumexp(t) - m . (z - t),        dKL/dz = mean row under the lens - m.

So a teacher is a few numbers a token, computed once for all stages and steps. A softcap breaks the identity;
then the teacher's tiles are recomputed, and shared among the stages.
"""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from actcache.lenses.tuned.elementwise import probabilities
from actcache.lenses.tuned.vocabulary import Softmax, Vocabulary
from actcache.runtime.products import multiply
from actcache.store.readout import Readout


class Teacher(NamedTuple):
    """The model's final distribution at some tokens, as its standardised final states and their softmax."""

    z: Float[Tensor, "tokens d"]
    softmax: Softmax

    @classmethod
    def of(cls, z: Tensor, vocabulary: Vocabulary, *, statistics: bool = False) -> "Teacher":
        return cls(z, vocabulary.softmax(z, mean=not vocabulary.softcap, statistics=statistics))


class Divergence(NamedTuple):
    kl: Float[Tensor, "stages tokens"]
    gradient: Float[Tensor, "stages tokens d"]
    """Of each token's KL, in its `z`. Meaningless unless asked for."""
    softmax: Softmax


def divergence(
    z: Float[Tensor, "stages tokens d"],
    teacher: Teacher,
    vocabulary: Vocabulary,
    *,
    gradient: bool = False,
    statistics: bool = False,
) -> Divergence:
    """For standardised states. `statistics` adds the lens's likeliest token and its entropy."""
    lens = vocabulary.softmax(z, mean=gradient and not vocabulary.softcap, statistics=statistics)
    if vocabulary.softcap:
        gap, z_gradient = _capped_terms(z, lens, teacher, vocabulary, gradient)
    else:
        gap = (teacher.z - z).mul_(teacher.softmax.mean).sum(-1)
        z_gradient = lens.mean.sub_(teacher.softmax.mean) if gradient else lens.mean
    return Divergence(kl=lens.logsumexp - teacher.softmax.logsumexp + gap, gradient=z_gradient, softmax=lens)


def kl_and_gradient(
    readout: Readout, translated: Float[Tensor, "stages tokens d"], teacher: Teacher, vocabulary: Vocabulary
) -> tuple[Float[Tensor, "stages tokens"], Float[Tensor, "stages tokens d"]]:
    """Each token's KL, and its gradient in the translated state, through the final norm."""
    if readout.centred:
        translated = translated - translated.mean(-1, keepdim=True)
    mean_square = translated.norm(dim=-1, keepdim=True).square() / translated.shape[-1]
    inverse_rms = (mean_square + readout.eps).rsqrt()
    z = translated * inverse_rms
    kl, gradient, _ = divergence(z, teacher, vocabulary, gradient=True)
    # The norm undoes any change along z, and a centred one any change in the mean.
    gradient.addcmul_(z, (gradient * z).mean(-1, keepdim=True), value=-1)
    if readout.centred:
        gradient -= gradient.mean(-1, keepdim=True)
    return kl, gradient.mul_(inverse_rms)


def _capped_terms(
    z: Tensor, lens: Softmax, teacher: Teacher, vocabulary: Vocabulary, gradient: bool
) -> tuple[Tensor, Tensor]:
    """The teacher's mean of (its logit - the lens's), and the gradient, by a second pass over the tiles."""
    gap = torch.zeros_like(lens.logsumexp)
    z_gradient = torch.zeros_like(z)
    height = vocabulary.tile_shape[0] // 2  # The teacher's tile exists beside the lens's.
    for start in range(0, z.shape[1], height):
        block = slice(start, start + height)
        for tile in vocabulary.tiles():
            teacher_logits = tile.logits(teacher.z[block])
            teacher_probabilities = probabilities(tile, teacher_logits, teacher.softmax.logsumexp[block])
            for stage in range(len(z)):
                products = tile.products(z[stage, block])
                share, error = vocabulary.elementwise.contrast(
                    products, tile, lens.logsumexp[stage, block], teacher_logits, teacher_probabilities
                )
                gap[stage, block] += share
                if gradient:
                    multiply(error, tile.weight, tile.dtype, into=z_gradient[stage, block])
    return gap, z_gradient * vocabulary.gain
