"""How a device trains: 16-bit operands and Triton kernels on a GPU, each only once it has been seen to be right."""

from dataclasses import replace
from functools import cache

import torch

from actcache.lenses.tuned.divergence import Teacher, divergence
from actcache.lenses.tuned.vocabulary import Vocabulary
from actcache.runtime.devices import has_bfloat16
from actcache.runtime.errors import first_line
from actcache.runtime.progress import notify

TOLERANCE = 3e-2


def for_training(vocabulary: Vocabulary) -> Vocabulary:
    device = vocabulary.weight.device
    if device.type != "cuda":
        return vocabulary
    # Standardised states fit float16, which cards without bfloat16 have.
    dtype = torch.bfloat16 if has_bfloat16(device) else torch.float16
    for fused in (True, False):
        if agrees(device, dtype, fused, vocabulary.softcap):
            return replace(vocabulary, dtype=dtype, fused=fused)
    return vocabulary


@cache
def agrees(device: torch.device, dtype: torch.dtype, fused: bool, softcap: float) -> bool:
    """Whether a way of computing the loss and its gradient gives what float32 in plain torch does."""
    generator = torch.Generator().manual_seed(0)
    shapes = [1000, 16], [1000], [1000], [2, 24, 16], [24, 16]
    weight, bias, counts, z, final = (torch.randn(shape, generator=generator).to(device) for shape in shapes)
    plain = Vocabulary(weight, torch.ones(16, device=device), bias, softcap, (16, 384), log_counts=counts.abs())
    way = "the Triton kernels" if fused else f"{dtype} products"
    try:
        expected, found = (
            divergence(z, Teacher.of(final, vocabulary), vocabulary, gradient=True)[:2]
            for vocabulary in (plain, replace(plain, dtype=dtype, fused=fused))
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton may be absent, or lack a C compiler, or not know the card.
        notify(f"cannot use {way} ({first_line(error)}); training without, which is slower")
        return False
    if all((ours - theirs).norm() <= TOLERANCE * theirs.norm() for ours, theirs in zip(found, expected, strict=True)):
        return True
    notify(f"{way} differ from plain float32 on this card; training without, which is slower")
    return False
