"""Read the affine lenses of other tools: VLM-MCQA, the tuned-lens package, and the Jacobian lens.

Their files hold translators alone, so a cache of the model lends its readout. They are opened with
`weights_only`, which runs no code.
"""

import hashlib
import io
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actcache.lenses.files import FORMAT_VERSION, described
from actcache.lenses.tuned.lens import Translator, Translators, TunedLens
from actcache.runtime.errors import ActcacheError, DamageError, first_line
from actcache.runtime.folders import Folder
from actcache.runtime.progress import notify
from actcache.runtime.sealed import Sealed
from actcache.store.cache import Cache
from actcache.store.readout import Readout

STAGE_FILE = re.compile(r"translator_stage_(\d+)\.pt")
SUMMARY_FILE = "train_summary.json"
PARAMS_FILE, CONFIG_FILE = "params.pt", "config.json"
JACOBIAN_FILE = "lens.pt"
PROVENANCE_FILE = "actcache.json"
"""Beside an export: the model's identity and what the fit has seen, which those formats have no place for."""
Reader = Callable[[Folder, Cache], Translators]


def find_reader(folder: Folder) -> Callable[[Cache], TunedLens] | None:
    if folder.is_file():
        folder, name = folder.parent, folder.name
        if name.endswith(".pt") and name != PARAMS_FILE and not STAGE_FILE.fullmatch(name):
            return partial(_assemble, "Jacobian lens", partial(_jacobians, name=name), folder)
    for place in (folder, folder / "translators"):
        if any(map(STAGE_FILE.fullmatch, place.names())):
            return partial(_assemble, "tuned lens", _vlm_mcqa, place)
    if folder.has(PARAMS_FILE):
        return partial(_assemble, "tuned lens", _tuned_lens, folder)
    return partial(_assemble, "Jacobian lens", _jacobians, folder) if folder.has(JACOBIAN_FILE) else None


def unembed_hash(readout: Readout) -> str:
    """As the tuned-lens package computes it: of the matrix's corners, printed to one decimal."""
    return hashlib.sha256(np.array_str(readout.weight.float().numpy(), precision=1).encode()).hexdigest()


def _assemble(name: str, reader: Reader, folder: Folder, cache: Cache) -> TunedLens:
    try:
        translators: dict[int, Any] = reader(folder, cache)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise ActcacheError(f"{folder} does not hold a {name} in a known layout: {error!r:.200}") from None
    model = cache.header.model
    for stage, (weight, bias) in translators.items():
        if stage >= model.layers or (*weight.shape, *bias.shape) != (model.width,) * 3:
            raise ActcacheError(
                f"{folder} has a translator of shape {tuple(weight.shape)} for stage {stage}, "
                f"but {model.name} has {model.layers} layers of width {model.width}"
            )
        if not (weight.isfinite().all() and bias.isfinite().all()):
            raise ActcacheError(f"{folder}: the translator of stage {stage} is not finite")
    if name == "tuned lens" and folder.has(PROVENANCE_FILE):
        ours = described(Sealed.open(folder, PROVENANCE_FILE, FORMAT_VERSION).fields)
        lens = TunedLens.on(cache, translators=translators, **ours)
        lens.stages_in(cache)
        return lens
    notify(f"{folder} records neither its model's weights nor its training data; taking it to be for {model.name}")
    return TunedLens.on(cache, name, translators)


def _vlm_mcqa(folder: Folder, cache: Cache) -> Translators:
    files = {int(match[1]): match[0] for match in map(STAGE_FILE.fullmatch, folder.names()) if match}
    summary = folder.read_json(SUMMARY_FILE) if folder.has(SUMMARY_FILE) else {"stages": []}
    listed = summary["stages"]
    hashes = {row["stage"]: row.get("sha256") for row in (listed.values() if isinstance(listed, dict) else listed)}
    if key := summary.get("model_key"):  # A nickname, which cannot be matched to a model's name.
        notify(f"{folder} is for the model that it calls {key}")
    states = {stage: _unpickle(folder, name, hashes.get(stage))["state"] for stage, name in files.items()}
    return {stage: _translator(state["weight"], state["bias"]) for stage, state in states.items()}


def _tuned_lens(folder: Folder, cache: Cache) -> Translators:
    config, model = folder.read_json(CONFIG_FILE), cache.header.model
    theirs, layers = config["base_model_name_or_path"], config["num_hidden_layers"]
    same_name = len({name.rstrip("/").rpartition("/")[2].lower() for name in (theirs, model.name)}) == 1
    if layers != model.layers or not (same_name or config.get("unembed_hash") == unembed_hash(cache.readout)):
        raise ActcacheError(f"{folder}/{CONFIG_FILE} is for {theirs} ({layers} layers), and the cache is of {model}")
    params = _unpickle(folder, PARAMS_FILE)
    return {stage: _translator(params[f"{stage}.weight"], params.get(f"{stage}.bias")) for stage in range(layers)}


def _jacobians(folder: Folder, cache: Cache, name: str = JACOBIAN_FILE) -> Translators:
    """`J[i]` reads the output of layer i, which is stage i + 1, as `h J'` (Gurnee et al., 2026, arXiv:2607.15495)."""
    payload = _unpickle(folder, name)
    matrices = payload["J"]
    layers = matrices.items() if isinstance(matrices, dict) else zip(payload["source_layers"], matrices, strict=True)
    return {
        int(layer) + 1: _translator(matrix.float() - torch.eye(*matrix.shape), None)
        for layer, matrix in layers
        if int(layer) + 1 != cache.final_stage
    }


def _translator(weight: Tensor, bias: Tensor | None) -> Translator:
    return Translator(weight.detach().float(), torch.zeros(len(weight)) if bias is None else bias.detach().float())


def _unpickle(folder: Folder, name: str, sha256: str | None = None) -> Any:
    content = folder.read(name)
    if sha256 and hashlib.sha256(content).hexdigest() != sha256:
        raise DamageError(f"{folder}/{name} does not have the SHA-256 that {SUMMARY_FILE} lists", "download it again")
    try:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # A torn archive fails in many ways.
        raise ActcacheError(f"cannot read {folder}/{name} as plain tensors: {first_line(error):.100}") from None
