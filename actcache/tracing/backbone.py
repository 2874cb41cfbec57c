"""A model's weights under nnsight, as far as its final norm. Every trace in actcache goes through one of these."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

import nnsight
import torch
from torch import Tensor

from actcache.runtime.errors import ActcacheError
from actcache.runtime.identity import ModelIdentity
from actcache.runtime.products import full_precision
from actcache.tracing.anatomy import find_anatomy, find_layer_parts
from actcache.tracing.attention import AttentionWeights
from actcache.tracing.checkpoint import Checkpoint
from actcache.tracing.precision import dtype_name
from actcache.tracing.prompts import ProcessedImages, Prompt
from actcache.tracing.sites import Site, Sites
from actcache.tracing.weights import unordered_weights_digest, weights_digest

Result = TypeVar("Result")
SAMPLE_TEXT = "The capital of France is Paris, and 2 + 2 ="
SAMPLE_TOKENS = 16
# Of a stage's size. It only has to tell rounding from a missing or scaled update.
SUM_TOLERANCE = 2e-2


class Finished(Exception):
    """Ends a trace early. `tracer.stop()` would keep its tensors alive until the cycle collector ran."""


def traced(envoy: Any, inputs: dict[str, Any], body: Callable[[], Result], **options: Any) -> Result:
    """Run nnsight code within a forward pass, which ends as soon as the code does, and return its result."""
    results = []
    with full_precision(), suppress(Finished), envoy.trace(**inputs, **options):
        results.append(body())
        raise Finished
    return results[0]


class Backbone:
    def __init__(self, checkpoint: Checkpoint, weights: dict[str, Tensor] | None = None) -> None:
        self.checkpoint = checkpoint
        self.module = checkpoint.load_weights(weights)
        """The transformers model."""
        self.envoy = nnsight.NNsight(self.module)
        self.anatomy = find_anatomy(self.module, checkpoint.layers)
        self.decoder = self.envoy.get(self.anatomy.decoder) if self.anatomy.decoder else self.envoy
        self.layers = self.envoy.get(self.anatomy.layers)
        self.layer_parts = [find_layer_parts(layer) for layer in self.module.get_submodule(self.anatomy.layers)]
        self.norm = self.envoy.get(self.anatomy.norm)
        self.final_norm = self.module.get_submodule(self.anatomy.norm)
        self.stages = Sites("stage", [*self.layers, self.norm], "input")
        """Within a trace, each stage's states [records, tokens, d], to read or to assign."""
        self.learnt: dict[Any, Any] = {}
        """What has been measured or proved of these weights, such as the readout. It is forgotten if they change."""
        self._exact_digest: str | None = None
        # Weights that float16 has rounded twice have other digests than the checkpoint's.
        rounded_twice = checkpoint.dtype == "float16" and weights is None and checkpoint.saved_dtype() != "float16"
        self._digest_as_loaded = weights_digest(self.module, rounded=False) if rounded_twice else None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.checkpoint.name}: {dtype_name(self.module.dtype)} on {self.device}>"

    @property
    def device(self) -> torch.device:
        """That of the embeddings."""
        return self.module.get_input_embeddings().weight.device

    def notice_edits(self) -> str:
        """Forget what was learnt if the weights have changed, even through `.data`. Returns their exact digest."""
        exact = weights_digest(self.module, rounded=False)
        if exact != self._exact_digest:
            self.learnt.clear()
        self._exact_digest = exact
        return exact

    def identify(self) -> ModelIdentity:
        """Of the weights as they are now."""
        exact = self.notice_edits()
        if "identity" not in self.learnt:
            module = self.checkpoint.load_as("bfloat16", "cpu") if exact == self._digest_as_loaded else self.module
            all_bfloat16 = all(weight.dtype == torch.bfloat16 for weight in self.module.parameters())
            self.learnt["identity"] = ModelIdentity(
                name=self.checkpoint.name,
                revision=self.checkpoint.revision,
                weights=exact if all_bfloat16 else weights_digest(module),
                layers=self.checkpoint.layers,
                width=self.checkpoint.width,
                unordered_weights=unordered_weights_digest(module),
            )
        return self.learnt["identity"]

    def sites(self, kind: str) -> Sites:
        """Any kind but stages is proved by a trace of its own, so ask for it once before it is needed within one."""
        return self.stages if kind == "stage" else self._inner_sites[kind]

    def width_of(self, site: Site) -> int:
        """Of one token's values there. A layer's heads lie side by side."""
        if site.kind != "head":
            return self.checkpoint.width
        projection = self.sites("head").envoy(site.layer)._module
        return getattr(projection, "in_features", None) or projection.nx  # GPT-2 has a linear map of its own.

    def read(self, site: Site) -> Tensor:
        """Within a trace."""
        return self.sites(site.kind)[site.layer]

    def sample_inputs(self) -> dict[str, Tensor]:
        """A short text, for proofs."""
        ids = self.checkpoint.encoder.tokenizer.encode(SAMPLE_TEXT, add_special_tokens=True).ids[:SAMPLE_TOKENS]
        row = torch.tensor([ids], device=self.device)
        return {"input_ids": row, "attention_mask": torch.ones_like(row)}

    def sample_outputs(self) -> tuple[Tensor, Tensor]:
        """The final stage and the logits of that text."""
        states, logits = traced(self.envoy, self.sample_inputs(), lambda: (self.stages[-1], self.envoy.output.logits))
        if states.dtype == torch.float16 and not logits.isfinite().all():
            raise ActcacheError(f"the states of {self.checkpoint.name} overflow float16; pass --dtype float32")
        return states[0], logits[0]

    def plain_inputs(self, prompt: Prompt, features: Any = None) -> dict[str, Any]:
        """The arguments of the whole model for one prompt. Given the images' `features`, the tower does not run."""
        if prompt.images:
            self.place(prompt.images)
        inputs: dict[str, Any] = {name: value.to(self.device) for name, value in prompt.inputs().items()}
        return inputs if features is None else self.with_features(inputs, features)

    def with_features(self, inputs: dict[str, Any], features: Any) -> dict[str, Any]:
        inputs = {name: value for name, value in inputs.items() if not name.startswith("pixel_")}
        if self.takes("image_hidden_states"):
            return inputs | {"image_hidden_states": features.pooler_output}
        return inputs | {"mm_encoder_outputs": {"image": features}}

    @property
    def takes_features(self) -> bool:
        return self.takes("mm_encoder_outputs") or self.takes("image_hidden_states")

    def takes(self, argument: str) -> bool:
        return argument in _parameters(type(self.module).forward)

    def image_features(self, **pixels: Tensor) -> Any:
        """What the vision tower and the connector make of the processor's tensors."""
        tower = self.module.base_model.get_image_features
        taken = {name: pixels[name] for name in _parameters(tower) if name in pixels}
        return tower(**taken, return_dict=True)

    def place(self, images: ProcessedImages) -> dict[str, Tensor]:
        """Move the pixels to the model's device, once for all the prompts that share them."""
        images.tensors = self.on_device(images.tensors)
        return images.tensors

    def on_device(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: value.to(self.device, self.module.dtype if value.is_floating_point() else value.dtype)
            for name, value in tensors.items()
        }

    @cached_property
    def _inner_sites(self) -> dict[str, Sites]:
        """The updates are given only if each stage and its two are seen to sum to the next."""
        parts = self.layer_parts

        def envoys(part: str) -> list[Any]:
            paths = [getattr(each, part) for each in parts]
            return [layer.get(path) if path else None for layer, path in zip(self.layers, paths, strict=True)]

        attention = Sites("attention", envoys("attention"), "output")
        mlp = Sites("mlp", envoys("mlp"), "output")

        def sums_hold() -> bool:
            for layer in range(len(parts)):
                total = self.stages[layer].float() + attention[layer] + mlp[layer]
                if not (total - self.stages[layer + 1].to(total)).norm() <= SUM_TOLERANCE * total.norm():
                    return False
            return True

        with torch.no_grad():
            complete = all(each.attention and each.mlp for each in parts)
            if not (complete and traced(self.envoy, self.sample_inputs(), sums_hold)):
                attention, mlp = (Sites(kind, [None] * len(parts), "output") for kind in ("attention", "mlp"))
        count = getattr(self.checkpoint.text_config, "num_attention_heads", None)
        heads = Sites("head", envoys("output_projection"), "input", count)
        weights = AttentionWeights("attention weights", envoys("softmax_attention"), "input")
        return {sites.kind: sites for sites in (attention, mlp, heads, weights)}


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)
