"""A loaded model under nnsight: the one place where traces are opened."""

import inspect
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import nnsight
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from actcache.data.sources import Data
from actcache.store.cache import Cache
from actcache.store.chunks import STORED_AS
from actcache.store.header import ModelIdentity
from actcache.store.tensors import to_tensor
from actcache.tracing.anatomy import find_anatomy, prove_readout, weights_digest
from actcache.tracing.checkpoint import Checkpoint
from actcache.tracing.encoder import Prompt, Visuals
from actcache.tracing.extract import capture
from actcache.tracing.settings import ModelSettings

PROBE = "The capital of France is Paris, and 2 + 2 ="


class _Finished(Exception):
    """Ends a trace early. `tracer.stop()` would keep its tensors alive until the cycle collector ran."""


def load_model(name: str | os.PathLike[str], **settings: Any) -> "Model":
    """Load a language or vision-language model from the Hub or a folder. See `ModelSettings` for options."""
    return Model(Checkpoint(os.fspath(name), ModelSettings(**settings)))


class Model:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.module = checkpoint.load_weights()
        """The transformers model."""
        self.envoy = nnsight.NNsight(self.module)
        anatomy = find_anatomy(self.module, checkpoint.layers)
        self.decoder, self.layers, self.norm = (self.envoy.get(path) for path in anatomy)
        self.device: torch.device = self.module.get_input_embeddings().weight.device
        self.verdicts: dict[Any, bool] = {}
        """For each shape of batch seen so far, whether the fast path equalled a plain forward pass."""
        # Only the latest images' features are kept: some towers return every layer's states with them.
        self._looking_at: Visuals | None = None
        self._features: Any = None
        ids = torch.tensor([checkpoint.encoder.tokenizer.encode(PROBE, add_special_tokens=True).ids[:16]])
        states, logits = self._probe(ids)
        self.readout = prove_readout(self.module, self.module.get_submodule(anatomy.norm), states, logits)
        altered, _ = self._probe(torch.cat([ids[:, :-1], ids[:, 1:2]], dim=1))
        self.causal = bool((altered - states)[1:-1].float().norm() <= 1e-4 * states[1:-1].float().norm())
        """Whether, in text alone, a later token leaves earlier states as they were."""

    def __repr__(self) -> str:
        return f"<Model {self.checkpoint.name}: {self.checkpoint.dtype} on {self.device}>"

    @property
    def identity(self) -> ModelIdentity:
        source = self.checkpoint
        return ModelIdentity(source.name, source.revision, self._weights, source.layers, source.width)

    def capture(self, records: Data, **options: Any) -> Cache:
        """A cache in memory, which any lens reads. The options are those of `actcache.extract`."""
        return capture(self, [records] if isinstance(records, dict) else records, **options)

    def read_stages(
        self, inputs: dict[str, Any], stages: Sequence[int], rows: Int[Tensor, "rows"], *, whole: bool
    ) -> Float[Tensor, "stages rows d"]:
        """Trace the whole model, or its decoder alone, as far as the last of `stages`.

        `rows` index the batch's flattened positions; the other states never leave their device.
        """
        places = [self.layers[stage] if stage < len(self.layers) else self.norm for stage in stages]
        shape = len(stages), len(rows), self.checkpoint.width
        if self.device.type == "cpu":  # NumPy asks for huge pages, which torch does not.
            states = to_tensor(np.empty(shape, STORED_AS[self.checkpoint.dtype]))
        else:
            states = torch.empty(shape, dtype=self.module.dtype, device=self.device)
        rows = rows.to(self.device)
        with suppress(_Finished), (self.envoy if whole else self.decoder).trace(**inputs, use_cache=False):
            for slot, place in enumerate(places):
                h = place.input
                states[slot] = h.flatten(0, 1).index_select(0, rows.to(h.device))
            raise _Finished
        return states

    def decoder_inputs(self, prompt: Prompt, *, reuse: bool = True) -> dict[str, Any]:
        """What the model hands its decoder for a prompt with images: embeddings, position ids and masks.

        Asking the model is what gets M-RoPE, image blocks and prefix attention right on every family.
        With `reuse`, the vision tower runs once for a run of prompts that hold the same `Visuals`.
        """
        inputs: dict[str, Any] = self.prepare(prompt)
        if reuse and prompt.visuals:
            if self._looking_at is not prompt.visuals:
                tower = self.module.base_model.get_image_features
                taken = {name: inputs[name] for name in inspect.signature(tower).parameters if name in inputs}
                self._features, self._looking_at = tower(**taken, return_dict=True), prompt.visuals
            inputs = {name: value for name, value in inputs.items() if not name.startswith("pixel_")}
            inputs["mm_encoder_outputs"] = {"image": self._features}
        handed = {}
        with suppress(_Finished), self.envoy.trace(**inputs, use_cache=False):
            handed.update(self.decoder.inputs[1])
            raise _Finished
        return handed

    def prepare(self, prompt: Prompt) -> dict[str, Tensor]:
        """The prompt's inputs on the model's device. Pixels are moved once for all that share them."""
        if visuals := prompt.visuals:
            visuals.tensors = {
                name: value.to(self.device, self.module.dtype if value.is_floating_point() else value.dtype)
                for name, value in visuals.tensors.items()
            }
        return prompt.inputs()

    def _probe(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The final states and the logits of a plain forward pass."""
        seen = []
        with torch.no_grad(), self.envoy.trace(input_ids=ids, attention_mask=torch.ones_like(ids)):
            seen.append(self.norm.input[0])
            seen.append(self.envoy.output.logits[0])
        return seen[0], seen[1]

    @cached_property
    def _weights(self) -> str:
        return weights_digest(self.module)
