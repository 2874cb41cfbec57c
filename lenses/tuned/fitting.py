"""Fit a tuned lens from a cache: split the groups, run a recipe over the stages, and keep what is finished."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace

import numpy as np
import torch

from actcache.lenses.files import claim_lens
from actcache.lenses.held_out import distinct_states, seen_by_fit, split_cache, validation_rows
from actcache.lenses.minibatches import subsample
from actcache.lenses.resuming import Checkpoints, job_name
from actcache.lenses.tuned.fast import FastRecipe
from actcache.lenses.tuned.lens import FILES, TUNED_LENS, TunedLens
from actcache.lenses.tuned.results import StageResult, checkpoint_files
from actcache.lenses.tuned.settings import FitSettings
from actcache.lenses.tuned.sgd import SgdRecipe
from actcache.lenses.tuned.validation import VALIDATION_TOKENS, Validation
from actcache.lenses.tuned.vocabulary import Vocabulary
from actcache.runtime.devices import choose_device
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Location
from actcache.runtime.options import checks_options, settings_from
from actcache.runtime.products import full_precision
from actcache.runtime.progress import progress
from actcache.runtime.ranks import together
from actcache.runtime.reports.history import Entry, tracking
from actcache.runtime.stages import StageSpec
from actcache.stats.splits import Split
from actcache.store.cache import Cache, open


@checks_options
@torch.no_grad()
@full_precision()
def fit_tuned(
    cache: Cache | Location,
    out: Location | None = None,
    *,
    recipe: str = FitSettings.recipe,
    stages: StageSpec = None,
    steps: int | None = None,
    tokens_per_step: int | None = None,
    seed: int = FitSettings.seed,
    all_positions: bool = False,
    split_by_group: bool = False,
    wandb: bool = False,
    device: str | None = None,
    overwrite: bool = False,
) -> TunedLens:
    """Fit a tuned lens: an affine translator for each stage.

    A tenth of the groups validates the fit, and another tenth is kept for `evaluate`.

    Args:
        cache: A cache, a view of one, or its path or URL.
        out: Where to save the lens. A fit that was interrupted then goes on from its finished stages.
        recipe: "fast", or "sgd", which is the published one.
        stages: As in `[20, 24]` or "20-24". By default all but the final one.
        steps: By default the recipe's own number.
        tokens_per_step: By default the recipe's own number.
        seed: Decides the split and the order of the batches.
        all_positions: Train on a multiple-choice prompt's labels and answer position too, which makes the lens a
            supervised probe.
        split_by_group: Let an image or a text be on several sides of the split, if its groups are.
        wandb: Send the history to Weights & Biases.
        device: As in "cpu" or "cuda:1". By default the best one present.
        overwrite: Replace a lens at `out`. It stays until the new one is whole.

    Example:
        >>> lens = actcache.lenses.fit_tuned("runs/cache", "runs/lens", stages="20-29")
    """
    return _fit(open(cache), out, settings_from(FitSettings, locals()), overwrite)


def _fit(cache: Cache, out: Location | None, settings: FitSettings, overwrite: bool) -> TunedLens:
    stages = [stage for stage in cache.choose_stages(settings.stages) if stage != cache.final_stage]
    if not stages:
        raise ActcacheError(f"stage {cache.final_stage} is the final one and needs no lens; fit an earlier stage")
    cache.choose_stage(cache.final_stage)  # It is the teacher, so a cache without it is refused here.
    draft = None
    if out is not None:
        # These three change no stage's result, so a run with others may go on from this one.
        options = asdict(replace(settings, stages=None, device=None, wandb=False))
        draft = claim_lens(out, FILES, overwrite, [cache.folder]).draft(job_name(cache, options))
    cache.mention_if_unfinished()
    split = split_cache(cache, settings.seed, settings.split_by_group)
    usable = settings.all_positions | cache.tokens["trainable"].to_numpy()
    training, validating = _training_and_validation(cache, split, usable)
    validation = Validation(
        cache=subsample(validating, VALIDATION_TOKENS, settings.seed),
        vocabulary=Vocabulary.of(cache.readout, choose_device(settings.device)),
    )
    recipe_class = FastRecipe if settings.recipe == "fast" else SgdRecipe
    recipe = recipe_class(training, validation, settings)
    fit = {
        "recipe": settings.recipe,
        "seed": settings.seed,
        "steps": recipe.steps,
        "tokens_per_step": recipe.tokens_per_step,
        "train_tokens": len(recipe.training),
        "image_tokens": recipe.training.tokens["role"].to_pylist().count("image"),
        "val_tokens": len(validation.cache),
        "tokens_held_back": int((~usable).sum()),
    }
    with together(out is not None) as ranks:
        with tracking(settings.wandb and ranks.is_first, fit | {"model": cache.header.model.name}) as log:
            results = _fit_stages(recipe, stages, Checkpoints(draft, ranks, checkpoint_files), log)
        lens = TunedLens.from_translators(
            cache,
            name=TUNED_LENS,
            translators={stage: results[stage].translator for stage in stages},
            seen=seen_by_fit(cache, split),
            fit=fit | {"stages": [results[stage].summary for stage in stages]},
            history=[entry for stage in stages for entry in results[stage].history],
        )
        ranks.gather()  # Publishing removes the checkpoints, so every rank must have read them.
        if draft and ranks.is_first:
            lens.publish(draft)
    return lens


def _training_and_validation(cache: Cache, split: Split, usable: np.ndarray) -> tuple[Cache, Cache]:
    """`usable` marks the rows that the position rule allows."""
    training = distinct_states(cache.take(usable & cache.in_groups(split.training)))
    validation = cache.take(usable & validation_rows(cache, split))
    if not len(validation) and (usable & cache.in_groups(split.validation)).any():
        raise ActcacheError("every state of the validation groups is also a training state; add more varied examples")
    if not (len(training) and len(validation)):
        raise ActcacheError(
            "the position rule leaves nothing to fit on: it keeps a multiple-choice prompt's labels and answer "
            "position out of training; extract with --positions text, or pass --all-positions"
        )
    return training, validation


def _fit_stages(
    recipe: FastRecipe | SgdRecipe, stages: list[int], checkpoints: Checkpoints, log: Callable[[Entry], None]
) -> dict[int, StageResult]:
    """Fit this rank's unfinished stages, and read the others from their checkpoints."""
    left = checkpoints.stages_left(stages)
    if any(checkpoints.ranks.gather(left)):
        recipe.prepare(checkpoints.map_over_ranks)
    results: dict[int, StageResult] = {}

    def keep(stage: int, result: StageResult) -> None:
        results[stage] = result
        for entry in result.history:
            log(entry)

    rounds = math.ceil(len(left) / recipe.stages_at_once)
    with progress("fit", len(left) * recipe.steps, "stage steps", checkpoints.ranks) as advance:
        for number in range(rounds):
            stack = left[number::rounds]
            start = time.monotonic()
            fitted = recipe.fit(stack, advance)
            cost = {"seconds": (time.monotonic() - start) / len(stack), "peak_gpu_gib": _peak_gib(recipe.device)}
            for stage, result in zip(stack, fitted, strict=True):
                result.summary.update(cost)
                checkpoints.write(stage, result.to_files(stage))
                keep(stage, result)
    for stage in stages:
        if stage not in results:
            keep(stage, StageResult.from_files(stage, checkpoints.read(stage)))
    return results


def _peak_gib(device: torch.device) -> float | None:
    return torch.cuda.max_memory_allocated(device) / 2**30 if device.type == "cuda" else None
