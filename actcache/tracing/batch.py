"""Records as one left-padded batch, for a trace that the user writes."""

import re
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from actcache.data.examples import parse_example
from actcache.data.fields import name_fields
from actcache.data.images import ImageFinder
from actcache.data.sources import open_source
from actcache.runtime.errors import ActcacheError, blaming, require_choice
from actcache.store.header import ROLES
from actcache.tracing.backbone import Backbone
from actcache.tracing.encoder import Prompt
from actcache.tracing.tokenizer import SafeTokenizer


@dataclass(frozen=True)
class Batch:
    prompts: list[Prompt]
    inputs: dict[str, Tensor]
    tokenizer: SafeTokenizer

    @property
    def tokens(self) -> list[list[str]]:
        """Each record's tokens as text, without the padding."""
        return [self.tokenizer.pieces(prompt.ids.tolist()) for prompt in self.prompts]

    @property
    def label_ids(self) -> list[list[int] | None]:
        """For each multiple-choice record, the tokens of its labels."""
        return [prompt.answers and prompt.answers.label_ids for prompt in self.prompts]

    def positions(self, roles: Sequence[str], text: str | None) -> Bool[Tensor, "records tokens"]:
        for role in roles:
            require_choice("a role", role, (*ROLES, "last"))
        numbers = [ROLES.index(role) for role in roles if role != "last"] if roles else range(len(ROLES))
        chosen = _pad([np.isin(prompt.roles, numbers) for prompt in self.prompts], False)
        chosen[:, -1] |= "last" in roles
        if text is None:
            return chosen
        pairs = zip(self.prompts, chosen.numpy(), strict=True)
        return _pad([self._spelling(prompt, text, within[-len(prompt) :]) for prompt, within in pairs], False)

    def _spelling(self, prompt: Prompt, text: str, within: np.ndarray) -> np.ndarray:
        """The last place that says the text as whole words, or else the last that says it at all."""
        pieces = self.tokenizer.increments(prompt.ids.tolist())
        whole, ends = "".join(pieces), np.cumsum([len(piece) for piece in pieces])
        starts = np.r_[0, ends[:-1]]  # A token that adds no text is the first bytes of the next character.
        for pattern in (rf"(?<!\w){re.escape(text)}(?!\w)", re.escape(text)) if text else ():
            for match in reversed(list(re.finditer(pattern, whole))):
                if (found := within & (starts < match.end()) & (np.maximum(ends, starts + 1) > match.start())).any():
                    return found
        raise ActcacheError(f"{prompt.example.source} does not say {text!r}" + " in those roles" * (not within.all()))


def encode_batch(model: Backbone, records: Iterable[Any], prefill: str) -> Batch:
    encoder, prompts = model.checkpoint.encoder, []
    with tempfile.TemporaryDirectory(prefix="actcache-") as scratch:
        source = open_source(records, ())
        finder = ImageFinder(source.base, Path(scratch))
        for number, (place, record) in enumerate(source.records):
            with blaming(place):
                example = parse_example(name_fields(record, {}), number, place, finder)
                prompts.append(encoder.encode(example, encoder.look(example.images), prefill))
    if not prompts:
        raise ActcacheError("there are no records to trace")
    mask = _pad([np.ones(len(prompt), np.int64) for prompt in prompts], 0)
    inputs = {"input_ids": _pad([prompt.ids for prompt in prompts], 0), "attention_mask": mask}
    for name in {name for prompt in prompts for name in prompt.types}:
        inputs[name] = _pad([prompt.types.get(name, 0 * prompt.ids) for prompt in prompts], 0)
    if sets := [prompt.visuals for prompt in prompts if prompt.visuals]:
        inputs |= model.place(sets[0] if len(sets) == 1 else replace(sets[0], tensors=encoder.pixels(sets))).tensors
    if not mask.all() and "mm_token_type_ids" not in inputs:  # With those, the model counts its own M-RoPE positions.
        inputs["position_ids"] = (mask.cumsum(1) - 1).clamp_min(0)
    return Batch(prompts, {name: value.to(model.device) for name, value in inputs.items()}, encoder.tokenizer)


def _pad(rows: list[np.ndarray], value: int) -> Tensor:
    width = max(map(len, rows))
    return torch.from_numpy(np.stack([np.pad(row, (width - len(row), 0), constant_values=value) for row in rows]))
