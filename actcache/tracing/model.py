"""A language or vision-language model, with its proved readout, to trace and to intervene on."""

import os
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from actcache.runtime.errors import ActcacheError
from actcache.store.cache import Cache
from actcache.store.header import ModelIdentity
from actcache.tracing.anatomy import prove_readout
from actcache.tracing.backbone import Backbone
from actcache.tracing.batch import Batch, encode_batch
from actcache.tracing.checkpoint import Checkpoint
from actcache.tracing.extract import capture
from actcache.tracing.settings import ModelSettings
from actcache.tracing.sites import Sites, find_updates

PROBE = "The capital of France is Paris, and 2 + 2 ="
Records = Iterable[Any]
"""A record or a text, or several."""


def load_model(name: str | os.PathLike[str], **settings: Any) -> "Model":
    """Load a language or vision-language model from the Hub or a folder. See `ModelSettings` for options."""
    return Model(Checkpoint(os.fspath(name), ModelSettings(**settings)))


def _several(records: Records) -> Records:
    return [records] if isinstance(records, dict | str) else records


class Model(Backbone):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.verdicts: dict[Any, bool] = {}
        """For each shape of batch seen so far, whether the fast path equalled a plain forward pass."""
        self.batch: Batch | None = None
        """The records of the latest `trace` or `generate`."""
        self.stages = Sites("stage", [self.entrance(stage) for stage in range(checkpoint.layers + 1)], "input")
        """Within a trace, each stage's states [records, tokens, d], to read or to assign."""
        self._ids = ids = torch.tensor([checkpoint.encoder.tokenizer.encode(PROBE, add_special_tokens=True).ids[:16]])
        states, logits = self._probe(ids)
        self.readout = prove_readout(self.module, self.module.get_submodule(self.anatomy.norm), states, logits)
        altered, _ = self._probe(torch.cat([ids[:, :-1], ids[:, 1:2]], dim=1))
        self.causal = bool((altered - states)[1:-1].float().norm() <= 1e-4 * states[1:-1].float().norm())
        """Whether, in text alone, a later token leaves earlier states as they were."""

    @property
    def identity(self) -> ModelIdentity:
        source = self.checkpoint
        return ModelIdentity(source.name, source.revision, self.digest, source.layers, source.width)

    def capture(self, records: Records, **options: Any) -> Cache:
        """A cache in memory, which any lens reads. The options are those of `actcache.extract`."""
        return capture(self, _several(records), **options)

    def trace(self, records: Records, *, prefill: str = "") -> Any:
        """nnsight's `with` block around one forward pass. Records are padded on the left, so -1 is each one's end."""
        return self.envoy.trace(**self._begin(records, prefill).inputs, use_cache=False)

    def generate(self, records: Records, *, prefill: str = "", max_new_tokens: int = 20, **options: Any) -> Any:
        """The same around transformers' `generate`, which is greedy unless the options say otherwise."""
        inputs = {name: value for name, value in self._begin(records, prefill).inputs.items() if name != "position_ids"}
        options = {"do_sample": False, "max_new_tokens": max_new_tokens} | options
        return self.envoy.trace(fn=self.module.generate, **inputs, **options)

    @property
    def attention(self) -> Sites:
        """Within a trace, what each layer's attention adds to the residual."""
        return self._updates[0]

    @property
    def mlp(self) -> Sites:
        """Within a trace, what each layer's MLP adds to the residual."""
        return self._updates[1]

    @property
    def logits(self) -> Float[Tensor, "records tokens vocabulary"]:
        """Within a trace, the model's output."""
        return self.envoy.output.logits

    def positions(self, *roles: str, text: str | None = None) -> Bool[Tensor, "records tokens"]:
        """The latest records' tokens that have one of the roles, or "last"; or those that spell `text`."""
        return self._latest().positions(roles, text).to(self.device)

    def replies(self, ids: Tensor) -> list[str]:
        """The text that `generate` added to each record."""
        added = ids[:, self._latest().inputs["input_ids"].shape[1] :]
        return [self.checkpoint.encoder.tokenizer.decode(row) for row in added.tolist()]

    def _begin(self, records: Records, prefill: str) -> Batch:
        self.batch = encode_batch(self, _several(records), prefill)
        self._updates  # noqa: B018 - Proved by a trace of its own, which cannot run inside the user's.
        return self.batch

    def _latest(self) -> Batch:
        if self.batch is None:
            raise ActcacheError("there are no records yet; call model.trace(records) first")
        return self.batch

    @cached_property
    def _updates(self) -> tuple[Sites, Sites]:
        return find_updates(self, self.stages, self._ids)

    def _probe(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The final states and the logits of a plain forward pass."""
        seen = []
        with torch.no_grad(), self.envoy.trace(input_ids=ids, attention_mask=torch.ones_like(ids)):
            seen.append(self.norm.input[0])
            seen.append(self.logits[0])
        return seen[0], seen[1]
