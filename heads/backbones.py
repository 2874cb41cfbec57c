"""Load a head's backbone: a model without its language-model head, which sees an image as one square view."""

import os
from dataclasses import replace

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
    """`processor_from` and `weights` replace those of `name`, for a published checkpoint that brings its own."""
    checkpoint = Checkpoint(os.fspath(name), settings, bare=True, processor_from=processor_from)
    config = checkpoint.config
    # Only SmolVLM's family has these: the side of the square of patches that its connector merges into one token.
    merged_patches = getattr(config, "scale_factor", None) or getattr(config, "pixel_shuffle_factor", None)
    if merged_patches:
        edge = image_size or config.vision_config.image_size
        _use_one_view(checkpoint, edge, token_edge=config.vision_config.patch_size * merged_patches)
    elif image_size:
        raise ActcacheError(
            f"image_size is for SmolVLM and ModernVBERT; size {checkpoint.name}'s images with --processor"
        )
    checkpoint.settings = replace(settings, processor=checkpoint.encoder.options)
    return Backbone(checkpoint, weights)


def _use_one_view(checkpoint: Checkpoint, edge: int, token_edge: int) -> None:
    """Have the processor squash an image into one square. Both edges are in pixels."""
    if edge % token_edge:
        raise ActcacheError(f"image_size is {edge}; for {checkpoint.name} it must be a multiple of {token_edge}")
    given = checkpoint.settings.processor or {}
    one_view = {"do_image_splitting": False, "do_resize": "size" in given, "max_image_size": {"longest_edge": edge}}
    checkpoint.encoder.options = {**one_view, **given}
    checkpoint.encoder.processor.image_seq_len = (edge // token_edge) ** 2
