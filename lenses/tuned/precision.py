"""How a device trains: 16-bit operands and Triton kernels on a GPU, each only once it has been seen to be right."""

from dataclasses import replace
from functools import cache

import torch

from actcache.lenses.tuned.divergence import Divergence, Teacher, divergence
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

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device)

    # Sizes that the tiles do not divide, so that their edges are tried too.
    plain = Vocabulary(
        weight=random(1000, 16),
        gain=torch.ones(16, device=device),
        bias=random(1000),
        softcap=softcap,
        tile_shape=(16, 384),
        log_counts=random(1000).abs(),
    )
    z = random(2, 24, 16)
    final = random(24, 16)

    def compute(vocabulary: Vocabulary) -> Divergence:
        return divergence(z, Teacher.of(final, vocabulary), vocabulary, gradient=True)

    way = "the Triton kernels" if fused else f"{dtype} products"
    try:
        expected = compute(plain)
        found = compute(replace(plain, dtype=dtype, fused=fused))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton may be absent, or lack a C compiler, or not know the card.
        notify(f"cannot use {way} ({first_line(error)}); training without, which is slower")
        return False
    if _is_close(found.kl, expected.kl) and _is_close(found.gradient, expected.gradient):
        return True
    notify(f"{way} differ from plain float32 on this card; training without, which is slower")
    return False


def _is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((found - expected).norm() <= TOLERANCE * expected.norm())
