"""Hang branches on a trunk, and compute only what an edit can change.

A trunk is what an earlier pass left of one prompt: its stages, and each layer's keys and values. A branch is that same
prompt from a fork onwards. It sees the trunk before the fork, and itself; and it starts at a layer, from the trunk's
states. In a causal model, an edit at that layer and fork changes nothing else.

    trunk      t0 t1 t2 t3 t4
    branch A            a3 a4      starts at layer 2
    branch B               b4      starts at layer 5

Branches lie side by side in one row, in the order of their starting layers. So those that have started are always the
first nodes of the row, and each layer is given only those.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from torch.utils import _pytree as pytree
from transformers import DynamicCache

from actcache.tracing.backbone import Backbone
from actcache.tracing.inputs import DEEPSTACK, IS_IMAGE, DecoderInputs, attention_windows
from actcache.tracing.masks import attention_mask, corner
from actcache.tracing.packing import PackedBatch, by_kind_of_layer

KeysAndValues = tuple[Float[Tensor, "1 heads tokens width"], Float[Tensor, "1 heads tokens width"]]


@dataclass(frozen=True)
class Trunk:
    prompt: DecoderInputs
    stages: Sequence[Float[Tensor, "tokens d"]]
    keys_and_values: dict[int, KeysAndValues]
    """By layer, at every position: a branch in a sliding window may lie anywhere along them."""


class Branch(NamedTuple):
    fork: int
    start_layer: int


class Recorder(DynamicCache):
    """A cache for the pass that makes a trunk. It notes each layer's keys and values, and changes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.recorded: dict[int, KeysAndValues] = {}

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> KeysAndValues:
        self.recorded[layer] = keys, values
        return keys, values

    def of_prompt(self, batch: PackedBatch, member: int) -> dict[int, KeysAndValues]:
        """Those at the nodes of one of the batch's members."""
        rows, columns = map(torch.from_numpy, np.divmod(batch.nodes[member], batch.width))
        row = int(rows[0])

        def own(tensor: Tensor) -> Tensor:
            return tensor[row : row + 1].index_select(2, columns.to(tensor.device))

        return {layer: (own(keys), own(values)) for layer, (keys, values) in self.recorded.items()}


class TrunkCache(DynamicCache):
    """Puts the trunk's keys and values before the branches', and stores nothing."""

    def __init__(self, trunk: Trunk) -> None:
        super().__init__()
        self.trunk = trunk

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> KeysAndValues:
        trunk_keys, trunk_values = self.trunk.keys_and_values[layer]
        return torch.cat([trunk_keys, keys], 2), torch.cat([trunk_values, values], 2)


def with_cache(backbone: Backbone, inputs: dict[str, Any], cache: DynamicCache) -> dict[str, Any]:
    """transformers is renaming this argument."""
    decoder = backbone.module.get_submodule(backbone.anatomy.decoder)
    name = "cache" if "cache" in inspect.signature(type(decoder).forward).parameters else "past_key_values"
    return inputs | {name: cache, "use_cache": True}


class BranchBatch:
    """A packed batch of one row. Within its trace, go through `layers`, and read or edit each as it comes."""

    def __init__(self, backbone: Backbone, trunk: Trunk, branches: Sequence[Branch]) -> None:
        """`branches` are in the order of their starting layers."""
        self.backbone = backbone
        self.trunk = trunk
        prompt = trunk.prompt
        device = backbone.device
        forks = np.array([branch.fork for branch in branches])
        sizes = len(prompt) - forks
        self.ends = np.cumsum(sizes)
        """For each branch, one past its last node."""
        self.origins = self.ends - len(prompt)
        """For each branch, what to add to a position to get its node."""
        self._start_layers = np.repeat([branch.start_layer for branch in branches], sizes)
        self._forks = torch.from_numpy(np.repeat(forks, sizes)).to(device)
        self._owners = torch.from_numpy(np.repeat(np.arange(len(branches)), sizes)).to(device)
        self._positions = torch.from_numpy(np.arange(self.ends[-1]) - np.repeat(self.origins, sizes)).to(device)
        windows = attention_windows(backbone.checkpoint.text_config)
        self.masks = {kind: self.mask(kind, window) for kind, window in windows.items()}
        values = {name: value[self._positions] for name, value in prompt.values.items() if name != IS_IMAGE}
        # The decoder would add these at nodes that have not started, so `layers` adds them.
        self._deepstack = values.pop(DEEPSTACK, None)
        inputs: dict[str, Any] = {name: value[None] for name, value in values.items()}
        inputs["position_ids"] = rearrange(values["position_ids"], "tokens ... -> ... 1 tokens")
        inputs["attention_mask"] = by_kind_of_layer(self.masks)
        self.inputs = with_cache(backbone, inputs, TrunkCache(trunk))

    def mask(self, kind: str, window: int | None) -> Tensor:
        """Over the trunk's keys, and then the row's."""
        attends = self.trunk.prompt.attends(kind, window, self._positions)
        before_fork = torch.arange(attends.shape[1], device=attends.device) < self._forks[:, None]
        own = attends[:, self._positions] & (self._owners[:, None] == self._owners)
        return attention_mask(torch.cat([attends & before_fork, own], 1)[None], self.backbone.module.dtype)

    def layers(self, edit_mask: Callable[[int, Tensor], Tensor] | None = None) -> Iterator[int]:
        """Yield each stage at which some branch has started, the final one included, once its input is in place.

        `edit_mask` may give a layer another mask, from its number and the mask of the nodes that have started.
        """
        backbone = self.backbone
        started = 0
        for layer, envoy in enumerate(backbone.stages.envoys):
            running = started
            started = int(np.searchsorted(self._start_layers, layer, side="right"))
            (h, *arguments), keywords = envoy.inputs
            if not started:
                envoy.skip(h)
                continue
            h = h[:, :running]
            if running and self._deepstack is not None and layer <= self._deepstack.shape[1]:
                h = h + self._deepstack[:running, layer - 1].to(h)
            if started > running:
                stage = self.trunk.stages[layer]
                h = torch.cat([h, stage[self._positions[running:started].to(stage.device)][None].to(h)], 1)

            def narrowed(value: Tensor, layer: int = layer, count: int = started) -> Tensor:
                if value.ndim != 4 or value.shape[-2] != len(self._positions):
                    return self._first_nodes(value, count)
                mask = corner(value, count, len(self.trunk.prompt) + count)
                return edit_mask(layer, mask) if edit_mask else mask

            arguments, keywords = pytree.tree_map_only(Tensor, narrowed, (arguments, keywords))
            envoy.inputs = (h, *arguments), keywords
            yield layer

    def _first_nodes(self, value: Tensor, count: int) -> Tensor:
        """Rotary embeddings end in [nodes, width], and position ids in [nodes]."""
        axis = -2 if value.ndim >= 3 and (value.is_floating_point() or value.is_complex()) else -1
        has_nodes = value.ndim and value.shape[axis] == len(self._positions)
        return value.narrow(axis, 0, count) if has_nodes else value
