"""A head on disk: its own weights, the backbone's that training changed, and the name of the rest.

head.json              the checksummed record: backbone, settings, temperatures and seen data
network.safetensors    the head's weights
backbone.safetensors   the backbone's parameters that training changed
history.jsonl, .png    the training history
calibration.json       if `calibrate` has run: a record whose temperatures and seen data replace those above
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import safetensors.torch
from torch import Tensor

from actcache.heads.fitted import Training
from actcache.heads.network import Network
from actcache.heads.settings import HeadSettings
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.hashes import digest_json
from actcache.runtime.outputs import MARKERS, Draft, Output, owned_files
from actcache.runtime.records import Sealed, publish_sealed
from actcache.runtime.reports.cards import write_card
from actcache.runtime.reports.history import HISTORY_FIGURE, HISTORY_FILE, history_files

FORMAT_VERSION = 2
HEAD_FILE = MARKERS["head"]
NETWORK_FILE = "network.safetensors"
BACKBONE_FILE = "backbone.safetensors"
CALIBRATION_FILE = "calibration.json"
CURVES = {"train_ce": "training cross-entropy", "val_nll": "validation NLL", "val_accuracy": "validation accuracy"}


def claim_head(location: Location, overwrite: bool, inputs: Iterable[Any] = ()) -> Output:
    """Check, before the work begins, that a head may be written there."""
    names = [NETWORK_FILE, BACKBONE_FILE, HISTORY_FILE, HISTORY_FIGURE]
    output = Output.claim(location, HEAD_FILE, names, overwrite=overwrite, inputs=inputs)
    if not owned_files(output.folder, CALIBRATION_FILE):  # A user's file of that name would be read as the head's.
        output.require_free([CALIBRATION_FILE])
    return output


@dataclass(frozen=True)
class StoredHead:
    """What a head's files hold. Reading them needs no model."""

    source: dict[str, Any]
    """The backbone's `id` and `revision`, and the digests of its weights."""
    processor: Any
    settings: HeadSettings
    training: Training
    network_weights: dict[str, Tensor]
    backbone_weights: dict[str, Tensor]
    history: list[dict[str, Any]]

    @classmethod
    def find(cls, folder: Folder) -> "StoredHead | None":
        """None if the folder has no head of actcache's."""
        record = Sealed.find(folder, HEAD_FILE, FORMAT_VERSION)
        if record is None:
            return None
        source = dict(record.fields["backbone"])
        processor = source.pop("processor")
        return cls(
            source=source,
            processor=processor,
            settings=HeadSettings(**record.fields["settings"]),
            training=Training.from_json(record.fields["training"], record.version),
            network_weights=safetensors.torch.load(record.read(NETWORK_FILE)),
            backbone_weights=safetensors.torch.load(record.read(BACKBONE_FILE)),
            history=[json.loads(line) for line in record.read(HISTORY_FILE).splitlines()],
        )

    def publish(self, draft: Draft) -> None:
        """Make this the result in the draft's folder. An earlier head's calibration goes with that head."""
        folder = draft.output.folder
        files = {NETWORK_FILE: _to_bytes(self.network_weights), BACKBONE_FILE: _to_bytes(self.backbone_weights)}
        files |= history_files(self.history, CURVES)
        for name, content in files.items():
            draft.write(name, content)
        fields = {
            "backbone": self.source | {"processor": self.processor},
            "settings": asdict(self.settings),
            "training": self.training.to_json(),
        }
        publish_sealed(draft, FORMAT_VERSION, fields, list(files), outdated=owned_files(folder, CALIBRATION_FILE))
        facts = {
            "backbone": self.source["id"],
            "revision": self.source["revision"],
            "temperatures": self.training.temperatures,
        }
        contents = "This holds the backbone's layers that training changed, and the names of the groups that it saw."
        write_card(folder, "A Laya head", facts, "heads.load", contents)


def write_calibration(output: Output, network: Network, training: Training, report: dict[str, Any]) -> None:
    fields = report | {"head": _fingerprint(network), "training": training.to_json()}
    publish_sealed(output.draft(), FORMAT_VERSION, fields, [])


def read_calibration(folder: Folder, network: Network) -> Training | None:
    """What `calibrate` left in the folder for this network, if anything."""
    record = Sealed.find(folder, CALIBRATION_FILE, FORMAT_VERSION)
    if record is None:
        return None
    if record.fields["head"] != _fingerprint(network):
        raise ActcacheError(f"{folder}/{CALIBRATION_FILE} is another head's; remove it, or calibrate again")
    return Training.from_json(record.fields["training"], record.version)


def _fingerprint(network: Network) -> str:
    """A digest of the scorer's last weights, which tell one training from another."""
    last_layer: Any = network.scorer[-1]
    return digest_json(last_layer.weight.tolist())


def _to_bytes(weights: dict[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: value.cpu() for name, value in weights.items()})
