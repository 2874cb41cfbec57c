"""Load a head's backbone: a model without its language-model head, which sees an image as one square view."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Location
from actcache.tracing.backbone import Backbone
from actcache.tracing.checkpoint import Checkpoint
from actcache.tracing.settings import ModelSettings


def load_backbone(
    name: Location,
    settings: ModelSettings,
    image_size: int | None,
    *,
    processor_from: str | None = None,
    weights: dict[str, Tensor] | None = None,
) -> Backbone:
    checkpoint = Checkpoint(os.fspath(name), settings, bare=True, processor_from=processor_from)
    given = settings.processor or {}
    config, encoder = checkpoint.config, checkpoint.encoder
    if shuffle := getattr(config, "scale_factor", None) or getattr(config, "pixel_shuffle_factor", None):
        cell, edge = config.vision_config.patch_size * shuffle, image_size or config.vision_config.image_size
        if edge % cell:
            raise ActcacheError(f"image_size is {edge}; for {checkpoint.name} it must be a multiple of {cell}")
        one_view: Mapping[str, Any] = {"do_image_splitting": False, "do_resize": "size" in given}
        encoder.options = {**one_view, "max_image_size": {"longest_edge": edge}, **given}
        encoder.processor.image_seq_len = (edge // cell) ** 2
    elif image_size:
        raise ActcacheError(
            f"image_size is for SmolVLM and ModernVBERT; size {checkpoint.name}'s images with --processor"
        )
    checkpoint.settings = replace(settings, processor=encoder.options)
    return Backbone(checkpoint, weights)
