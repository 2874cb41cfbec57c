"""Write a tuned lens in the formats of VLM-MCQA and of the tuned-lens package."""

import hashlib
import io
import json
from collections.abc import Iterator
from typing import Any

import torch

from actcache.lenses.files import LENS_FILE, publish_described
from actcache.lenses.lens import Lens
from actcache.lenses.loading import load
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
from actcache.lenses.tuned.settings import FORMATS
from actcache.runtime.errors import ActcacheError, require_choice
from actcache.runtime.folders import Location
from actcache.runtime.options import checks_options
from actcache.runtime.outputs import Output
from actcache.runtime.stages import format_stages
from actcache.stats.seen import PREFIXES_FILE

Files = Iterator[tuple[str, bytes]]


@checks_options
def export(lens: Lens | Location, out: Location, *, format: str, overwrite: bool = False) -> None:
    """Write a lens's translators for another tool. `format` is "vlm-mcqa" or "tuned-lens"."""
    require_choice("format", format, FORMATS)
    inputs = [lens]
    lens = lens if isinstance(lens, Lens) else load(lens)
    if not isinstance(lens, TunedLens):
        raise ActcacheError(f"a {lens.name} has no translators to export")
    if format == "tuned-lens" and len(lens.stages) != lens.model.layers:
        raise ActcacheError(f"the tuned-lens format needs every stage, and this lens has {format_stages(lens.stages)}")
    # A file of either format that stayed from something else would be loaded as this export's.
    names = [LENS_FILE, PREFIXES_FILE, SUMMARY_FILE, CONFIG_FILE, PARAMS_FILE]
    output = Output.claim(out, PROVENANCE_FILE, names, overwrite=overwrite, inputs=inputs)
    output.require_free(filter(STAGE_FILE.fullmatch, output.folder.names()))
    draft = output.draft()
    for name, content in _vlm_mcqa(lens) if format == "vlm-mcqa" else _tuned_lens(lens):
        draft.write(name, content)
    publish_described(lens, draft, list(draft.digests), {"softcap": lens.readout.softcap})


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
