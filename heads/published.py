"""Read a checkpoint in Laya Vision's published layout.

vlm_agent_config.json      the backbone's name, the head's settings, and its temperatures
head.safetensors           the head alone, or else:
model.safetensors          the head, and a whole backbone under `encoder.`
backbone/, processor/      the configuration of a whole backbone, and its processor
"""

from dataclasses import fields, replace
from typing import Any

import safetensors.torch
from PIL.Image import Resampling
from safetensors import SafetensorError
from torch import Tensor

from actcache.heads.backbones import load_backbone
from actcache.heads.head import Head
from actcache.heads.settings import TYPES, HeadSettings
from actcache.runtime.errors import ActcacheError, first_line, require_choice
from actcache.runtime.folders import Folder, Location
from actcache.runtime.scratch import scratch_folder
from actcache.tracing.backbone import Backbone
from actcache.tracing.settings import ModelSettings

CONFIG_FILE = "vlm_agent_config.json"
WHOLE_MODEL_FILE = "model.safetensors"
HEAD_ONLY_FILE = "head.safetensors"
BACKBONE_PREFIX = "encoder."
DEFAULT_BACKBONE = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The act head was never trained, the others are auxiliary, and the buffer of temperatures is never read.
IGNORED = ("act_head.", "value_head.", "next_head.", "temperature")
RESAMPLING = ("lanczos", "bicubic", "bilinear", "nearest")
UNSPLIT_EDGE = 2048


def load_published(folder: Folder, moved: Location | None, loading: ModelSettings) -> Head:
    """`moved` is where the base model is, if not where the checkpoint says."""
    try:
        return _load(folder, moved, loading)
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300] or first_line(error)
        raise ActcacheError(f"{folder} is not in Laya Vision's layout: {cause}") from None


def _load(folder: Folder, moved: Location | None, loading: ModelSettings) -> Head:
    config = folder.read_json(CONFIG_FILE)
    require_choice(f"{CONFIG_FILE}'s state_format", config.get("state_format", "json"), ("json",))
    is_whole = folder.has(WHOLE_MODEL_FILE)
    backbone_weights = {}
    head_weights = {}
    for name, value in safetensors.torch.load(folder.read(WHOLE_MODEL_FILE if is_whole else HEAD_ONLY_FILE)).items():
        if name.startswith(BACKBONE_PREFIX):
            backbone_weights[name.removeprefix(BACKBONE_PREFIX)] = value
        elif not name.startswith(IGNORED):
            head_weights[name.removeprefix("head.")] = value

    source = {"id": config.get("backbone", DEFAULT_BACKBONE), "revision": config.get("backbone_revision")}
    if loading.dtype == "auto":
        loading = replace(loading, dtype="bfloat16" if config.get("dtype") == "bf16" else "float32")
    revision = None if is_whole or moved else source["revision"]
    loading = replace(loading, revision=revision, processor=_processor_settings(config))
    backbone = _load_backbone(
        folder,
        base=moved or source["id"],
        loading=loading,
        image_size=config.get("image_size"),
        weights=backbone_weights if is_whole else None,
    )

    head = Head(backbone, _head_settings(config, backbone))
    head.network.load_state_dict(head_weights)
    head.source = source
    if "temperature" in config:
        head.training.temperatures = dict(zip(TYPES, config["temperature"], strict=True))
    head.training.temperatures |= config.get("temperature_by_options", {})
    return head


def _load_backbone(
    folder: Folder, base: Location, loading: ModelSettings, image_size: int | None, weights: dict[str, Tensor] | None
) -> Backbone:
    with scratch_folder() as scratch:  # The checkpoint may be a URL, and transformers reads only local folders.
        for part in ("backbone", "processor"):
            for name in (folder / part).names():
                (Folder.at(scratch) / part).write(name, (folder / part).read(name))
        processor_from = scratch / "processor" if (scratch / "processor").exists() else base
        # A whole checkpoint has its own configuration, since it may have fewer layers than its base.
        model = base if weights is None else scratch / "backbone"
        return load_backbone(model, loading, image_size, processor_from=str(processor_from), weights=weights)


def _head_settings(config: dict[str, Any], backbone: Backbone) -> HeadSettings:
    given = {field.name: config[field.name] for field in fields(HeadSettings) if field.name in config}
    attention = config.get("option_attention", "causal").replace("bidirectional", "block")
    given["option_attention"] = None if backbone.checkpoint.masked else attention
    return HeadSettings(**given)


def _processor_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Laya's checkpoints were trained on images that are resized twice: to a long edge, then to the tower's size."""
    split_edge = config.get("image_split_edge", 0)
    settings = {"size": {"longest_edge": split_edge or UNSPLIT_EDGE}, "do_image_splitting": bool(split_edge)}
    resampling = config.get("image_interpolation", "processor")
    if resampling in RESAMPLING:
        settings["resample"] = int(Resampling[resampling.upper()])
    return settings
