"""The head itself: from a row's last states, one logit for each option. Its parameters have Laya's own names."""

from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional

from actcache.heads.settings import TYPES

ABSENT = -1e4


class Network(nn.Module):
    def __init__(self, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        options = {"dropout": dropout, "batch_first": True, "norm_first": True}
        stack = [nn.TransformerEncoderLayer(width, max(1, width // 64), 4 * width, **options) for _ in range(layers)]  # type: ignore[arg-type]
        self.type_emb = nn.Embedding(len(TYPES), width)
        self.layers = nn.ModuleList(stack)
        self.scorer = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1))

    def forward(
        self,
        h: Float[Tensor, "rows tokens d"],
        padding: Bool[Tensor, "rows tokens"],
        types: Int[Tensor, "rows"],
        markers: Int[Tensor, "rows options"],
    ) -> Float[Tensor, "rows options"]:
        """A marker of -1 is an option that the row does not have."""

        def marked(states: Tensor) -> Tensor:
            return states.take_along_dim(markers.clamp_min(0)[..., None], 1)

        h = h.float() + self.type_emb(types)[:, None]
        for layer in self.layers[:-1]:
            h = _encode(layer, h, h, padding)
        x = marked(h)
        for layer in self.layers[-1:]:  # Only the markers are read from here on, so only they ask.
            x = _encode(layer, x, h, padding)
        with torch.autocast(h.device.type, enabled=False):
            return self.scorer(x.float())[..., 0].masked_fill(markers < 0, ABSENT)


def _encode(layer: Any, x: Tensor, h: Tensor, padding: Tensor) -> Tensor:
    """What a pre-norm encoder layer makes of `x`, some or all of the states `h`.

    Written out, since torch's own attention module copies its weights once for each token when `x` is not `h`.
    """
    attention, normed = layer.self_attn, layer.norm1(h)
    asking = normed if x is h else layer.norm1(x)
    projections = attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3)
    query, key, value = (
        each.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)
        for each in map(functional.linear, (asking, normed, normed), *projections)
    )
    dropout = attention.dropout * layer.training
    attended = functional.scaled_dot_product_attention(query, key, value, ~padding[:, None, None], dropout)
    x = x + layer.dropout1(attention.out_proj(attended.transpose(1, 2).flatten(2)))
    return x + layer.dropout2(layer.linear2(layer.dropout(layer.linear1(layer.norm2(x)).relu())))
