"""Attention weights by one name on every family, whichever kernel the model runs.

Fast kernels never form the weights. So they are computed beside the kernel, from its own queries, keys and mask, by the
family's plain attention function. The model's output is not touched.
"""

import inspect
import sys
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from actcache.runtime.errors import ActcacheError
from actcache.tracing.sites import Sites

# nnsight numbers the uses of a name in a function. The first chooses the kernel, and the second calls it.
KERNEL_CALL = "attention_interface_1"


@dataclass(frozen=True, repr=False)
class AttentionWeights(Sites):
    """By layer, [records, heads, query, key], to read within a trace. In a layer, they come before the heads.

    Example:
        >>> with model.trace("The capital of France is"):
        ...     from_last = model.attention_weights[5][:, :, -1].save()
    """

    def __repr__(self) -> str:
        return f"<attention weights of layers 0 to {len(self) - 1}, to read within a trace>"

    def __getitem__(self, layer: int) -> Float[Tensor, "records heads query key"]:
        envoy = self.envoy(layer)
        plain_attention = getattr(sys.modules[type(envoy._module).__module__], "eager_attention_forward", None)
        if plain_attention is None:
            raise ActcacheError(f"{type(envoy._module).__name__} computes attention in a way of its own")
        (module, query, key, value, mask), options = getattr(envoy.source, KERNEL_CALL).inputs
        mask = additive(mask, query.shape[2], key.shape[2], query)
        return plain_attention(module, query, key, value, mask, **options)[1]

    def __setitem__(self, layer: int, new: Tensor) -> None:
        raise ActcacheError("attention weights can only be read; edit model.heads, or use actcache.patching.knockout")


def additive(mask: Tensor | None, queries: int, keys: int, like: Tensor) -> Tensor:
    """Any mask that a layer is given, as one to add to the scores. A fast kernel takes None for the causal one."""
    if mask is None:
        mask = like.new_ones((1, 1, queries, keys), dtype=torch.bool).tril(keys - queries)
    if mask.dtype != torch.bool:
        return mask
    return like.new_zeros(mask.shape).masked_fill_(~mask, torch.finfo(like.dtype).min)


def block_edges(layer: Any, blocked: Tensor) -> None:
    """Within a trace, keep one decoder layer from attending along the edges [query, key]."""
    arguments, keywords = layer.inputs
    h = arguments[0]
    by_position = list(inspect.signature(type(layer._module).forward).parameters)[1 : len(arguments) + 1]
    given = dict(zip(by_position, arguments, strict=True)) | keywords
    mask = additive(given["attention_mask"], blocked.shape[0], blocked.shape[1], h)
    given["attention_mask"] = mask.masked_fill(blocked.to(mask.device), torch.finfo(mask.dtype).min)
    layer.inputs = tuple(given[name] for name in by_position), {name: given[name] for name in keywords}
