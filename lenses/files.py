"""A lens on disk. `lens.json` is written last and holds the digests of the rest, so a lens is whole or absent."""

import json
from dataclasses import asdict

import safetensors.torch
from tokenizers import Tokenizer
from torch import Tensor

from actcache.lenses.exposure import Exposure
from actcache.lenses.tuned import Translator, TunedLens
from actcache.runtime.errors import ActcacheError, DamageError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.hashes import digest, digest_json
from actcache.store.header import GROUP_FILE, READOUT_FILE, TOKENIZER_FILE, ModelIdentity
from actcache.store.readout import Readout

FORMAT_VERSION = 1
LENS_FILE = "lens.json"
TRANSLATORS_FILE = "translators.safetensors"
HISTORY_FILE = "history.jsonl"


def require_room(folder: Folder, overwrite: bool) -> None:
    folder.require_vacant(LENS_FILE, overwrite)
    if folder.has(GROUP_FILE):
        raise ActcacheError(f"{folder} is a cache; give the lens a folder of its own")
    # These are a model's file names too, and only a lens or an interrupted save of one may lose them.
    if folder.has(TOKENIZER_FILE) and not folder.has(TRANSLATORS_FILE):
        raise ActcacheError(f"{folder} holds a {TOKENIZER_FILE} that is not a lens's; choose another folder")


def save(lens: TunedLens, location: Location, overwrite: bool) -> None:
    folder = Folder.at(location)
    require_room(folder, overwrite)
    files = {
        TRANSLATORS_FILE: safetensors.torch.save(to_tensors(lens.translators)),
        READOUT_FILE: lens.readout.to_bytes(),
        TOKENIZER_FILE: lens.tokenizer.to_str().encode(),
        HISTORY_FILE: "".join(json.dumps(entry) + "\n" for entry in lens.history).encode(),
    }
    for name, content in files.items():
        folder.write(name, content)
    fields = {
        "kind": "tuned",
        "model": asdict(lens.model),
        "stages": lens.stages,
        "files": {name: digest(content) for name, content in files.items()},
        "fit": lens.fit,
        "seen": asdict(lens.seen),
    }
    folder.write_json(LENS_FILE, {"format_version": FORMAT_VERSION, "checksum": digest_json(fields), **fields})


def load(location: Location) -> TunedLens:
    """Open a saved lens, at a path or an fsspec URL."""
    folder = Folder.at(location)
    if not folder.has(LENS_FILE):
        raise ActcacheError(f"{folder} is not a lens: it has no {LENS_FILE}; make one with `actcache fit`")
    try:
        fields = dict(folder.read_json(LENS_FILE))
        version, checksum = fields.pop("format_version"), fields.pop("checksum")
    except (ValueError, KeyError, TypeError):
        raise _damaged(folder, LENS_FILE) from None
    if version != FORMAT_VERSION:
        raise ActcacheError(f"{folder} has format version {version}, not {FORMAT_VERSION}; upgrade actcache")
    if checksum != digest_json(fields):
        raise _damaged(folder, LENS_FILE)

    def read(name: str) -> bytes:
        if not folder.has(name) or digest(content := folder.read(name)) != fields["files"][name]:
            raise _damaged(folder, name)
        return content

    return TunedLens(
        ModelIdentity(**fields["model"]),
        Readout.from_bytes(read(READOUT_FILE)),
        Tokenizer.from_buffer(read(TOKENIZER_FILE)),
        from_tensors(safetensors.torch.load(read(TRANSLATORS_FILE)), fields["stages"]),
        Exposure(**fields["seen"]),
        fields["fit"],
        [json.loads(line) for line in read(HISTORY_FILE).splitlines()],
    )


def to_tensors(translators: dict[int, Translator | None]) -> dict[str, Tensor]:
    return {
        f"{stage}.{name}": tensor.contiguous()
        for stage, translator in translators.items()
        if translator is not None
        for name, tensor in translator._asdict().items()
    }


def from_tensors(tensors: dict[str, Tensor], stages: list[int]) -> dict[int, Translator | None]:
    return {
        stage: Translator(tensors[f"{stage}.weight"], tensors[f"{stage}.bias"]) if f"{stage}.bias" in tensors else None
        for stage in stages
    }


def _damaged(folder: Folder, name: str) -> DamageError:
    return DamageError(f"{folder}/{name} is missing or damaged", "copy or fit the lens again")
