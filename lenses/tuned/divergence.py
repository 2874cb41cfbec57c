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

from actcache.lenses.tuned.passes import probabilities
from actcache.lenses.tuned.vocabulary import Softmax, Vocabulary
from actcache.runtime.products import multiply


class Teacher(NamedTuple):
    z: Float[Tensor, "tokens d"]
    softmax: Softmax

    @classmethod
    def of(cls, z: Tensor, vocabulary: Vocabulary, *, report: bool = False) -> "Teacher":
        return cls(z, vocabulary.softmax(z, mean=not vocabulary.softcap, report=report))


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
    report: bool = False,
) -> Divergence:
    lens = vocabulary.softmax(z, mean=gradient and not vocabulary.softcap, report=report)
    if vocabulary.softcap:
        gap, slope = _capped_terms(z, lens, teacher, vocabulary, gradient)
    else:
        gap = (teacher.z - z).mul_(teacher.softmax.mean).sum(-1)
        slope = lens.mean.sub_(teacher.softmax.mean) if gradient else lens.mean
    return Divergence(lens.logsumexp - teacher.softmax.logsumexp + gap, slope, lens)


def _capped_terms(
    z: Tensor, lens: Softmax, teacher: Teacher, vocabulary: Vocabulary, gradient: bool
) -> tuple[Tensor, Tensor]:
    """The teacher's mean of (its logit - the lens's), and the gradient, by a second pass over the tiles."""
    gap, slope = torch.zeros_like(lens.logsumexp), torch.zeros_like(z)
    height = vocabulary.tile_shape[0] // 2
    for start in range(0, z.shape[1], height):
        block = slice(start, start + height)
        for tile in vocabulary.tiles():
            theirs = tile.logits(teacher.z[block])
            p = probabilities(tile, theirs, teacher.softmax.logsumexp[block])
            for stage in range(len(z)):
                products = tile.products(z[stage, block])
                share, error = vocabulary.passes.contrast(products, tile, lens.logsumexp[stage, block], theirs, p)
                gap[stage, block] += share
                if gradient:
                    multiply(error, tile.weight, tile.dtype, into=slope[stage, block])
    return gap, slope * vocabulary.gain
