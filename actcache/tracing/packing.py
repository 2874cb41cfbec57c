"""The packed batch: the decoder's arguments for several prompts, and the node that each of their positions became.

Each prefix tree is one right-padded row. A node is a cell of the batch, counted row by row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from actcache.tracing.backbone import Backbone
from actcache.tracing.inputs import DEEPSTACK, IS_IMAGE, DecoderInputs, attention_windows
from actcache.tracing.masks import attention_mask
from actcache.tracing.memory import TokenBudget
from actcache.tracing.tree import Tree, batch_trees, grow_trees

MAX_PADDING = {"cuda": 1024, "cpu": 96}


@dataclass(frozen=True)
class PackedBatch:
    inputs: dict[str, Any]
    """For the decoder."""
    members: list[int]
    """The prompts here, by their numbers among those that were packed."""
    nodes: list[np.ndarray]
    """For each member, the node of each of its positions."""
    width: int
    shares: bool
    """Whether any node belongs to several members."""


def plan_batches(
    prompts: Sequence[DecoderInputs], budget: TokenBudget, short_rows: bool = True
) -> Iterator[list[Tree]]:
    """Share out the prompts. Trees and lone prompts go apart, since only trees need a mask.

    With `short_rows`, a CPU stacks few enough rows for their activations to stay in its cache.
    """
    ids = [prompt.ids for prompt in prompts]
    trees = grow_trees(ids, [prompt.images for prompt in prompts], [prompt.fork for prompt in prompts], budget.tokens)
    stacked = budget.stacked_tokens if short_rows else budget.tokens
    yield from batch_trees([tree for tree in trees if len(tree.members) > 1], stacked, MAX_PADDING[budget.hardware])
    yield from batch_trees([tree for tree in trees if len(tree.members) == 1], stacked, MAX_PADDING[budget.hardware])


def pack(backbone: Backbone, prompts: Sequence[DecoderInputs], trees: list[Tree]) -> PackedBatch:
    width = max(tree.size for tree in trees)
    members = [member for tree in trees for member in tree.members]
    nodes = [row * width + path for row, tree in enumerate(trees) for path in tree.paths]
    inputs: dict[str, Any] = {name: _lay_out(name, prompts, trees, width) for name in prompts[members[0]].values}
    if inputs["position_ids"].ndim == 3:
        inputs["position_ids"] = rearrange(inputs["position_ids"], "rows tokens axes -> axes rows tokens")
    if DEEPSTACK in inputs:
        inputs[DEEPSTACK] = inputs[DEEPSTACK][inputs[IS_IMAGE]].unbind(1)
    shares = len(members) > len(trees)
    if shares or any(prompts[member].masks for member in members):
        windows = attention_windows(backbone.checkpoint.text_config)
        masks = {kind: _tree_mask(backbone, prompts, trees, kind, window) for kind, window in windows.items()}
        mask: Any = by_kind_of_layer(masks)
    else:
        # Nothing causal sees padding on its right, and a mask of ones keeps the fastest attention kernels.
        sizes = [tree.size if backbone.checkpoint.masked else width for tree in trees]
        mask = (torch.arange(width) < torch.tensor(sizes)[:, None]).to(backbone.device)
    return PackedBatch(inputs | {"attention_mask": mask, "use_cache": False}, members, nodes, width, shares)


def by_kind_of_layer(masks: dict[str, Tensor]) -> Tensor | dict[str, Tensor]:
    """As decoders take them: a dictionary only where their layers are of several kinds."""
    return masks if len(masks) > 1 else next(iter(masks.values()))


def _own_starts(tree: Tree) -> Iterator[tuple[int, np.ndarray, int]]:
    """Each member with its path, and the first position whose node no earlier member has."""
    known = 0
    for member, path in zip(tree.members, tree.paths, strict=True):
        start = int((path < known).sum())
        known += len(path) - start
        yield member, path, start


def _lay_out(name: str, prompts: Sequence[DecoderInputs], trees: list[Tree], width: int) -> Tensor:
    """[rows, width, ...]. A shared node is written once, or its gradient would count once for each prompt."""
    pieces = []
    for tree in trees:
        pieces += [prompts[member].values[name][start:] for member, _, start in _own_starts(tree)]
        pieces.append(pieces[-1].new_zeros(width - tree.size, *pieces[-1].shape[1:]))
    return rearrange(torch.cat(pieces), "(rows tokens) ... -> rows tokens ...", rows=len(trees))


def _tree_mask(
    backbone: Backbone, prompts: Sequence[DecoderInputs], trees: list[Tree], kind: str, window: int | None
) -> Tensor:
    width = max(tree.size for tree in trees)
    device = backbone.device
    sees = torch.eye(width, dtype=torch.bool, device=device).repeat(len(trees), 1, 1)
    for row, tree in enumerate(trees):
        for member, path, start in _own_starts(tree):
            nodes = torch.from_numpy(path).to(device)
            queries = torch.arange(start, len(path), device=device)
            sees[row, nodes[start:, None], nodes] = prompts[member].attends(kind, window, queries)
    return attention_mask(sees, backbone.module.dtype)
