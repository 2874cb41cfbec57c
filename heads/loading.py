"""Open a head: read its files, load its backbone, and check that the two belong together."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from actcache.heads.backbones import load_backbone
from actcache.heads.files import HEAD_FILE, StoredHead, read_calibration
from actcache.heads.head import Head
from actcache.heads.published import CONFIG_FILE, load_published
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.options import checks_options, settings_from, with_help
from actcache.tracing.settings import ModelSettings

LOADING_HELP = """
backbone: Where the base model is, if it has moved. It must have the weights that the head was trained on.
dtype: Of the backbone: "bfloat16", "float16" or "float32". "auto" never rounds the checkpoint's weights.
device: As in "cpu" or "cuda:1". By default the best one present.
device_map: "auto", or another of transformers' device maps, to spread the backbone over several GPUs.
"""


@checks_options
@with_help(loading=LOADING_HELP)
def load(
    location: Location | Head,
    *,
    backbone: Location | None = None,
    dtype: str = ModelSettings.dtype,
    device: str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
) -> Head:
    """Open a head, with any temperatures that `calibrate` left beside it.

    Args:
        location: A folder or URL that `train` wrote, or one in Laya Vision's published layout. A `Head` is
            returned as it is.
        {loading}

    Example:
        >>> head = actcache.heads.load("runs/head")
    """
    loading = settings_from(ModelSettings, locals())
    if isinstance(location, Head):
        _require_loaded_as(location, backbone, loading)
        return location
    folder = Folder.at(location)
    if stored := StoredHead.find(folder):
        head = _assemble(stored, folder, backbone, loading)
    elif folder.has(CONFIG_FILE):
        head = load_published(folder, backbone, loading)
    else:
        raise ActcacheError(f"{folder} is not a head: it has no {HEAD_FILE}; make one with `actcache laya train`")
    head.location = str(folder)
    head.training = read_calibration(folder, head.network) or head.training
    return head


def _assemble(stored: StoredHead, folder: Folder, moved: Location | None, loading: ModelSettings) -> Head:
    source = stored.source
    name = os.fspath(moved or source["id"])
    loading = replace(loading, revision=None if moved else source["revision"], processor=stored.processor)
    backbone = load_backbone(name, loading, stored.settings.image_size)
    if not backbone.identify().has_weights(source["weights"], source.get("unordered_weights")):
        raise ActcacheError(f"{name} does not have the weights that {folder} was trained on; pass --backbone")
    head = Head(backbone, stored.settings)
    head.network.load_state_dict(stored.network_weights)
    with torch.no_grad():
        for parameter, value in stored.backbone_weights.items():
            backbone.module.get_parameter(parameter).copy_(value)
    head.source = source
    head.tuned = stored.backbone_weights
    head.training = stored.training
    head.history = stored.history
    return head


def _require_loaded_as(head: Head, moved: Location | None, loading: ModelSettings) -> None:
    """An option cannot change a head that is in memory already, and must not seem to."""
    device = head.backbone.device
    differs = {
        "backbone": moved is not None,
        "dtype": loading.dtype not in ("auto", head.backbone.checkpoint.dtype),
        "device": loading.device is not None and str(loading.device) not in (device.type, str(device)),
        "device_map": loading.device_map is not None,
    }
    for option, is_different in differs.items():
        if is_different:
            raise ActcacheError(f"this head is loaded already, so `{option}` cannot apply; give its folder instead")
