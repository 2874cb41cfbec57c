"""Fit a template lens from a cache of passages or of ordinary text, one stage at a time."""

from collections.abc import Callable, Collection
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from actcache.lenses.files import claim_lens
from actcache.lenses.held_out import seen_by_fit, split_cache, validation_rows
from actcache.lenses.loading import load
from actcache.lenses.resuming import job_name
from actcache.lenses.template.diagnostic import equal_shares, ranks
from actcache.lenses.template.labels import label_rows
from actcache.lenses.template.lens import TemplateLens, Word, file_names
from actcache.lenses.template.moments import GRAM_ROWS, Moments
from actcache.lenses.template.settings import TemplateSettings
from actcache.lenses.template.whitening import cosines_by_ridge, whiten
from actcache.runtime.devices import choose_device
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Location
from actcache.runtime.hashes import digest
from actcache.runtime.options import checks_options, settings_from
from actcache.runtime.products import full_precision
from actcache.runtime.progress import notify, progress
from actcache.runtime.ranks import together
from actcache.runtime.stages import StageSpec, choose_stages
from actcache.runtime.text.words import word_key
from actcache.runtime.threads import map_ahead
from actcache.stats.splits import Split
from actcache.store.cache import Cache, open

RIDGES = (1e-4, 1e-3, 1e-2, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
VALIDATION_ROWS = 4096
# In running text, a word needs this many positions.
MIN_POSITIONS = 8


@checks_options
@torch.no_grad()
@full_precision()
def fit_template(
    cache: Cache | Location | None,
    out: Location | None = None,
    *,
    stages: StageSpec = None,
    shrinkage: str | None = None,
    ridge: float | None = None,
    hold_out: bool = False,
    words: Collection[str] | None = None,
    min_count: int | None = None,
    base: TemplateLens | Location | None = None,
    seed: int = TemplateSettings.seed,
    split_by_group: bool = False,
    device: str | None = None,
    overwrite: bool = False,
) -> TemplateLens:
    """Fit a template lens: a direction for each whole word, at each stage.

    Args:
        cache: Of passages, or of ordinary text whose positions are labelled with the word that follows. None only
            changes the ridge of `base`.
        out: Where to save the lens. Only one stage is then ever in memory, and an interrupted fit goes on.
        stages: As in `[20, 24]` or "20-24". By default all.
        shrinkage: "ledoit-wolf", "oas", or by default "auto", which picks the ridge on validation groups and keeps a
            tenth of the groups for `evaluate`. Adding words to `base` keeps its ridge.
        ridge: In place of `shrinkage`, in units of the mean variance.
        hold_out: Keep a tenth of the groups for `evaluate`, as "auto" always does.
        words: Fit only these.
        min_count: Leave out words with fewer passages: by default 1, or 8 in running text.
        base: A template lens, or its path. The cache's new words join its own.
        seed: Decides the split.
        split_by_group: Let a document or a text be on several sides of the split, if its groups are.
        device: As in "cpu" or "cuda:1". By default the best one present.
        overwrite: Replace a lens at `out`. It stays until the new one is whole.

    Example:
        >>> lens = actcache.lenses.fit_template("runs/books", "runs/words-lens", stages=[20, 25])
    """
    settings = settings_from(TemplateSettings, locals())
    earlier = _base(base)
    view = None if cache is None else open(cache)
    if earlier and settings.shrinkage == "auto":
        raise ActcacheError("--shrinkage auto needs every word's passages; keep the lens's ridge, or give another")
    if view is not None:
        lens = Fit(view, settings, earlier).lens()
    elif settings.words is not None or settings.min_count:
        raise ActcacheError("--words and --min-count choose among a cache's words, so they need a cache")
    elif earlier and settings.rule is not None:
        chosen = choose_stages(stages, earlier.stages, "the lens", earlier.model.layers)
        lens = replace(earlier.with_ridge(settings.rule), fitted_stages=chosen)
    else:
        raise ActcacheError("give a cache, or a lens to start --from and a new --ridge or --shrinkage")
    if out is None:
        return _in_memory(lens)
    output = claim_lens(out, file_names(lens.stages), overwrite, [view and view.folder, *lens.folders])
    with together() as ranks:
        lens.publish(output.draft(_job_name(view, settings, lens, earlier)), ranks)
    return cast(TemplateLens, load(out))


def _in_memory(lens: TemplateLens) -> TemplateLens:
    templates = {}
    moments = {}
    with progress("fit", len(lens.stages), "stages") as advance:
        for stage in lens.stages:
            templates[stage] = lens.solve(stage)
            moments[stage] = lens.moments(stage).to("cpu")
            advance(1)
    return replace(lens, solve=templates.__getitem__, moments=moments.__getitem__, folders=())


def _job_name(cache: Cache | None, settings: TemplateSettings, lens: TemplateLens, base: TemplateLens | None) -> str:
    options: list[Any] = [asdict(replace(settings, stages=None, words=None, device=None)), lens.entries]
    if base:
        options.append(digest(base.templates(lens.stages[0]).to_bytes()))
    return job_name(cache, options)


class Fit:
    def __init__(self, cache: Cache, settings: TemplateSettings, earlier: TemplateLens | None) -> None:
        cache.mention_if_unfinished()
        self.cache, self.settings, self.earlier, self.device = cache, settings, earlier, choose_device(settings.device)
        self.stages = earlier.stages_in(cache, settings.stages) if earlier else cache.choose_stages(settings.stages)
        self.rule = settings.rule if earlier or settings.rule is not None else "auto"
        holding = self.rule == "auto" or settings.hold_out
        if holding:
            self.split = split_cache(cache, settings.seed, settings.split_by_group)
        else:  # What the earlier lens kept for testing stays out.
            tested = cache.in_groups(earlier.seen.test_groups if earlier else [])
            self.split = Split(cache.take(~tested).groups, [], cache.take(tested).groups)
        self.validating = validation_rows(cache, self.split) if self.rule == "auto" else np.zeros(len(cache), bool)
        self.entries, self.labels = self._choose_words(~cache.in_groups(self.split.test))
        self.accumulated: Callable[[int], tuple[Moments, float | str]] = lru_cache(1)(self._accumulate)

    def lens(self) -> TemplateLens:
        seen, earlier = seen_by_fit(self.cache, self.split), self.earlier
        return TemplateLens(
            model=self.cache.header.model,
            seen=earlier.seen | seen if earlier else seen,
            fit={
                "ridge": earlier.fit.get("ridge") if earlier and self.rule is None else self.rule,
                "seed": self.settings.seed,
            },
            entries=(earlier.entries if earlier else []) + self.entries,
            fitted_stages=self.stages,
            moments=lambda stage: self.accumulated(stage)[0],
            solve=lambda stage: whiten(*self.accumulated(stage)),
            folders=earlier.folders if earlier else (),
        )

    def _choose_words(self, fitted: np.ndarray) -> tuple[list[Word], np.ndarray]:
        """The new words, and for each row that is fitted on, the number of its word; -1 for the other rows."""
        found, settings = label_rows(self.cache), self.settings
        counts = np.bincount(found.of_row[fitted & (found.of_row >= 0)], minlength=len(found.words)).tolist()
        fewest = settings.min_count or (1 if self.cache.holds_passages else MIN_POSITIONS)
        wanted = set(found.words if settings.words is None else map(word_key, settings.words))
        wanted -= {entry.word for entry in self.earlier.entries} if self.earlier else set()
        entries = [
            Word.of(word, spelling, count, self.cache.tokenizer, word in found.ceiling)
            for word, spelling, count in zip(found.words, found.spellings, counts, strict=True)
            if count >= fewest and word in wanted
        ]
        if not entries or not (self.earlier or sum(not entry.ceiling for entry in entries) >= 2):
            raise ActcacheError(
                f"{self.cache.folder} has too few {'new ' * bool(self.earlier)}words with at least {fewest} passages; "
                "extract passages from `actcache words`, or more running text with --positions text"
            )
        if settings.words is not None and (lacking := wanted.difference(entry.word for entry in entries)):
            notify(
                f"{len(lacking):,} of the words, such as {min(lacking)!r}, have under {fewest} passages and no template"
            )
        return entries, np.where(fitted, found.among([entry.word for entry in entries]), -1)

    def _accumulate(self, stage: int) -> tuple[Moments, float | str]:
        self.accumulated.cache_clear()  # type: ignore[attr-defined]
        moments = Moments.expecting(
            [entry.passages for entry in self.entries], self.cache.header.model.width, self.device
        )
        moments.weights[[entry.ceiling for entry in self.entries]] = 0
        self._stream(moments, stage, ~self.validating)
        ridge = self._validate(moments, stage) if self.rule == "auto" else self.rule
        self._stream(moments, stage, self.validating)
        if self.earlier:
            moments = self.earlier.moments(stage).to(self.device).beside(moments)
            ridge = self.earlier.templates(stage).ridge.item() if ridge is None else ridge
        return moments, ridge  # type: ignore[return-value]

    def _stream(self, moments: Moments, stage: int, chosen: np.ndarray) -> None:
        places = np.flatnonzero(chosen & (self.labels >= 0))
        view = self.cache.take(places)

        def read(block: np.ndarray) -> tuple[Tensor, Tensor]:
            return view.take(block).states(stage), torch.from_numpy(self.labels[places[block]])

        moments.add_all(map_ahead(read, view.blocks(GRAM_ROWS), ahead=1))

    def _validate(self, moments: Moments, stage: int) -> float:
        """The ridge with the best top-10 hit rate, and among equals the best reciprocal rank."""
        scored = ((moments.counts > 0) & (moments.weights > 0)).cpu().numpy()
        places = np.flatnonzero(self.validating & (self.labels >= 0) & scored[self.labels])
        if not len(places):
            raise ActcacheError("--shrinkage auto has no passage to validate on; choose ledoit-wolf, oas or a --ridge")
        places = np.random.default_rng(self.settings.seed).permutation(places)[:VALIDATION_ROWS]
        words, shares = torch.from_numpy(self.labels[places]).to(self.device), equal_shares(self.labels[places])
        absent, results = torch.from_numpy(~scored).to(self.device), []
        for scores in cosines_by_ridge(moments, self.cache.take(places).states(stage), RIDGES):
            rank = ranks(scores.masked_fill_(absent, -torch.inf), words)
            results.append((round(shares @ (rank <= 10), 9), shares @ (1 / rank)))
        return max(zip(results, RIDGES, strict=True))[1]


def _base(lens: TemplateLens | Location | None) -> TemplateLens | None:
    found = lens if lens is None or isinstance(lens, TemplateLens) else load(lens)
    if not isinstance(found, TemplateLens | None):
        raise ActcacheError(f"{lens} is a {found.name}, not a template lens")
    return found
