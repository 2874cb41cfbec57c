"""Fit a tuned lens from a cache: split the groups, run a recipe over the stages, and keep what is finished."""

import time
from collections.abc import Callable
from dataclasses import asdict, replace

import torch

from actcache.lenses.files import claim_lens
from actcache.lenses.held_out import distinct_states, seen_by_fit, split_cache, validation_rows
from actcache.lenses.resuming import job_name
from actcache.lenses.tuned.fast import FastRecipe
from actcache.lenses.tuned.lens import FILES, TunedLens
from actcache.lenses.tuned.resuming import Checkpoints
from actcache.lenses.tuned.settings import FitSettings
from actcache.lenses.tuned.sgd import SgdRecipe
from actcache.lenses.tuned.training import VALIDATION_TOKENS, Fitted, Validation, subsample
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
    cache.choose_stage(cache.final_stage)
    draft = None
    if out is not None:
        options = asdict(replace(settings, stages=None, device=None, wandb=False))
        draft = claim_lens(out, FILES, overwrite, [cache.folder]).draft(job_name(cache, options))
    cache.mention_if_unfinished()
    split = split_cache(cache, settings.seed, settings.split_by_group)
    usable = settings.all_positions | cache.tokens["trainable"].to_numpy()
    training = distinct_states(cache.take(usable & cache.in_groups(split.training)))
    held_out = cache.take(usable & validation_rows(cache, split))
    if not len(held_out) and (usable & cache.in_groups(split.validation)).any():
        raise ActcacheError("every state of the validation groups is also a training state; add more varied examples")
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
    with together(out is not None) as ranks:
        with tracking(settings.wandb and ranks.is_first, fit | {"model": cache.header.model.name}) as log:
            done = _run(recipe, stages, Checkpoints(draft, ranks), log)
        lens = TunedLens.on(
            cache,
            "tuned lens",
            {stage: done[stage].translator for stage in stages},
            seen=seen_by_fit(cache, split),
            fit=fit | {"stages": [done[stage].summary for stage in stages]},
            history=[entry for stage in stages for entry in done[stage].history],
        )
        ranks.gather()  # All have read the checkpoints.
        if draft and ranks.is_first:
            lens.publish(draft)
    return lens


def _run(
    recipe: FastRecipe | SgdRecipe, stages: list[int], checkpoints: Checkpoints, log: Callable[[Entry], None]
) -> dict[int, Fitted]:
    left, done = [stage for stage in checkpoints.ranks.share(stages) if not checkpoints.has(stage)], {}
    if any(checkpoints.ranks.gather(left)) and isinstance(recipe, SgdRecipe):
        recipe.consult_teacher(checkpoints.divide)
    rounds = -(-len(left) // recipe.stages_at_once)
    with progress("fit", len(left) * recipe.steps, "stage steps", checkpoints.ranks) as advance:
        for stack in (left[first::rounds] for first in range(rounds)):
            start = time.monotonic()
            results = recipe.fit(stack, advance)
            peak = torch.cuda.max_memory_allocated(recipe.device) / 2**30 if recipe.device.type == "cuda" else None
            cost = {"seconds": (time.monotonic() - start) / len(stack), "peak_gpu_gib": peak}
            for stage, fitted in zip(stack, results, strict=True):
                done[stage] = fitted._replace(summary=fitted.summary | cost)
                checkpoints.write(stage, done[stage])
                for entry in fitted.history:
                    log(entry)
    for stage in (stage for stage in stages if stage not in done):  # Another rank's, or an earlier run's.
        done[stage] = checkpoints.read(stage)
        for entry in done[stage].history:
            log(entry)
    return done
