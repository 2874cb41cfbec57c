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
from actcache.lenses.tuned.lens import TunedLens
from actcache.lenses.tuned.settings import FORMATS
from actcache.lenses.tuned.translators import Translator
from actcache.runtime.errors import ActcacheError, require_choice
from actcache.runtime.folders import Location
from actcache.runtime.options import checks_options
from actcache.runtime.outputs import Output
from actcache.runtime.stages import format_stages
from actcache.stats.seen import PREFIXES_FILE

Files = Iterator[tuple[str, bytes]]


@checks_options
def export(lens: Lens | Location, out: Location, *, format: str, overwrite: bool = False) -> None:
    """Write a tuned lens's translators for another tool. `load` reads them back, and remembers what the fit has seen.

    Args:
        lens: A tuned lens, or its path or URL.
        out: A folder for the files.
        format: "vlm-mcqa", or "tuned-lens" for the package of that name, which needs a translator for every stage.
        overwrite: Replace an export that actcache wrote there.

    Example:
        >>> actcache.lenses.export("runs/lens", "runs/exported", format="tuned-lens")
    """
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
    files = _vlm_mcqa_files(lens) if format == "vlm-mcqa" else _tuned_lens_files(lens)
    for name, content in files:
        draft.write(name, content)
    publish_described(lens, draft, list(draft.digests), {"softcap": lens.readout.softcap})


def _vlm_mcqa_files(lens: TunedLens) -> Files:
    summaries = {row["stage"]: row for row in lens.fit.get("stages", [])}
    sizes = {name: lens.fit.get(name) for name in ("train_tokens", "val_tokens")}
    listed = []
    for stage in lens.stages:
        summary = summaries.get(stage, {"stage": stage}) | sizes
        entries = (entry for entry in lens.history if entry["stage"] == stage)
        history = [{name: entry[name] for name in ("step", "val_kl", "val_top1", "lr")} for entry in entries]
        content = _pickle({"state": _state_dict(lens, stage), "summary": summary | {"history": history}})
        listed.append(summary | {"sha256": hashlib.sha256(content).hexdigest()})
        yield f"translator_stage_{stage:02}.pt", content
    whole = {
        "model_key": lens.model.name,
        "pilot": False,
        "stages": listed,
        "train_config": _train_config(lens.fit),
        "wandb_url": None,
    }
    yield SUMMARY_FILE, json.dumps(whole, indent=2, sort_keys=True).encode()


def _train_config(fit: dict[str, Any]) -> dict[str, Any]:
    config = {name: fit.get(name) for name in ("steps", "tokens_per_step", "seed")}
    config["selection"] = "best_val_kl"
    if fit.get("recipe") == "sgd":
        config |= sgd.PUBLISHED_CONFIG
    else:
        config["optimizer"] = "natural_gradient"
    config["notes"] = f"actcache, {fit.get('recipe', 'no')} recipe"
    return config


def _tuned_lens_files(lens: TunedLens) -> Files:
    params = {f"{stage}.{name}": tensor for stage in lens.stages for name, tensor in _state_dict(lens, stage).items()}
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


def _state_dict(lens: TunedLens, stage: int) -> dict[str, torch.Tensor]:
    translator = lens.translators[stage] or Translator.zero(lens.model.width)
    return {name: tensor.contiguous() for name, tensor in translator._asdict().items()}


def _pickle(payload: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(payload, buffer)
    return buffer.getvalue()
