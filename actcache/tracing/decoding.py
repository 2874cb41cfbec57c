"""Let prompts grow on their trunks, a token a step.

A row is one packed row of an earlier pass, with some of its prompts. Each step adds a node for each of them, which sees
its own prompt and its own earlier nodes. So prompts about one image share its keys and values while they reply.

    trunk      image  question-A  question-B
    step 1                                    a1 b1
    step 2                                           a2 b2
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Int
from torch import Tensor
from transformers import DynamicCache

from actcache.tracing.backbone import Backbone
from actcache.tracing.inputs import attention_windows
from actcache.tracing.masks import dense_mask
from actcache.tracing.packing import by_kind_of_layer
from actcache.tracing.trunk import KeysAndValues, Trunk, with_cache

UNSEEN = -1


class GrowingCache(DynamicCache):
    """Has room for every step from the start, so that no step copies what is there."""

    def __init__(self, rows: Sequence[Sequence[Trunk]], width: int, room: int) -> None:
        super().__init__()
        self.filled = width
        self.buffers: dict[int, list[Tensor]] = {}
        for layer, recorded in rows[0][0].recorded.items():
            self.buffers[layer] = [each.new_empty(len(rows), each.shape[1], room, each.shape[3]) for each in recorded]
            for number, (trunk, *_) in enumerate(rows):
                for buffer, source in zip(self.buffers[layer], trunk.recorded[layer], strict=True):
                    size = min(source.shape[2], width)
                    buffer[number, :, :size] = source[trunk.row, :, :size]
                    buffer[number, :, size:width] = 0

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> KeysAndValues:
        end = self.filled + keys.shape[2]
        all_keys, all_values = self.buffers[layer]
        all_keys[:, :, self.filled : end] = keys
        all_values[:, :, self.filled : end] = values
        return all_keys[:, :, :end], all_values[:, :, :end]


class Decoding:
    """Rows are padded to one number of places. `members` has the number of the prompt at each, or -1."""

    def __init__(self, backbone: Backbone, rows: Sequence[Sequence[Trunk]], steps: int) -> None:
        """The trunks of a row are from one row of one pass. Prompts are numbered as they are listed."""
        self.backbone = backbone
        self._windows = attention_windows(backbone.checkpoint.text_config)
        places = max(map(len, rows))
        width = max(int(trunk.columns[-1]) + 1 for row in rows for trunk in row)
        self._cache = GrowingCache(rows, width, width + places * steps)
        self.members = np.full((len(rows), places), -1)
        # For each place and key, that key's position in the place's own prompt.
        seen = torch.full((len(rows), places, width + places * steps), UNSEEN, dtype=torch.int32)
        lengths = torch.zeros(len(rows), places, 1, dtype=torch.int32)
        last_ids = rows[0][0].prompt.values["position_ids"][-1]
        self._position_ids = last_ids.new_zeros(len(rows), places, *last_ids.shape)
        listed = ((row, place, trunk) for row, trunks in enumerate(rows) for place, trunk in enumerate(trunks))
        for number, (row, place, trunk) in enumerate(listed):
            self.members[row, place] = number
            seen[row, place, trunk.columns] = torch.arange(len(trunk.prompt), dtype=torch.int32)
            lengths[row, place] = len(trunk.prompt)
            self._position_ids[row, place] = trunk.prompt.values["position_ids"][-1]
        self._seen = seen.to(backbone.device)
        self._lengths = lengths.to(backbone.device)
        self._added = 0

    def step(self, tokens: Int[Tensor, "rows places"], live: Bool[Tensor, "rows places"]) -> dict[str, Any]:
        """The decoder's arguments that add the tokens at the `live` places. Trace them before the next step."""
        self._cache.filled += self._added
        self._added = places = self.members.shape[1]
        start = self._cache.filled
        self._seen[:, :, start : start + places].diagonal(dim1=1, dim2=2).copy_(self._lengths[..., 0])
        self._lengths += 1
        self._position_ids[live] += 1  # The others could pass the last position that the model has.
        seen = self._seen[:, :, : start + places]
        masks = {}
        for kind, window in self._windows.items():
            sees = seen >= ((self._lengths - window).clamp_min(0) if window else 0)
            masks[kind] = dense_mask(sees, self.backbone.module.dtype)
        inputs = {
            "input_ids": tokens,
            "position_ids": rearrange(self._position_ids, "rows places ... -> ... rows places"),
            "attention_mask": by_kind_of_layer(masks),
        }
        return with_cache(self.backbone, inputs, self._cache)

    def keep_rows(self, kept: np.ndarray) -> None:
        """Go on with these rows alone."""
        index = torch.from_numpy(kept)
        self.members = self.members[kept]
        self._seen = self._seen[index]
        self._lengths = self._lengths[index]
        self._position_ids = self._position_ids[index]
        for layer, buffers in self._cache.buffers.items():
            self._cache.buffers[layer] = [buffer[index] for buffer in buffers]
