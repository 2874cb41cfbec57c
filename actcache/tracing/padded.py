"""Records as one left-padded batch of the whole model, for a trace that the user writes.

Such a trace promises a row for each record and reaches every module, the vision tower's too, so it is not packed.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from actcache.data.images import ImageFinder
from actcache.data.listed import list_examples
from actcache.data.sources import open_records, open_source
from actcache.runtime.boxes import centred_in
from actcache.runtime.errors import ActcacheError, blaming, require_choice
from actcache.runtime.options import public_names
from actcache.runtime.scratch import scratch_folder
from actcache.runtime.text.roles import ROLES
from actcache.tracing.backbone import Backbone
from actcache.tracing.features import ImageFeatures, join_features, split_features
from actcache.tracing.lead_in import find_prefill, sample_ranks
from actcache.tracing.prompts import Prefill, ProcessedImages, Prompt
from actcache.tracing.spans import spelling_of


@dataclass(frozen=True, repr=False)
class PaddedBatch:
    """The records of a model's latest `trace` or `generate`.

    Example:
        >>> with model.trace("The capital of France is"):
        ...     print(model.batch.tokens)
    """

    PUBLIC = ("tokens", "label_ids", "prefill")
    __dir__ = public_names

    backbone: Backbone
    prompts: list[Prompt]
    inputs: dict[str, Tensor]
    prefill: str
    """What opens the replies: the text that was given, or the lead-in that was found."""

    def __repr__(self) -> str:
        return f"<Batch of {len(self.prompts):,} records, padded to {max(map(len, self.prompts)):,} tokens>"

    @property
    def tokens(self) -> list[list[str]]:
        """Each record's tokens as text, without the padding."""
        return [self.backbone.checkpoint.encoder.tokenizer.spell(prompt.ids.tolist()) for prompt in self.prompts]

    @property
    def label_ids(self) -> list[list[int] | None]:
        """For each multiple-choice record, the tokens of its labels."""
        return [prompt.choices.label_ids if prompt.choices else None for prompt in self.prompts]

    @property
    def image_sets(self) -> list[ProcessedImages]:
        """Those of each record that has images."""
        return [prompt.images for prompt in self.prompts if prompt.images]

    def forward_sharing_images(self, **inputs: Any) -> Any:
        """The model's forward pass, in which the tower gets each distinct set of images once."""
        backbone = self.backbone
        distinct = list(dict.fromkeys(self.image_sets))
        pixels = backbone.on_device(backbone.checkpoint.encoder.joint_pixels(distinct))
        features = dict(zip(distinct, split_features(backbone.image_features(**pixels), distinct), strict=True))
        joined = join_features([features[images] for images in self.image_sets])
        return backbone.module(**backbone.with_features(inputs, joined))

    def positions(
        self, roles: Sequence[str], text: str | None, box: Sequence[float] | None
    ) -> Bool[Tensor, "records tokens"]:
        for role in roles:
            require_choice("a role", role, (*ROLES, "last"))
        numbers = [ROLES.index(role) for role in roles or ROLES if role != "last"]
        chosen = _pad([np.isin(prompt.roles, numbers) for prompt in self.prompts])
        chosen[:, -1] |= "last" in roles
        if box is not None:
            chosen &= self._in_box(box)
        if text is None:
            return chosen
        rows = zip(self.prompts, chosen.numpy(), strict=True)
        return _pad([self._spelling(prompt, text, within[-len(prompt) :]) for prompt, within in rows])

    def _in_box(self, box: Sequence[float]) -> Bool[Tensor, "records tokens"]:
        boxes = [prompt.geometry()[1] for prompt in self.prompts]
        if all(np.isnan(each).all() for each in boxes):
            raise ActcacheError(
                "no token here has a box: the records have no image, or the model's layout is not known"
            )
        return _pad([centred_in(each, box) for each in boxes])

    def _spelling(self, prompt: Prompt, text: str, within: np.ndarray) -> np.ndarray:
        found = spelling_of(text, prompt.ids, within, self.backbone.checkpoint.encoder.tokenizer)
        if found.any():
            return found
        where = "" if within.all() else " in those roles"
        raise ActcacheError(f"{prompt.example.place} does not say {text!r}{where}")


def pad_records(backbone: Backbone, records: Iterable[Any], prefill: str | None, *, pixels: bool) -> PaddedBatch:
    """A `prefill` of None is found as in extraction. Without `pixels`, repeated images are left to be shared."""
    encoder = backbone.checkpoint.encoder
    with scratch_folder() as scratch:
        source = open_source(records, ("text", "prompt")) if isinstance(records, os.PathLike) else open_records(records)
        examples = list_examples(source.records, ImageFinder(scratch), backbone.checkpoint.sees_images)
        opening = Prefill(prefill or "")
        if prefill is None:
            asked = [example for example in examples if example.choices]
            sample = [asked[rank] for rank in sample_ranks(len(asked))]
            opening = find_prefill(backbone, encoder, sample, ImageFeatures(backbone))
        processed: dict[str, ProcessedImages | None] = {}
        prompts = []
        for example in examples:
            with blaming(example.place):
                if example.image_key not in processed:
                    processed[example.image_key] = encoder.process_images(example.images)
                prompts.append(encoder.encode(example, processed[example.image_key], opening))
    mask = _pad([np.ones(len(prompt), np.int64) for prompt in prompts])
    inputs = {"input_ids": _pad([prompt.ids for prompt in prompts]), "attention_mask": mask}
    for name in {name for prompt in prompts for name in prompt.token_types}:
        inputs[name] = _pad([prompt.token_types.get(name, np.zeros_like(prompt.ids)) for prompt in prompts])
    if not mask.all() and "mm_token_type_ids" not in inputs:  # With those, the model counts its own M-RoPE positions.
        inputs["position_ids"] = (mask.cumsum(1) - 1).clamp_min(0)
    sets = [prompt.images for prompt in prompts if prompt.images]
    if sets and (pixels or not backbone.takes_features or len(set(sets)) == len(sets)):
        inputs |= encoder.joint_pixels(sets)
    elif sets:  # M-RoPE still needs each record's grid.
        for name in sets[0].tensors:
            if not name.startswith("pixel_"):
                inputs[name] = torch.cat([images.tensors[name].cpu() for images in sets])
    return PaddedBatch(backbone, prompts, backbone.on_device(inputs), opening.text)


def _pad(rows: list[np.ndarray]) -> Tensor:
    width = max(map(len, rows))
    return torch.from_numpy(np.stack([np.pad(row, (width - len(row), 0)) for row in rows]))
