"""Write a tuned lens in the formats of VLM-MCQA and of the tuned-lens package."""

import hashlib
import io
import json
from collections.abc import Iterator
from typing import Any

import torch

from actcache.lenses.files import FORMAT_VERSION, LENS_FILE, describe
from actcache.lenses.lens import Lens
from actcache.lenses.loading import load
from actcache.lenses.settings import FORMATS
from actcache.lenses.tuned import sgd
from actcache.lenses.tuned.foreign import (
    CONFIG_FILE,
    PARAMS_FILE,
    PROVENANCE_FILE,
    STAGE_FILE,
    SUMMARY_FILE,
    unembed_hash,
)
from actcache.lenses.tuned.lens import Translator, TunedLens
from actcache.runtime.errors import ActcacheError, require_choice
from actcache.runtime.folders import Folder, Location
from actcache.runtime.sealed import Sealed
from actcache.runtime.stages import format_stages

Files = Iterator[tuple[str, bytes]]


def export(lens: Lens | Location, out: Location, *, format: str, overwrite: bool = False) -> None:
    """Write a lens's translators for another tool. `format` is "vlm-mcqa" or "tuned-lens"."""
    require_choice("format", format, FORMATS)
    lens, folder = lens if isinstance(lens, Lens) else load(lens), Folder.at(out)
    if not isinstance(lens, TunedLens):
        raise ActcacheError(f"a {lens.name} has no translators to export")
    if format == "tuned-lens" and len(lens.stages) != lens.model.layers:
        raise ActcacheError(f"the tuned-lens format needs every stage, and this lens has {format_stages(lens.stages)}")
    if folder.has(LENS_FILE) or (folder.has(CONFIG_FILE) and not folder.has(PARAMS_FILE)):
        raise ActcacheError(f"{folder} holds a lens or a model; give the export a folder of its own")
    ours = (PROVENANCE_FILE, SUMMARY_FILE, CONFIG_FILE, PARAMS_FILE)
    for name in folder.names():
        if name in ours or STAGE_FILE.fullmatch(name):  # A stage left from another export would load as this one's.
            folder.require_vacant(name, overwrite)
            folder.remove(name)
    files = _vlm_mcqa(lens) if format == "vlm-mcqa" else _tuned_lens(lens)
    Sealed.write(folder, PROVENANCE_FILE, FORMAT_VERSION, describe(lens), files)


def _vlm_mcqa(lens: TunedLens) -> Files:
    fit, listed = lens.fit, []
    summaries = {row["stage"]: row for row in fit.get("stages", [])}
    for stage in lens.stages:
        summary = summaries.get(stage, {"stage": stage}) | {
            name: fit.get(name) for name in ("train_tokens", "val_tokens")
        }
        entries = (entry for entry in lens.history if entry["stage"] == stage)
        history = [{name: entry[name] for name in ("step", "val_kl", "val_top1", "lr")} for entry in entries]
        content = _pickle({"state": _state(lens, stage), "summary": summary | {"history": history}})
        listed.append(summary | {"sha256": hashlib.sha256(content).hexdigest()})
        yield f"translator_stage_{stage:02}.pt", content
    config = {name: fit.get(name) for name in ("steps", "tokens_per_step", "seed")} | {"selection": "best_val_kl"}
    config |= sgd.PUBLISHED_CONFIG if fit.get("recipe") == "sgd" else {"optimizer": "natural_gradient"}
    config["notes"] = f"actcache, {fit.get('recipe', 'no')} recipe"
    whole = {"model_key": lens.model.name, "pilot": False, "stages": listed, "train_config": config, "wandb_url": None}
    yield SUMMARY_FILE, json.dumps(whole, indent=2, sort_keys=True).encode()


def _tuned_lens(lens: TunedLens) -> Files:
    params = {f"{stage}.{name}": tensor for stage in lens.stages for name, tensor in _state(lens, stage).items()}
    yield PARAMS_FILE, _pickle(params)
    config = {
        "base_model_name_or_path": lens.model.name,
        "d_model": lens.model.width,
        "num_hidden_layers": lens.model.layers,
        "bias": True,
        "base_model_revision": lens.model.revision,
        "unembed_hash": unembed_hash(lens.readout),
        "lens_type": "linear_tuned_lens",
    }
    yield CONFIG_FILE, json.dumps(config).encode()


def _state(lens: TunedLens, stage: int) -> dict[str, torch.Tensor]:
    translator = lens.translators[stage] or Translator.zero(lens.model.width)
    return {name: tensor.contiguous() for name, tensor in translator._asdict().items()}


def _pickle(payload: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(payload, buffer)
    return buffer.getvalue()
