"""The head itself: from a row's last states, one logit for each option. Its parameters have Laya's own names.

It adds an embedding of the question's type to every state, runs bidirectional encoder layers, and scores the state at
each option's marker.
"""

from typing import Any

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional

from actcache.heads.settings import TYPES

ABSENT_LOGIT = -1e4
ATTENTION_HEAD_WIDTH = 64


class Network(nn.Module):
    def __init__(self, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        # The order in which these are made decides the weights that a seed gives them.
        encoder_layers = [
            nn.TransformerEncoderLayer(
                d_model=width,
                nhead=max(1, width // ATTENTION_HEAD_WIDTH),
                dim_feedforward=4 * width,
                dropout=dropout,
                batch_first=True,
                norm_first=True,
            )
            for _ in range(layers)
        ]
        self.type_emb = nn.Embedding(len(TYPES), width)
        self.layers = nn.ModuleList(encoder_layers)
        self.scorer = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1))

    def forward(
        self,
        states: Float[Tensor, "rows tokens d"],
        padding: Bool[Tensor, "rows tokens"],
        types: Int[Tensor, "rows"],
        markers: Int[Tensor, "rows options"],
    ) -> Float[Tensor, "rows options"]:
        """A marker is an option's position, or -1 for an option that the row does not have."""
        states = states.float() + rearrange(self.type_emb(types), "rows d -> rows 1 d")
        for layer in self.layers[:-1]:
            states = _encode(layer, states, states, padding)
        positions = rearrange(markers.clamp_min(0), "rows options -> rows options 1")
        marked = states.take_along_dim(positions, dim=1)
        if self.layers:  # Only the markers are scored, so the last layer computes no other position.
            marked = _encode(self.layers[-1], marked, states, padding)
        with torch.autocast(states.device.type, enabled=False):
            logits = rearrange(self.scorer(marked.float()), "rows options 1 -> rows options")
        return logits.masked_fill(markers < 0, ABSENT_LOGIT)


def _encode(
    layer: Any,
    wanted: Float[Tensor, "rows wanted d"],
    states: Float[Tensor, "rows tokens d"],
    padding: Bool[Tensor, "rows tokens"],
) -> Float[Tensor, "rows wanted d"]:
    """What a pre-norm encoder layer makes of `wanted`, which are some or all of `states`.

    It is written out, since torch's own attention module copies its weights once for each token when they are some.
    """
    attention = layer.self_attn
    query_weight, key_weight, value_weight = attention.in_proj_weight.chunk(3)
    query_bias, key_bias, value_bias = attention.in_proj_bias.chunk(3)

    def project(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        projected = functional.linear(inputs, weight, bias)
        return rearrange(projected, "rows tokens (heads d) -> rows heads tokens d", heads=attention.num_heads)

    normed = layer.norm1(states)
    normed_wanted = normed if wanted is states else layer.norm1(wanted)
    attended = functional.scaled_dot_product_attention(
        query=project(normed_wanted, query_weight, query_bias),
        key=project(normed, key_weight, key_bias),
        value=project(normed, value_weight, value_bias),
        attn_mask=rearrange(~padding, "rows tokens -> rows 1 1 tokens"),
        dropout_p=attention.dropout if layer.training else 0.0,
    )
    attended = rearrange(attended, "rows heads tokens d -> rows tokens (heads d)")
    wanted = wanted + layer.dropout1(attention.out_proj(attended))

    hidden = layer.dropout(layer.linear1(layer.norm2(wanted)).relu())
    return wanted + layer.dropout2(layer.linear2(hidden))
