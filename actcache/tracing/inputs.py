"""One prompt as the decoder receives it: embeddings or ids, position ids, and who attends to whom.

For a prompt with images we ask the model itself, and stop it at the decoder's door. That is what gets M-RoPE, image
blocks and prefix attention right on every family.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool
from torch import Tensor

from actcache.runtime.text.roles import IMAGE
from actcache.tracing.backbone import Backbone, traced
from actcache.tracing.prompts import Prompt

FULL = "full_attention"
SLIDING = "sliding_attention"
# Qwen3-VL adds image features to the residual after each of its first layers.
DEEPSTACK = "deepstack_visual_embeds"
IS_IMAGE = "visual_pos_masks"
Attends = Bool[Tensor, "query key"]


def attention_windows(config: Any) -> dict[str, int | None]:
    """Each kind of layer that the decoder has, with how far back it sees."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or [SLIDING if window else FULL]
    return {kind: window if kind == SLIDING else None for kind in kinds}


def obeys_masks(config: Any) -> bool:
    """Whether the config admits to no recurrent or chunked layer, which would take no notice of a tree's mask."""
    return attention_windows(config).keys() <= {FULL, SLIDING}


@dataclass(frozen=True, eq=False)
class DecoderInputs:
    ids: np.ndarray
    images: str
    """Prompts share nodes only if this is equal too."""
    values: dict[str, Tensor]
    """The inputs that have a value for each token, with the token axis first."""
    masks: dict[str, Attends]
    """By kind of layer. Empty where the decoder's own causal rule applies."""
    fork: int
    """From this position on it shares no node with another prompt, so an edit or a gradient there is its own."""

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def of(cls, backbone: Backbone, prompt: Prompt, features: Any = None, *, embed: bool = False) -> "DecoderInputs":
        """Without the images' `features`, the tower runs. With `embed`, a text gets embeddings, as images do."""
        config = backbone.checkpoint.text_config
        fork = len(prompt) if obeys_masks(config) else 0
        if not prompt.images:
            ids = torch.from_numpy(prompt.ids).to(backbone.device)
            values = {"inputs_embeds": backbone.module.get_input_embeddings()(ids)} if embed else {"input_ids": ids}
            return cls(prompt.ids, "", values | {"position_ids": torch.arange(len(ids), device=ids.device)}, {}, fork)
        inputs = backbone.plain_inputs(prompt, features)
        _, handed = traced(backbone.envoy, inputs, lambda: backbone.decoder.inputs, use_cache=False)
        masks = _read_masks(handed.get("attention_mask"), list(attention_windows(config)))
        # An image's tokens may see each other, since a shared prefix holds all of them or none.
        if not _causal(masks, len(prompt))[prompt.roles != IMAGE].all():
            fork = 0
        return cls(prompt.ids, prompt.images.key, _read_values(handed), masks, fork)

    def causal(self) -> np.ndarray:
        """For each position, whether it attends to no later token."""
        return _causal(self.masks, len(self))

    @cached_property
    def restarts(self) -> np.ndarray:
        """For each position, the first that an edit there can change: itself, or the start of its two-way block."""
        positions = np.arange(len(self))
        furthest = positions
        for mask in self.masks.values():
            furthest = np.maximum(furthest, np.where(mask.cpu().numpy(), positions, 0).max(1))
        unseen_from_before = np.r_[True, np.maximum.accumulate(furthest)[:-1] < positions[1:]]
        return np.maximum.accumulate(np.where(unseen_from_before, positions, 0))

    def attends(self, kind: str, window: int | None, queries: Tensor) -> Attends:
        """The rows of its mask for some positions, in a layer of that kind and window."""
        if kind in self.masks:
            return self.masks[kind].to(queries.device)[queries]
        back = queries[:, None] - torch.arange(len(self), device=queries.device)
        return (back >= 0) & (back < (window or len(self)))


def _causal(masks: dict[str, Attends], length: int) -> np.ndarray:
    flags = np.ones(length, bool)
    for mask in masks.values():
        flags &= ~mask.triu(1).any(1).cpu().numpy()
    return flags


def _read_values(handed: dict[str, Any]) -> dict[str, Tensor]:
    embeddings = handed["inputs_embeds"][0]
    positions = handed.get("position_ids")
    if positions is None:
        positions = torch.arange(len(embeddings), device=embeddings.device)[None]
    # M-RoPE puts its axes before the batch.
    values = {"inputs_embeds": embeddings, "position_ids": rearrange(positions, "... 1 tokens -> tokens ...")}
    if handed.get(DEEPSTACK) is not None:
        is_image = handed[IS_IMAGE][0]
        features = rearrange(list(handed[DEEPSTACK]), "layers tokens d -> tokens layers d")
        spread = features.new_zeros(len(embeddings), *features.shape[1:])
        spread[is_image] = features
        values |= {IS_IMAGE: is_image, DEEPSTACK: spread}
    return values


def _read_masks(handed: Any, kinds: list[str]) -> dict[str, Attends]:
    masks = {}
    for kind in kinds:
        mask = handed.get(kind) if isinstance(handed, dict) else handed
        if mask is not None and mask.ndim == 4:
            masks[kind] = mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] == 0
    return masks
