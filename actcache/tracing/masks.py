"""An attention mask that skips what it hides.

A branch of a prefix tree sees its trunk and itself, so most of a tree's mask is empty, and yet PyTorch's attention
computes every cell. Handed a `SparseMask`, it takes the queries a band at a time, each with only the keys that some
query in the band sees. To every other function, eager attention's included, the mask is a plain tensor.
"""

from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

BAND = 64
CAUSAL_BANDS = 4
# Of the cells. Above this, gathering the keys costs more than it saves.
MAX_DENSITY = 0.7


class SparseMask(Tensor):
    bands: list[tuple[slice, Tensor, Tensor]]
    """Some queries, the keys that they see, and that part of the mask."""
    causal: int = 0
    """How many queries come before the bands. They are plainly causal, which has a faster kernel of its own."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            if func is not scaled_dot_product_attention or len(args) != 3:
                return func(*args, **options)
            query, key, value = args
            sparse = options.pop("attn_mask")
            attended = [
                func(query[:, :, queries], key.index_select(2, keys), value.index_select(2, keys), mask, **options)
                for queries, keys, mask in sparse.bands
            ]
            if sparse.causal:
                first = (each[:, :, : sparse.causal] for each in args)
                options["is_causal"] = True
                attended.insert(0, func(*first, **options))
            return torch.cat(attended, 2)


def dense_mask(sees: Bool[Tensor, "rows query key"], dtype: torch.dtype) -> Float[Tensor, "rows 1 query key"]:
    """Additive, because eager attention misreads a boolean mask; and finite, because -inf rows give NaN."""
    return sees.new_zeros(sees.shape, dtype=dtype).masked_fill_(~sees, torch.finfo(dtype).min)[:, None]


def attention_mask(sees: Bool[Tensor, "rows query key"], dtype: torch.dtype) -> Float[Tensor, "rows 1 query key"]:
    """The same, in bands where that is faster."""
    mask = dense_mask(sees, dtype)
    if sees.device.type != "cpu":  # A GPU would rather have one large kernel.
        return mask
    _, queries, keys = sees.shape
    causal = _causal_queries(sees) if queries == keys else 0
    slices = [slice(start, start + BAND) for start in range(causal, queries, BAND)]
    seen = [sees[:, band].any((0, 1)).nonzero()[:, 0] for band in slices]
    if not causal and sum(map(len, seen)) > MAX_DENSITY * keys * len(seen):
        return mask
    sparse = mask.as_subclass(SparseMask)
    sparse.causal = causal
    sparse.bands = [(band, columns, mask[:, :, band, columns]) for band, columns in zip(slices, seen, strict=True)]
    return sparse


def _causal_queries(sees: Bool[Tensor, "rows query key"]) -> int:
    """How many of the first queries see just themselves and all before, if that is enough to matter."""
    differs = (sees != torch.ones_like(sees[0]).tril_()).any((0, 2))
    count = int(differs.int().argmax()) if differs.any() else len(differs)
    return count if count >= CAUSAL_BANDS * BAND else 0


def corner(mask: Tensor, queries: int, keys: int) -> Tensor:
    """The mask of the first queries, which see only the first keys."""
    cut = mask[:, :, :queries, :keys]
    if not isinstance(mask, SparseMask):
        return cut
    sparse = cut.as_subclass(SparseMask)
    sparse.bands = mask.bands[: queries // BAND]
    if queries % BAND:
        band, columns, cells = mask.bands[queries // BAND]
        count = int((columns < keys).sum())
        sparse.bands.append((slice(band.start, queries), columns[:count], cells[:, :, : queries % BAND, :count]))
    return sparse
