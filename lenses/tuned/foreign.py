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
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from actcache.lenses.files import FORMAT_VERSION, read_description
from actcache.lenses.tuned.lens import TUNED_LENS, TunedLens
from actcache.lenses.tuned.translators import Translator
from actcache.runtime.drafts import finish_publishing
from actcache.runtime.errors import ActcacheError, DamageError, first_line
from actcache.runtime.folders import Folder, Location
from actcache.runtime.identity import ModelIdentity
from actcache.runtime.progress import notify
from actcache.runtime.records import Sealed
from actcache.store.cache import Cache, open
from actcache.store.readout import Readout

STAGE_FILE = re.compile(r"translator_stage_(\d+)\.pt")
SUMMARY_FILE = "train_summary.json"
PARAMS_FILE = "params.pt"
CONFIG_FILE = "config.json"
JACOBIAN_FILE = "lens.pt"
PROVENANCE_FILE = "actcache.json"
"""Beside an export: the model's identity and what the fit has seen, which those formats have no place for."""
# Where a run of VLM-MCQA records the final softcap that it chose, beside its folder of translators.
RUN_MANIFESTS = ("cache/cache_manifest.json", "calibration/calibration.json", "eval/calibration.json")
# Its published run of this model chose none, under a transformers that applied none.
PUBLISHED_SOFTCAPS = {"paligemma2_10b_mix": 0.0}
JACOBIAN_LENS = "Jacobian lens"


class ForeignLens(NamedTuple):
    """Another tool's lens that has been found, and not yet read."""

    name: str
    folder: Folder
    read_translators: Callable[[Folder, Cache], dict[int, Translator]]


def read_foreign(folder: Folder, readout: Cache | Location | None) -> TunedLens | None:
    """None if the folder, which may also be one file, holds no lens of these tools."""
    finish_publishing(folder, PROVENANCE_FILE)
    found = _find(folder)
    if found is None:
        return None
    if readout is None:
        raise ActcacheError(f"{folder} holds translators without a readout; pass readout=CACHE, of their model")
    return _read(found, open(readout))


def _find(folder: Folder) -> ForeignLens | None:
    if folder.is_file():
        name = folder.name
        folder = folder.parent
        if name.endswith(".pt") and name != PARAMS_FILE and not STAGE_FILE.fullmatch(name):
            return ForeignLens(JACOBIAN_LENS, folder, partial(_read_jacobians, name=name))
    for place in (folder, folder / "translators"):
        if any(map(STAGE_FILE.fullmatch, place.names())):
            return ForeignLens(TUNED_LENS, place, _read_vlm_mcqa)
    if folder.has(PARAMS_FILE):
        return ForeignLens(TUNED_LENS, folder, _read_tuned_lens)
    if folder.has(JACOBIAN_FILE):
        return ForeignLens(JACOBIAN_LENS, folder, _read_jacobians)
    return None


def unembed_hash(readout: Readout) -> str:
    """As the tuned-lens package computes it: of the matrix's corners, printed to one decimal."""
    return hashlib.sha256(np.array_str(readout.weight.float().numpy(), precision=1).encode()).hexdigest()


def _read(found: ForeignLens, cache: Cache) -> TunedLens:
    name, folder, read_translators = found
    model = cache.header.model
    try:
        translators = read_translators(folder, cache)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise ActcacheError(f"{folder} does not hold a {name} in a known layout: {error!r:.200}") from None
    _check_translators(translators, folder, model)
    provenance = Sealed.find(folder, PROVENANCE_FILE, FORMAT_VERSION) if name == TUNED_LENS else None
    if provenance:
        lens = TunedLens.from_translators(cache, translators=translators, **read_description(provenance))
        lens.stages_in(cache)  # This refuses a cache of another model.
        return _with_softcap(lens, provenance.fields.get("softcap"), folder)
    notify(f"{folder} records neither its model's weights nor its training data; taking it to be for {model.name}")
    lens = TunedLens.from_translators(cache, name=name, translators=translators)
    if read_translators is _read_vlm_mcqa:
        return _with_softcap(lens, _fitted_softcap(folder), folder)
    return lens


