"""Read a checkpoint in Laya Vision's published layout."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import safetensors.torch
from PIL.Image import Resampling
from safetensors import SafetensorError

from actcache.heads.backbones import load_backbone
from actcache.heads.laya import Head
from actcache.heads.settings import TYPES, HeadSettings
from actcache.runtime.errors import ActcacheError, first_line, require_choice
from actcache.runtime.folders import Folder, Location
from actcache.runtime.scratch import scratch_folder
from actcache.tracing.settings import ModelSettings

CONFIG_FILE = "vlm_agent_config.json"
FULL_FILE, HEAD_FILE = "model.safetensors", "head.safetensors"
DEFAULT_BACKBONE = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The act head was never trained, the others are auxiliary, and the buffer of temperatures is never read.
IGNORED = ("act_head.", "value_head.", "next_head.", "temperature")
RESAMPLING = ("lanczos", "bicubic", "bilinear", "nearest")


def load_published(folder: Folder, moved: Location | None, options: dict[str, Any]) -> Head:
    try:
        return _load(folder, folder.read_json(CONFIG_FILE), moved, options)
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300] or first_line(error)
        raise ActcacheError(f"{folder} is not in Laya Vision's layout: {cause}") from None


def _load(folder: Folder, config: dict[str, Any], moved: Location | None, options: dict[str, Any]) -> Head:
    require_choice(f"{CONFIG_FILE}'s state_format", config.get("state_format", "json"), ("json",))
    full = folder.has(FULL_FILE)
    tensors = safetensors.torch.load(folder.read(FULL_FILE if full else HEAD_FILE))
    encoder = {
        name.removeprefix("encoder."): tensors.pop(name) for name in list(tensors) if name.startswith("encoder.")
    }
    base, revision = config.get("backbone", DEFAULT_BACKBONE), config.get("backbone_revision")
    options = {"dtype": "bfloat16" if config.get("dtype") == "bf16" else "float32"} | {
        k: v for k, v in options.items() if v != "auto"
    }
    loading = ModelSettings(None if full or moved else revision, processor=_processor(config), **options)
    with scratch_folder() as scratch:  # transformers reads only local folders.
        for part in ("backbone", "processor"):
            for name in (folder / part).names():
                (Folder.at(scratch) / part).write(name, (folder / part).read(name))
        processor = str(scratch / "processor") if Path(scratch, "processor").exists() else str(moved or base)
        # A full checkpoint may have fewer layers than its base.
        source = scratch / "backbone" if full else moved or base
        backbone = load_backbone(
            source, loading, config.get("image_size"), processor_from=processor, weights=encoder if full else None
        )
    attention = config.get("option_attention", "causal").replace("bidirectional", "block")
    given: dict[str, Any] = {field.name: config[field.name] for field in fields(HeadSettings) if field.name in config}
    given["option_attention"] = None if backbone.checkpoint.masked else attention
    head = Head(backbone, HeadSettings(**given))
    head.network.load_state_dict(
        {name.removeprefix("head."): value for name, value in tensors.items() if not name.startswith(IGNORED)}
    )
    head.training.temperatures = dict(zip(TYPES, config.get("temperature", [1.0] * 3), strict=True))
    head.training.temperatures |= config.get("temperature_by_options", {})
    head.source = {"id": base, "revision": revision}
    return head


def _processor(config: dict[str, Any]) -> dict[str, Any]:
    """Two hops of resizing, as Laya's checkpoints were trained with."""
    edge, resampling = config.get("image_split_edge", 0), config.get("image_interpolation", "processor")
    chosen = {"resample": int(Resampling[resampling.upper()])} if resampling in RESAMPLING else {}
    return {"size": {"longest_edge": edge or 2048}, "do_image_splitting": bool(edge)} | chosen
