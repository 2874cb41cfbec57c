"""A cell is one edited run of a prompt. This says what the edit is, and makes it in a plain forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from actcache.runtime.stages import SITE_KINDS
from actcache.tracing.attention import block_edges
from actcache.tracing.backbone import Backbone
from actcache.tracing.checks import nudge, plain_trace
from actcache.tracing.prompts import Prompt
from actcache.tracing.runner import PromptStates
from actcache.tracing.sites import Site


class Patch(NamedTuple):
    site: Site
    head: int | None
    positions: np.ndarray
    """In rising order."""
    values: Float[Tensor, "positions width"]


class Block(NamedTuple):
    """In these layers, the positions `queries` do not attend to the positions `keys`."""

    layers: range
    queries: np.ndarray
    keys: np.ndarray


class Cell(NamedTuple):
    patches: Sequence[Patch] = ()
    block: Block | None = None

    @property
    def is_empty(self) -> bool:
        return not self.patches and self.block is None

    @property
    def first_position(self) -> int:
        return int(self.block.queries[0] if self.block else min(patch.positions[0] for patch in self.patches))

    @property
    def first_layer(self) -> int:
        return self.block.layers[0] if self.block else min(patch.site.layer for patch in self.patches)


@dataclass(frozen=True)
class CleanRun:
    """A prompt's values with no edit, from some position to its end."""

    backbone: Backbone
    traced: PromptStates
    slots: dict[Site, int]
    """The place of each site in the traced states."""

    @property
    def prompt(self) -> Prompt:
        return self.traced.prompt

    @property
    def final(self) -> Float[Tensor, "1 d"]:
        """The last position's final stage."""
        return self.at(Site("stage", self.backbone.checkpoint.layers), np.array([len(self.prompt) - 1]))

    def at(self, site: Site, positions: np.ndarray) -> Tensor:
        """[positions, d], or for heads [positions, heads, head width]."""
        nodes = self.traced.nodes[positions - self.traced.positions[0]]
        values = self.traced.states[self.slots[site], torch.from_numpy(nodes), : self.backbone.width_of(site)]
        if site.kind != "head":
            return values
        return rearrange(values, "tokens (heads width) -> tokens heads width", heads=self.backbone.sites("head").heads)


class PatchesBySite:
    """Patches, each with what to add to its positions to get its nodes in a row."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        self._by_site: dict[Site, list[tuple[Patch, int]]] = {}

    def add(self, patches: Sequence[Patch], origin: int = 0) -> None:
        for patch in patches:
            self._by_site.setdefault(patch.site, []).append((patch, origin))

    def apply(self, kinds: Sequence[str], layer: int) -> None:
        """Within a trace. `kinds` are in the model's order."""
        for kind in kinds:
            if placed := self._by_site.get(Site(kind, layer)):
                sites = self.backbone.sites(kind)
                edited = sites[layer].clone()
                index = [np.concatenate([patch.positions + origin for patch, origin in placed])]
                if kind == "head":
                    index.append(np.concatenate([[patch.head] * len(patch.positions) for patch, _ in placed]))
                values = torch.cat([patch.values for patch, _ in placed])
                edited[0][tuple(map(torch.from_numpy, index))] = values.to(edited)
                sites[layer] = edited


def plain_final(
    backbone: Backbone, prompt: Prompt, features: Any, cell: Cell, seed: int | None = None
) -> Float[Tensor, "1 d"]:
    """A cell's final state, by a hooked forward pass of the whole prompt. A seed nudges its inputs, for a check."""
    patches = PatchesBySite(backbone)
    patches.add([each if seed is None else each._replace(values=nudge(each.values, seed)) for each in cell.patches])
    if cell.block:
        blocked = torch.zeros(len(prompt), len(prompt), dtype=torch.bool)
        blocked[np.ix_(cell.block.queries, cell.block.keys)] = True

    def edit() -> Tensor:
        for layer in range(len(backbone.stages)):
            if cell.block and layer in cell.block.layers:
                block_edges(backbone.layers[layer], blocked)
            patches.apply(SITE_KINDS, layer)
        return backbone.stages[-1][:, -1].to(backbone.device, copy=True)

    return plain_trace(backbone, backbone.plain_inputs(prompt, features), edit, seed)