def _check_translators(translators: dict[int, Translator], folder: Folder, model: ModelIdentity) -> None:
    for stage, (weight, bias) in translators.items():
        if stage >= model.layers or weight.shape != (model.width, model.width) or bias.shape != (model.width,):
            raise ActcacheError(
                f"{folder} has a translator of shape {tuple(weight.shape)} for stage {stage}, "
                f"but {model.name} has {model.layers} layers of width {model.width}"
            )
        if not (weight.isfinite().all() and bias.isfinite().all()):
            raise ActcacheError(f"{folder}: the translator of stage {stage} is not finite")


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


def _read_vlm_mcqa(folder: Folder, cache: Cache) -> dict[int, Translator]:
    summary = folder.read_json(SUMMARY_FILE) if folder.has(SUMMARY_FILE) else {"stages": []}
    listed = summary["stages"]
    if isinstance(listed, dict):
        listed = listed.values()
    hashes = {row["stage"]: row.get("sha256") for row in listed}
    if nickname := summary.get("model_key"):  # It cannot be matched to a model's name.
        notify(f"{folder} is for the model that it calls {nickname}")
    translators = {}
    for name in folder.names():
        if match := STAGE_FILE.fullmatch(name):
            stage = int(match[1])
            state = _unpickle(folder, name, hashes.get(stage))["state"]
            translators[stage] = _translator(state["weight"], state["bias"])
    return translators


def _read_tuned_lens(folder: Folder, cache: Cache) -> dict[int, Translator]:
    config = folder.read_json(CONFIG_FILE)
    model = cache.header.model
    their_model = config["base_model_name_or_path"]
    layers = config["num_hidden_layers"]
    same_name = _short_name(their_model) == _short_name(model.name)
    same_model = same_name or config.get("unembed_hash") == unembed_hash(cache.readout)
    if layers != model.layers or not same_model:
        raise ActcacheError(
            f"{folder}/{CONFIG_FILE} is for {their_model} ({layers} layers), and the cache is of {model}"
        )
    params = _unpickle(folder, PARAMS_FILE)
    return {stage: _translator(params[f"{stage}.weight"], params.get(f"{stage}.bias")) for stage in range(layers)}


def _short_name(model: str) -> str:
    """A Hub id or a path, without its owner or its parent folders."""
    return model.rstrip("/").rpartition("/")[2].lower()


def _read_jacobians(folder: Folder, cache: Cache, name: str = JACOBIAN_FILE) -> dict[int, Translator]:
    """`J[i]` reads the output of layer i, which is stage i + 1, as `h J'` (Gurnee et al., 2026, arXiv:2607.15495)."""
    payload = _unpickle(folder, name)
    matrices = payload["J"]
    if not isinstance(matrices, dict):
        matrices = dict(zip(payload["source_layers"], matrices, strict=True))
    translators = {}
    for layer, matrix in matrices.items():
        stage = int(layer) + 1
        if stage != cache.final_stage:
            translators[stage] = _translator(matrix.float() - torch.eye(*matrix.shape), None)
    return translators


def _translator(weight: Tensor, bias: Tensor | None) -> Translator:
    if bias is None:
        bias = torch.zeros(len(weight))
    return Translator(weight.detach().float(), bias.detach().float())


def _unpickle(folder: Folder, name: str, sha256: str | None = None) -> Any:
    content = folder.read(name)
    if sha256 and hashlib.sha256(content).hexdigest() != sha256:
        raise DamageError(f"{folder}/{name} does not have the SHA-256 that {SUMMARY_FILE} lists", "download it again")
    try:
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # A torn archive fails in many ways.
        raise ActcacheError(f"cannot read {folder}/{name} as plain tensors: {first_line(error):.100}") from None
