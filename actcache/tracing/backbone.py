"""A model's weights under nnsight, as far as its final norm. Extraction and decision heads both trace through this."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import nnsight
import torch
from jaxtyping import Float, Int
from torch import Tensor

from actcache.runtime.devices import allocate
from actcache.tracing.anatomy import find_anatomy, weights_digest
from actcache.tracing.checkpoint import Checkpoint
from actcache.tracing.encoder import Prompt, Visuals


class Finished(Exception):
    """Ends a trace early. `tracer.stop()` would keep its tensors alive until the cycle collector ran."""


class Backbone:
    def __init__(self, checkpoint: Checkpoint, weights: dict[str, Tensor] | None = None) -> None:
        self.checkpoint = checkpoint
        self.module = checkpoint.load_weights(weights)
        """The transformers model."""
        self.envoy = nnsight.NNsight(self.module)
        self.anatomy = find_anatomy(self.module, checkpoint.layers)
        self.decoder, self.layers, self.norm = (self.envoy.get(path) if path else self.envoy for path in self.anatomy)
        self.device: torch.device = self.module.get_input_embeddings().weight.device

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.checkpoint.name}: {self.checkpoint.dtype} on {self.device}>"

    @cached_property
    def digest(self) -> str:
        """Of the weights, as they were when it was first asked for."""
        return weights_digest(self.module)

    def entrance(self, stage: int) -> Any:
        """The envoy whose input is a stage."""
        return self.layers[stage] if stage < len(self.layers) else self.norm

    def read_stages(
        self, inputs: dict[str, Any], stages: Sequence[int], rows: Int[Tensor, "rows"], *, whole: bool
    ) -> Float[Tensor, "stages rows d"]:
        """Trace the whole model, or its decoder alone, as far as the last of `stages`.

        `rows` index the batch's flattened positions; the other states never leave their device.
        """
        places = [self.entrance(stage) for stage in stages]
        states = allocate((len(stages), len(rows), self.checkpoint.width), self.module.dtype, self.device)
        rows = rows.to(self.device)
        with suppress(Finished), (self.envoy if whole else self.decoder).trace(**inputs, use_cache=False):
            for slot, place in enumerate(places):
                h = place.input
                states[slot] = h.flatten(0, 1).index_select(0, rows.to(h.device))
            raise Finished
        return states

    def image_features(self, visuals: Visuals) -> Any:
        """What the vision tower and the connector make of a set of images."""
        tower, tensors = self.module.base_model.get_image_features, self.place(visuals).tensors
        taken = {name: tensors[name] for name in inspect.signature(tower).parameters if name in tensors}
        return tower(**taken, return_dict=True)

    def decoder_inputs(self, prompt: Prompt, features: Any = None) -> dict[str, Any]:
        """What the model hands its decoder for a prompt with images: embeddings, position ids and masks.

        Asking the model is what gets M-RoPE, image blocks and prefix attention right on every family.
        Given the images' `features`, the vision tower does not run.
        """
        inputs: dict[str, Any] = self.prepare(prompt)
        if features is not None:
            inputs = {name: value for name, value in inputs.items() if not name.startswith("pixel_")}
            if "image_hidden_states" in inspect.signature(type(self.module).forward).parameters:
                inputs["image_hidden_states"] = features.pooler_output
            else:
                inputs["mm_encoder_outputs"] = {"image": features}
        handed = {}
        with suppress(Finished), self.envoy.trace(**inputs, use_cache=False):
            handed.update(self.decoder.inputs[1])
            raise Finished
        return handed

    def prepare(self, prompt: Prompt) -> dict[str, Tensor]:
        """The arguments of a plain forward pass."""
        if prompt.visuals:
            self.place(prompt.visuals)
        return prompt.inputs()

    def place(self, visuals: Visuals) -> Visuals:
        """Move the pixels to the model's device, once for all the prompts that share them."""
        visuals.tensors = {
            name: value.to(self.device, self.module.dtype if value.is_floating_point() else value.dtype)
            for name, value in visuals.tensors.items()
        }
        return visuals
