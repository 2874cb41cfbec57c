"""Lay prompts out as one batch for the decoder: a right-padded row for each prefix tree."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from actcache.tracing.encoder import IMAGE, Prompt
from actcache.tracing.masks import attention_mask
from actcache.tracing.tree import Tree

FULL, SLIDING = "full_attention", "sliding_attention"
Sight = Bool[Tensor, "query key"]


def attention_windows(config: Any) -> dict[str, int | None]:
    """Each kind of layer that the decoder has, with how far back it sees."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or [SLIDING if window else FULL]
    return {kind: window if kind == SLIDING else None for kind in kinds}


@dataclass(frozen=True)
class Strand:
    """One prompt as the decoder receives it."""

    values: dict[str, Tensor]
    """Inputs with a value per token, the token axis first."""
    sights: dict[str, Sight]
    """By kind of layer, who attends to whom. Empty where the decoder's own causal rule applies."""

    @classmethod
    def of_text(cls, prompt: Prompt) -> "Strand":
        return cls({"input_ids": torch.from_numpy(prompt.ids), "position_ids": torch.arange(len(prompt))}, {})

    @classmethod
    def of_inputs(cls, inputs: dict[str, Any], kinds: list[str]) -> "Strand":
        embeddings = inputs["inputs_embeds"][0]
        positions = inputs.get("position_ids")
        if positions is None:
            positions = torch.arange(len(embeddings), device=embeddings.device)[None]
        # M-RoPE puts its three axes before the batch.
        values = {"inputs_embeds": embeddings, "position_ids": positions[..., 0, :].movedim(-1, 0)}
        if inputs.get("deepstack_visual_embeds") is not None:  # Qwen3-VL adds image features at later layers.
            is_image, features = inputs["visual_pos_masks"][0], torch.stack(inputs["deepstack_visual_embeds"], 1)
            spread = features.new_zeros(len(embeddings), *features.shape[1:])
            spread[is_image] = features
            values |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": spread}
        return cls(values, read_sights(inputs.get("attention_mask"), kinds))

    def causal(self, prompt: Prompt) -> np.ndarray:
        """For each position, whether it attends to no later token."""
        flags = np.ones(len(prompt), bool)
        for sight in self.sights.values():
            flags &= ~sight.triu(1).any(1).cpu().numpy()
        return flags

    def shareable(self, prompt: Prompt) -> bool:
        """An image's tokens may see each other, since a shared prefix holds all of them or none."""
        return bool(self.causal(prompt)[prompt.roles != IMAGE].all())


def read_sights(mask: Any, kinds: list[str]) -> dict[str, Sight]:
    masks = {kind: mask.get(kind) if isinstance(mask, dict) else mask for kind in kinds}
    square = {kind: mask[0, 0] for kind, mask in masks.items() if mask is not None and mask.ndim == 4}
    return {kind: mask if mask.dtype == torch.bool else mask == 0 for kind, mask in square.items()}


def pack(trees: list[Tree], strands: list[Strand], windows: dict[str, int | None], like: Tensor) -> dict[str, Any]:
    """The decoder's arguments. `like` gives the model's dtype and device."""
    height, width = len(trees), max(tree.size for tree in trees)
    members = [strands[member] for tree in trees for member in tree.members]
    # A shared node is written once, or its gradient would count once for each prompt.
    cells, firsts = map(torch.from_numpy, np.unique(np.concatenate(flat_paths(trees)), return_index=True))
    inputs: dict[str, Any] = {}
    for name in members[0].values:
        values = torch.cat([strand.values[name] for strand in members])
        grid = values.new_zeros(height * width, *values.shape[1:])
        grid[cells.to(grid.device)] = values[firsts.to(grid.device)]
        inputs[name] = grid.unflatten(0, (height, width))
    if inputs["position_ids"].ndim == 3:
        inputs["position_ids"] = inputs["position_ids"].movedim(-1, 0)
    if "visual_pos_masks" in inputs:
        inputs["deepstack_visual_embeds"] = inputs["deepstack_visual_embeds"][inputs["visual_pos_masks"]].unbind(1)
    if len(members) == height and not any(strand.sights for strand in members):
        # Nothing causal sees padding on its right, and a mask of ones keeps the fastest attention kernels.
        return inputs | {"attention_mask": torch.ones(height, width, dtype=torch.bool)}
    masks = {kind: _mask(trees, strands, kind, window, like) for kind, window in windows.items()}
    return inputs | {"attention_mask": masks if len(masks) > 1 else next(iter(masks.values()))}


def flat_paths(trees: list[Tree]) -> list[np.ndarray]:
    """For each member of each tree, where its tokens stand in the flattened batch."""
    width = max(tree.size for tree in trees)
    return [row * width + path for row, tree in enumerate(trees) for path in tree.paths]


def _mask(trees: list[Tree], strands: list[Strand], kind: str, window: int | None, like: Tensor) -> Tensor:
    width = max(tree.size for tree in trees)
    sees = torch.eye(width, dtype=torch.bool, device=like.device).repeat(len(trees), 1, 1)
    for row, tree in enumerate(trees):
        known = 0
        for member, path in zip(tree.members, tree.paths, strict=True):
            start = int((path < known).sum())  # The rows of shared nodes are filled in already.
            sight = strands[member].sights.get(kind)
            depth = torch.arange(len(path), device=like.device)
            back = depth[start:, None] - depth
            rule = (back >= 0) & (back < (window or len(path))) if sight is None else sight[start:]
            nodes = torch.from_numpy(path).to(like.device)
            sees[row, nodes[start:, None], nodes] = rule.to(like.device)
            known = max(known, int(path.max()) + 1)
    return attention_mask(sees, like.dtype)
