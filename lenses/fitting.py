"""Fit a tuned lens from a cache: split the groups, run a recipe over the stages, and keep what is finished."""

import json
from dataclasses import asdict, replace
from typing import Any

import safetensors.torch
import torch

import actcache
from actcache.lenses.exposure import Exposure, split_cache
from actcache.lenses.fast import FastRecipe
from actcache.lenses.files import from_tensors, require_room, to_tensors
from actcache.lenses.settings import FitSettings
from actcache.lenses.sgd import SgdRecipe
from actcache.lenses.training import VALIDATION_TOKENS, Fitted, Validation, subsample
from actcache.lenses.tuned import TunedLens
from actcache.lenses.vocabulary import Vocabulary
from actcache.runtime.devices import choose_device
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.hashes import digest, digest_json
from actcache.runtime.progress import progress
from actcache.runtime.stages import choose_stages
from actcache.store.cache import Cache

UNFINISHED = "unfinished"


@torch.no_grad()
def fit_tuned(
    cache: Cache | Location, out: Location | None = None, *, overwrite: bool = False, **options: Any
) -> TunedLens:
    """Fit a translator for each stage. The options are the fields of `FitSettings`.

    With `out`, the lens is saved there, and a fit that was interrupted goes on from its finished stages.
    """
    cache, settings = actcache.open(cache), FitSettings(**options)
    stages = [
        stage for stage in choose_stages(settings.stages, cache.stages, str(cache.folder)) if stage != cache.final_stage
    ]
    if not stages:
        raise ActcacheError(f"stage {cache.final_stage} is the final one and needs no lens; fit an earlier stage")
    if out is not None:
        require_room(Folder.at(out), overwrite)
    cache.mention_if_unfinished()
    split = split_cache(cache, settings.seed)
    held_out = subsample(cache.take(cache.in_groups(split.validation)), VALIDATION_TOKENS, settings.seed)
    validation = Validation(held_out, Vocabulary.of(cache.readout, choose_device(settings.device)))
    training = cache.take(cache.in_groups(split.training))
    recipe = (FastRecipe if settings.recipe == "fast" else SgdRecipe)(training, validation, settings)

    shelf = None if out is None else Folder.at(out) / UNFINISHED / _job_name(cache, settings)
    done = {stage: _unshelve(shelf, stage) for stage in stages if shelf and shelf.has(f"{stage}.json")}
    left = [stage for stage in stages if stage not in done]
    rounds = -(-len(left) // recipe.stages_at_once)
    with progress("fit", len(left) * recipe.steps, "stage steps") as advance:
        for together in (left[first::rounds] for first in range(rounds)):
            for stage, fitted in zip(together, recipe.fit(together, advance), strict=True):
                done[stage] = fitted
                if shelf:
                    _shelve(shelf, stage, fitted)

    fit = {
        "recipe": settings.recipe,
        "seed": settings.seed,
        "steps": recipe.steps,
        "tokens_per_step": recipe.size,
        "train_tokens": len(recipe.training),
        "val_tokens": len(held_out),
        "stages": [done[stage].summary for stage in stages],
    }
    translators = {stage: done[stage].translator for stage in stages}
    history = [entry for stage in stages for entry in done[stage].history]
    seen = Exposure.of(cache, split)
    lens = TunedLens(cache.header.model, cache.readout, cache.tokenizer, translators, seen, fit, history)
    if out is not None:
        lens.save(out, overwrite=overwrite)
        Folder.at(out).remove(UNFINISHED)
    return lens


def _job_name(cache: Cache, settings: FitSettings) -> str:
    """Differs for any two fits whose translators for one stage could differ."""
    examples = digest("".join(cache.contents.examples["digest"].to_pylist()).encode(), cache.rows.tobytes())
    options = asdict(replace(settings, stages=None, device=None))
    return digest_json([actcache.__version__, cache.header.fingerprint, examples, options])


def _shelve(shelf: Folder, stage: int, fitted: Fitted) -> None:
    shelf.write(f"{stage}.safetensors", safetensors.torch.save(to_tensors({stage: fitted.translator})))
    shelf.write(f"{stage}.json", json.dumps([fitted.summary, fitted.history]).encode())


def _unshelve(shelf: Folder, stage: int) -> Fitted:
    translators = from_tensors(safetensors.torch.load(shelf.read(f"{stage}.safetensors")), [stage])
    return Fitted(translators[stage], *shelf.read_json(f"{stage}.json"))
