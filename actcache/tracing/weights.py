"""Digests of a model's weights. Only sums leave the device, so a 7B model's take a moment."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from actcache.runtime.hashes import digest


def weights_digest(module: Any, *, rounded: bool = True) -> str:
    """Changes with any weight, and with any reordering of layers, rows or columns.

    If `rounded`, it is of the weights in bfloat16, and so the same in whichever dtype they were loaded.
    """
    digests = []
    for place, weight in _placed_weights(module):
        words = _as_words(weight.bfloat16() if rounded else weight)
        sums = torch.cat([words.sum(0, dtype=words.dtype), words.sum(1, dtype=words.dtype)])
        digests.append(digest(place.encode(), sums.cpu().numpy().tobytes()).encode())
    # A LoRA's scale is as much a part of it as its weights are.
    scales = [part.scaling for part in module.modules() if isinstance(getattr(part, "scaling", None), dict)]
    return digest(*sorted(digests), *(repr(scale).encode() for scale in scales))


def unordered_weights_digest(module: Any) -> str:
    """The digest in files of format 1, which is the same for layers or columns in any order."""
    sums = (
        torch.atleast_2d(weight.detach().bfloat16().view(torch.int16)).flatten(1).sum(1, dtype=torch.int32)
        for weight in module.parameters()
    )
    return digest(*sorted(digest(rows.cpu().numpy().tobytes()).encode() for rows in sums))


def _placed_weights(module: Any) -> Iterator[tuple[str, Tensor]]:
    """Each weight, after a name for its place. transformers renames the outer modules between versions."""
    ends = {"embedding": module.get_input_embeddings(), "unembedding": module.get_output_embeddings()}
    for name, weight in module.named_parameters():
        role = next((role for role, end in ends.items() if weight is getattr(end, "weight", None)), None)
        within_layer = re.search(r"(?<=\.)\d+\..*", name)
        yield role or (within_layer[0] if within_layer else name.rpartition(".")[2]), weight.detach()


def _as_words(weight: Tensor) -> Tensor:
    """The weight's bits as a matrix of the widest integers that divide its rows, whose sums wrap around."""
    rows = torch.atleast_2d(weight).flatten(1).contiguous()
    if rows.storage_offset() * rows.itemsize % 8:
        rows = rows.clone()
    row_bytes = rows.shape[1] * rows.itemsize
    return rows.view(next(kind for kind in (torch.int64, torch.int16, torch.int8) if row_bytes % kind.itemsize == 0))
