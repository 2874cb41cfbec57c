"""Hang branches on a trunk, and compute only what an edit can change.

A trunk is what an earlier pass left of one prompt: each layer's keys and values. A branch is that same prompt from a
fork onwards. It sees the trunk before the fork, and itself; and it starts at a layer, from the earlier pass's states.
In a causal model, an edit at that layer and fork changes nothing else.

    trunk      t0 t1 t2 t3 t4
    branch A            a3 a4      starts at layer 2
    branch B               b4      starts at layer 5

Branches lie side by side in one row, in the order of their starting layers. So those that have started are always the
first nodes of the row, and each layer is given only those.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor
from torch.utils import _pytree as pytree
from transformers import DynamicCache

from actcache.tracing.backbone import Backbone
from actcache.tracing.inputs import DEEPSTACK, IS_IMAGE, DecoderInputs, attention_windows
from actcache.tracing.masks import attention_mask, corner
from actcache.tracing.packing import by_kind_of_layer

KeysAndValues = tuple[Float[Tensor, "rows heads tokens width"], Float[Tensor, "rows heads tokens width"]]


class Recorder(DynamicCache):
    """A cache for the pass that makes trunks. It notes each layer's keys and values, and changes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.recorded: dict[int, KeysAndValues] = {}

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> KeysAndValues:
        self.recorded[layer] = keys, values
        return keys, values


@dataclass(frozen=True)
class Trunk:
    prompt: DecoderInputs
    recorded: dict[int, KeysAndValues]
    """By layer, for the whole of the earlier batch, so that a node which prompts share is kept once."""
    row: int
    columns: Tensor
    """In that row, the place of each of the prompt's positions."""

    def keys_and_values(self, layer: int) -> KeysAndValues:
        """At every position: a branch in a sliding window may lie anywhere along them."""
        keys, values = self.recorded[layer]
        columns = self.columns.to(keys.device)
        return keys[self.row, None].index_select(2, columns), values[self.row, None].index_select(2, columns)


class Branch(NamedTuple):
    fork: int
    start_layer: int


class TrunkCache(DynamicCache):
    """Puts the trunk's keys and values before the branches', and stores nothing."""

    def __init__(self, trunk: Trunk) -> None:
        super().__init__()
        self.trunk = trunk

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> KeysAndValues:
        trunk_keys, trunk_values = self.trunk.keys_and_values(layer)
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
        forks = np.array([branch.fork for branch in branches])
        sizes = len(prompt) - forks
        self.ends = np.cumsum(sizes)
        """For each branch, one past its last node."""
        self.origins = self.ends - len(prompt)
        """For each branch, what to add to a position to get its node."""
        self._start_layers = np.repeat([branch.start_layer for branch in branches], sizes)
        self._owners = np.repeat(np.arange(len(branches)), sizes)
        self._positions = np.arange(self.ends[-1]) - self.origins[self._owners]
        positions = torch.from_numpy(self._positions).to(backbone.device)
        values = {name: value[positions] for name, value in prompt.values.items() if name != IS_IMAGE}
        # The decoder would add these at nodes that have not started, so `layers` adds them.
        self._deepstack = values.pop(DEEPSTACK, None)
        inputs: dict[str, Any] = {name: value[None] for name, value in values.items()}
        inputs["position_ids"] = rearrange(values["position_ids"], "tokens ... -> ... 1 tokens")
        masks = {}
        for kind, window in attention_windows(backbone.checkpoint.text_config).items():
            sees = self._sees(prompt.attends(kind, window, positions), forks)
            masks[kind] = attention_mask(sees[None], backbone.module.dtype)
        inputs["attention_mask"] = by_kind_of_layer(masks)
        self.inputs = with_cache(backbone, inputs, TrunkCache(trunk))

    def edges(self, branch: int, queries: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows and columns of the mask by which a branch's positions `queries` could attend to its `keys`."""
        own = np.flatnonzero((self._owners == branch) & np.isin(self._positions, keys))
        return self.origins[branch] + queries, np.concatenate([keys, len(self.trunk.prompt) + own])

    def layers(self, earlier_states: Callable[[int, np.ndarray], Tensor]) -> Iterator[tuple[int, int]]:
        """Yield each stage at which some nodes have started, and how many, once its input is in place.

        The final stage comes too. `earlier_states` gives the trunk's states, from a stage and some positions.
        """
        started = 0
        for layer, envoy in enumerate(self.backbone.stages.envoys):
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
                h = torch.cat([h, earlier_states(layer, self._positions[running:started])[None].to(h)], 1)
            arguments, keywords = pytree.tree_map_only(Tensor, partial(self._narrow, started), (arguments, keywords))
            envoy.inputs = (h, *arguments), keywords
            yield layer, started

    def _sees(self, attends: Bool[Tensor, "nodes tokens"], forks: np.ndarray) -> Bool[Tensor, "nodes keys"]:
        """Over the trunk's keys, and then the row's. `attends` is what each node would see in the prompt alone."""
        device = attends.device
        owners = torch.from_numpy(self._owners).to(device)
        before_fork = torch.arange(attends.shape[1], device=device) < torch.from_numpy(forks).to(device)[owners, None]
        own = attends[:, torch.from_numpy(self._positions).to(device)] & (owners[:, None] == owners)
        return torch.cat([attends & before_fork, own], 1)

    def _narrow(self, count: int, value: Tensor) -> Tensor:
        """One of a layer's arguments, for the first `count` nodes."""
        nodes = len(self._positions)
        if value.ndim == 4 and value.shape[-2:] == (nodes, len(self.trunk.prompt) + nodes):
            return corner(value, count, len(self.trunk.prompt) + count)
        # Rotary embeddings end in [nodes, width], and position ids in [nodes].
        axis = -2 if value.ndim >= 3 and (value.is_floating_point() or value.is_complex()) else -1
        has_nodes = value.ndim and value.shape[axis] == nodes
        return value.narrow(axis, 0, count) if has_nodes else value
