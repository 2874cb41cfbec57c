"""A head on disk: its own weights, the backbone's that training changed, and the name of the rest."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import safetensors.torch
import torch

from actcache.heads.backbones import load_backbone
from actcache.heads.fitted import Training
from actcache.heads.laya import Head
from actcache.heads.published import CONFIG_FILE, load_published
from actcache.heads.settings import HeadSettings
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.hashes import digest_json
from actcache.runtime.outputs import MARKERS, Draft, Output, owned_files
from actcache.runtime.records import Sealed, publish_sealed
from actcache.runtime.reports.cards import write_card
from actcache.runtime.reports.history import HISTORY_FIGURE, HISTORY_FILE, history_files
from actcache.tracing.settings import ModelSettings

FORMAT_VERSION = 2
HEAD_FILE = MARKERS["head"]
NETWORK_FILE, BACKBONE_FILE = "network.safetensors", "backbone.safetensors"
CALIBRATION_FILE = "calibration.json"
CURVES = {"train_ce": "training cross-entropy", "val_nll": "validation NLL", "val_accuracy": "validation accuracy"}


def claim_head(location: Location, overwrite: bool, inputs: Iterable[Any] = ()) -> Output:
    names = [NETWORK_FILE, BACKBONE_FILE, HISTORY_FILE, HISTORY_FIGURE]
    output = Output.claim(location, HEAD_FILE, names, overwrite=overwrite, inputs=inputs)
    if not owned_files(output.folder, CALIBRATION_FILE):  # Another's file of that name would be read as the head's.
        output.require_free([CALIBRATION_FILE])
    return output


def save(head: Head, location: Location, overwrite: bool) -> None:
    publish_head(head, claim_head(location, overwrite).draft())


def publish_head(head: Head, draft: Draft) -> None:
    folder = draft.output.folder
    if "weights" not in head.source:
        raise ActcacheError(f"a published head is saved already, at {head.location}; copy that folder")
    fields = {
        "backbone": head.source | {"processor": head.backbone.checkpoint.settings.processor},
        "settings": asdict(head.settings),
        "training": head.training.to_json(),
    }
    weights = {NETWORK_FILE: head.network.state_dict(), BACKBONE_FILE: head.tuned}
    files = {
        name: safetensors.torch.save({key: value.cpu() for key, value in each.items()})
        for name, each in weights.items()
    }
    files |= history_files(head.history, CURVES)
    for name, content in files.items():
        draft.write(name, content)
    publish_sealed(draft, FORMAT_VERSION, fields, list(files), outdated=owned_files(folder, CALIBRATION_FILE))
    facts = {
        "backbone": head.source["id"],
        "revision": head.source["revision"],
        "temperatures": head.training.temperatures,
    }
    contents = "This holds the backbone's layers that training changed, and the names of the groups that it saw."
    write_card(folder, "A Laya head", facts, "heads.load", contents)
    head.location = str(folder)


def load(location: Location | Head, *, backbone: Location | None = None, **options: Any) -> Head:
    """Open a head of ours, or a published Laya Vision checkpoint, with any temperatures that `calibrate` left there.

    `backbone` says where the base model is, if it has moved. The options are `device` and `dtype`.
    """
    if isinstance(location, Head):
        return location
    folder = Folder.at(location)
    if sealed := Sealed.find(folder, HEAD_FILE, FORMAT_VERSION):
        head = _read(sealed, backbone, options)
    elif folder.has(CONFIG_FILE):
        head = load_published(folder, backbone, options)
    else:
        raise ActcacheError(f"{folder} is not a head: it has no {HEAD_FILE}; make one with `actcache laya train`")
    head.location = str(folder)
    if calibration := Sealed.find(folder, CALIBRATION_FILE, FORMAT_VERSION):
        fields = calibration.fields
        if fields["head"] != fingerprint(head):
            raise ActcacheError(f"{folder}/{CALIBRATION_FILE} is another head's; remove it, or calibrate again")
        head.training = Training.from_json(fields["training"], calibration.version)
    return head


def fingerprint(head: Head) -> str:
    scorer = head.network.scorer[-1].weight
    return digest_json(scorer.tolist())  # type: ignore[operator]


def _read(sealed: Sealed, moved: Location | None, options: dict[str, Any]) -> Head:
    source, settings = dict(sealed.fields["backbone"]), HeadSettings(**sealed.fields["settings"])
    name = os.fspath(moved or source["id"])
    loading = ModelSettings(None if moved else source["revision"], processor=source.pop("processor"), **options)
    backbone = load_backbone(name, loading, settings.image_size)
    if not backbone.identify().has_weights(source["weights"], source.get("unordered_weights")):
        raise ActcacheError(f"{name} does not have the weights that {sealed.folder} was trained on; pass --backbone")
    head = Head(backbone, settings)
    head.network.load_state_dict(safetensors.torch.load(sealed.read(NETWORK_FILE)))
    head.source, head.tuned = source, safetensors.torch.load(sealed.read(BACKBONE_FILE))
    with torch.no_grad():
        for key, value in head.tuned.items():
            backbone.module.get_parameter(key).copy_(value)
    head.training = Training.from_json(sealed.fields["training"], sealed.version)
    head.history = [json.loads(line) for line in sealed.read(HISTORY_FILE).splitlines()]
    return head
