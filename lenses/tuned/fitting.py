"""Fit a tuned lens from a cache: split the groups, run a recipe over the stages, and keep what is finished."""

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
from actcache.lenses.tuned.lens import TunedLens
from actcache.lenses.tuned.sgd import SgdRecipe
from actcache.lenses.tuned.shelf import Shelf
from actcache.lenses.tuned.training import VALIDATION_TOKENS, Fitted, Validation, subsample
from actcache.lenses.tuned.vocabulary import Vocabulary
from actcache.runtime.devices import choose_device
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.hashes import digest, digest_json
from actcache.runtime.history import Entry, tracking
from actcache.runtime.progress import progress
from actcache.runtime.ranks import together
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
    with together(out is not None) as ranks:
        with tracking(settings.wandb and ranks.leads, fit | {"model": cache.header.model.name}) as log:
            done = _run(recipe, stages, Shelf(shelf, ranks), log)
        lens = TunedLens.on(
            cache,
            "tuned lens",
            {stage: done[stage].translator for stage in stages},
            seen=Exposure.of(cache, split),
            fit=fit | {"stages": [done[stage].summary for stage in stages]},
            history=[entry for stage in stages for entry in done[stage].history],
        )
        ranks.gather()  # All have read the shelf.
        if out is not None and ranks.leads:
            lens.save(out, overwrite=overwrite)
            Folder.at(out).remove(UNFINISHED)
    return lens


def _run(
    recipe: FastRecipe | SgdRecipe, stages: list[int], shelf: Shelf, log: Callable[[Entry], None]
) -> dict[int, Fitted]:
    left, done = [stage for stage in shelf.ranks.share(stages) if not shelf.has(stage)], {}
    if any(shelf.ranks.gather(left)) and isinstance(recipe, SgdRecipe):
        recipe.consult_teacher(shelf.divide)
    rounds = -(-len(left) // recipe.stages_at_once)
    with progress("fit", len(left) * recipe.steps, "stage steps", shelf.ranks) as advance:
        for stack in (left[first::rounds] for first in range(rounds)):
            start = time.monotonic()
            results = recipe.fit(stack, advance)
            peak = torch.cuda.max_memory_allocated(recipe.device) / 2**30 if recipe.device.type == "cuda" else None
            cost = {"seconds": (time.monotonic() - start) / len(stack), "peak_gpu_gib": peak}
            for stage, fitted in zip(stack, results, strict=True):
                done[stage] = fitted._replace(summary=fitted.summary | cost)
                shelf.put(stage, done[stage])
                for entry in fitted.history:
                    log(entry)
    for stage in (stage for stage in stages if stage not in done):  # Another rank's, or an earlier run's.
        done[stage] = shelf.take(stage)
        for entry in done[stage].history:
            log(entry)
    return done


def _job_name(cache: Cache, settings: FitSettings) -> str:
    """Differs for any two fits whose translators for one stage could differ."""
    examples = digest("".join(cache.contents.examples["digest"].to_pylist()).encode(), cache.rows.tobytes())
    options = asdict(replace(settings, stages=None, device=None, wandb=False))
    return digest_json([actcache.__version__, cache.header.fingerprint, examples, options])
