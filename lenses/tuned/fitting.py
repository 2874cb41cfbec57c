"""Fit a tuned lens from a cache: split the groups, run a recipe over the stages, and keep what is finished."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch

import actcache
from actcache.lenses.exposure import Exposure, split_cache
from actcache.lenses.files import require_room
from actcache.lenses.settings import FitSettings
from actcache.lenses.tuned.fast import FastRecipe
from actcache.lenses.tuned.lens import TunedLens, from_bytes, to_bytes
from actcache.lenses.tuned.sgd import SgdRecipe
from actcache.lenses.tuned.training import VALIDATION_TOKENS, Fitted, Validation, subsample
from actcache.lenses.tuned.vocabulary import Vocabulary
from actcache.runtime.devices import choose_device
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.hashes import digest, digest_json
from actcache.runtime.history import Entry, tracking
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
    cache.require_stage(cache.final_stage)
    if out is not None:
        require_room(Folder.at(out), overwrite)
    cache.mention_if_unfinished()
    split, usable = split_cache(cache, settings.seed), settings.all_positions | cache.tokens["trainable"].to_numpy()
    training, held_out = (cache.take(usable & cache.in_groups(groups)) for groups in (split.training, split.validation))
    if not (len(training) and len(held_out)):
        raise ActcacheError(
            "the position rule leaves nothing to fit on: it keeps a multiple-choice prompt's labels and answer "
            "position out of training; extract with --positions text, or pass --all-positions"
        )
    held_out = subsample(held_out, VALIDATION_TOKENS, settings.seed)
    validation = Validation(held_out, Vocabulary.of(cache.readout, choose_device(settings.device)))
    recipe = (FastRecipe if settings.recipe == "fast" else SgdRecipe)(training, validation, settings)
    fit = {
        "recipe": settings.recipe,
        "seed": settings.seed,
        "steps": recipe.steps,
        "tokens_per_step": recipe.size,
        "train_tokens": len(recipe.training),
        "val_tokens": len(held_out),
        "tokens_held_back": int((~usable).sum()),
    }
    shelf = None if out is None else Folder.at(out) / UNFINISHED / _job_name(cache, settings)
    with tracking(settings.wandb, fit | {"model": cache.header.model.name}) as log:
        done = _run(recipe, stages, shelf, log)
    lens = TunedLens.on(
        cache,
        "tuned lens",
        {stage: done[stage].translator for stage in stages},
        seen=Exposure.of(cache, split),
        fit=fit | {"stages": [done[stage].summary for stage in stages]},
        history=[entry for stage in stages for entry in done[stage].history],
    )
    if out is not None:
        lens.save(out, overwrite=overwrite)
        Folder.at(out).remove(UNFINISHED)
    return lens


def _run(
    recipe: FastRecipe | SgdRecipe, stages: list[int], shelf: Folder | None, log: Callable[[Entry], None]
) -> dict[int, Fitted]:
    done = {stage: _unshelve(shelf, stage) for stage in stages if shelf and shelf.has(f"{stage}.json")}
    left = [stage for stage in stages if stage not in done]
    rounds = -(-len(left) // recipe.stages_at_once)
    with progress("fit", len(left) * recipe.steps, "stage steps") as advance:
        for together in (left[first::rounds] for first in range(rounds)):
            start = time.monotonic()
            results = recipe.fit(together, advance)
            peak = torch.cuda.max_memory_allocated(recipe.device) / 2**30 if recipe.device.type == "cuda" else None
            cost = {"seconds": (time.monotonic() - start) / len(together), "peak_gpu_gib": peak}
            for stage, fitted in zip(together, results, strict=True):
                done[stage] = fitted._replace(summary=fitted.summary | cost)
                if shelf:
                    _shelve(shelf, stage, done[stage])
                for entry in fitted.history:
                    log(entry)
    return done


def _job_name(cache: Cache, settings: FitSettings) -> str:
    """Differs for any two fits whose translators for one stage could differ."""
    examples = digest("".join(cache.contents.examples["digest"].to_pylist()).encode(), cache.rows.tobytes())
    options = asdict(replace(settings, stages=None, device=None, wandb=False))
    return digest_json([actcache.__version__, cache.header.fingerprint, examples, options])


def _shelve(shelf: Folder, stage: int, fitted: Fitted) -> None:
    shelf.write(f"{stage}.safetensors", to_bytes({stage: fitted.translator}))
    shelf.write(f"{stage}.json", json.dumps([fitted.summary, fitted.history]).encode())


def _unshelve(shelf: Folder, stage: int) -> Fitted:
    translators = from_bytes(shelf.read(f"{stage}.safetensors"), [stage])
    return Fitted(translators[stage], *shelf.read_json(f"{stage}.json"))
