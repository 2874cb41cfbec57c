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
# Of the cells. Above this, gathering the keys costs more than it saves.
MAX_DENSITY = 0.7


class SparseMask(Tensor):
    bands: list[tuple[slice, Tensor, Tensor]]
    """Some queries, the keys that they see, and that part of the mask."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            if func is not scaled_dot_product_attention or len(args) != 3:
                return func(*args, **options)
            query, key, value = args
            bands = options.pop("attn_mask").bands
            attended = [
                func(query[:, :, queries], key.index_select(2, keys), value.index_select(2, keys), mask, **options)
                for queries, keys, mask in bands
            ]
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
    slices = [slice(start, start + BAND) for start in range(0, queries, BAND)]
    seen = [sees[:, band].any((0, 1)).nonzero()[:, 0] for band in slices]
    if sum(map(len, seen)) > MAX_DENSITY * keys * len(seen):
        return mask
    sparse = mask.as_subclass(SparseMask)
    sparse.bands = [(band, columns, mask[:, :, band, columns]) for band, columns in zip(slices, seen, strict=True)]
    return sparse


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
