"""Read the affine lenses of other tools: VLM-MCQA, the tuned-lens package, and the Jacobian lens.

Their files hold translators alone, so a cache of the model lends its readout. They are opened with
`weights_only`, which runs no code.
"""

import hashlib
import io
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actcache.lenses.files import FORMAT_VERSION, read_description
from actcache.lenses.tuned.lens import Translator, Translators, TunedLens
from actcache.runtime.drafts import finish_publishing
from actcache.runtime.errors import ActcacheError, DamageError, first_line
from actcache.runtime.folders import Folder, Location
from actcache.runtime.progress import notify
from actcache.runtime.records import Sealed
from actcache.store.cache import Cache, open
from actcache.store.readout import Readout

STAGE_FILE = re.compile(r"translator_stage_(\d+)\.pt")
SUMMARY_FILE = "train_summary.json"
PARAMS_FILE, CONFIG_FILE = "params.pt", "config.json"
JACOBIAN_FILE = "lens.pt"
PROVENANCE_FILE = "actcache.json"
"""Beside an export: the model's identity and what the fit has seen, which those formats have no place for."""
# Where a run of VLM-MCQA records the final softcap that it chose, beside its folder of translators.
RUN_MANIFESTS = ("cache/cache_manifest.json", "calibration/calibration.json", "eval/calibration.json")
# Its published run of this model chose none, under a transformers that applied none.
PUBLISHED_SOFTCAPS = {"paligemma2_10b_mix": 0.0}
Reader = Callable[[Folder, Cache], Translators]


def read_foreign(folder: Folder, readout: Cache | Location | None) -> TunedLens | None:
    finish_publishing(folder, PROVENANCE_FILE)
    read = _find_reader(folder)
    if read is None:
        return None
    if readout is None:
        raise ActcacheError(f"{folder} holds translators without a readout; pass readout=CACHE, of their model")
    return read(open(readout))


def _find_reader(folder: Folder) -> Callable[[Cache], TunedLens] | None:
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
    provenance = Sealed.find(folder, PROVENANCE_FILE, FORMAT_VERSION) if name == "tuned lens" else None
    if provenance:
        lens = TunedLens.on(cache, translators=translators, **read_description(provenance))
        lens.stages_in(cache)
        return _with_softcap(lens, provenance.fields.get("softcap"), folder)
    notify(f"{folder} records neither its model's weights nor its training data; taking it to be for {model.name}")
    lens = TunedLens.on(cache, name, translators)
    return _with_softcap(lens, _fitted_softcap(folder), folder) if reader is _vlm_mcqa else lens


def _fitted_softcap(translators: Folder) -> float | None:
    """The softcap that a run of VLM-MCQA fitted with: 0 for none, and None if its files do not say."""
    runs = [translators, translators.parent] if translators.name == "translators" else [translators]
    for run, name in product(runs, RUN_MANIFESTS):
        if run.has(name):
            try:
                return float(run.read_json(name)["softcap"] or 0)
            except (ValueError, KeyError, TypeError):
                raise ActcacheError(f"{run}/{name} does not give the `softcap` of a run of VLM-MCQA") from None
    summary = translators.read_json(SUMMARY_FILE) if translators.has(SUMMARY_FILE) else {}
    return PUBLISHED_SOFTCAPS.get(summary.get("model_key", ""))


def _with_softcap(lens: TunedLens, softcap: float | None, folder: Folder) -> TunedLens:
    if softcap is None or softcap == lens.readout.softcap:
        return lens
    cap = f"a softcap of {softcap:g}" if softcap else "no softcap"
    notify(f"{folder} was fitted with {cap}, unlike this model's readout; it and the final stage are read that way")
    return replace(lens, readout=replace(lens.readout, softcap=softcap))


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
