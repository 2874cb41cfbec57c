"""Fit a template lens from a cache of passages or of ordinary text, one stage at a time."""

from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from actcache.lenses.files import claim_lens
from actcache.lenses.held_out import seen_by_fit, split_cache, validation_rows
from actcache.lenses.lens import Lens
from actcache.lenses.loading import load
from actcache.lenses.minibatches import stored_blocks
from actcache.lenses.resuming import job_name
from actcache.lenses.template.lens import TemplateLens, Word, file_names
from actcache.lenses.template.moments import GRAM_ROWS, Moments
from actcache.lenses.template.next_words import next_words
from actcache.lenses.template.ranking import balanced_weights, word_ranks
from actcache.lenses.template.settings import TemplateSettings
from actcache.lenses.template.whitening import Templates, cosines_by_ridge, whiten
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
from actcache.stats.splits import Split
from actcache.store.cache import Cache, open

# The ridges that "auto" chooses among, and the most passages that it tries them on.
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
    base_lens = _load_base(base)
    view = None if cache is None else open(cache)
    if base_lens and settings.shrinkage == "auto":
        raise ActcacheError("--shrinkage auto needs every word's passages; keep the lens's ridge, or give another")
    lens = _with_new_ridge(base_lens, settings) if view is None else TemplateFit(view, settings, base_lens).lens()
    if out is None:
        return _in_memory(lens)
    output = claim_lens(out, file_names(lens.stages), overwrite, [view and view.folder, *lens.folders])
    with together() as ranks:
        lens.publish(output.draft(_job_name(view, settings, lens, base_lens)), ranks)
    return cast(TemplateLens, load(out))


def _load_base(base: TemplateLens | Location | None) -> TemplateLens | None:
    if base is None:
        return None
    lens = base if isinstance(base, Lens) else load(base)
    if not isinstance(lens, TemplateLens):
        raise ActcacheError(f"{base} is a {lens.name}, not a template lens")
    return lens


def _with_new_ridge(base: TemplateLens | None, settings: TemplateSettings) -> TemplateLens:
    """All that a fit without a cache can do."""
    if settings.words is not None or settings.min_count:
        raise ActcacheError("--words and --min-count choose among a cache's words, so they need a cache")
    if base is None or settings.ridge_rule is None:
        raise ActcacheError("give a cache, or a lens to start --from and a new --ridge or --shrinkage")
    stages = choose_stages(settings.stages, base.stages, "the lens", base.model.layers)
    return replace(base.with_ridge(settings.ridge_rule), fitted_stages=stages)


def _in_memory(lens: TemplateLens) -> TemplateLens:
    templates = {}
    moments = {}
    with progress("fit", len(lens.stages), "stages") as advance:
        for stage in lens.stages:
            templates[stage] = lens.templates_at(stage)
            moments[stage] = lens.moments_at(stage).to("cpu")
            advance(1)
    return replace(lens, templates_at=templates.__getitem__, moments_at=moments.__getitem__, folders=())


def _job_name(cache: Cache | None, settings: TemplateSettings, lens: TemplateLens, base: TemplateLens | None) -> str:
    options: list[Any] = [asdict(replace(settings, stages=None, words=None, device=None)), lens.entries]
    if base:
        options.append(digest(base.templates(lens.stages[0]).to_bytes()))
    return job_name(cache, options)


class Accumulated(NamedTuple):
    stage: int
    moments: Moments
    ridge: float | str


class TemplateFit:
    """Decides the split and the words at once. A stage's states are read only when the lens is asked for that stage."""

    def __init__(self, cache: Cache, settings: TemplateSettings, base: TemplateLens | None) -> None:
        cache.mention_if_unfinished()
        self.cache = cache
        self.settings = settings
        self.base = base
        self.device = choose_device(settings.device)
        self.stages = base.stages_in(cache, settings.stages) if base else cache.choose_stages(settings.stages)
        self.ridge_rule = settings.ridge_rule
        """A number, or the name of a shrinkage. None keeps the ridge of `base`."""
        if self.ridge_rule is None and base is None:
            self.ridge_rule = "auto"
        self.split = self._split()
        self.is_validation = np.zeros(len(cache), bool)
        if self.ridge_rule == "auto":
            self.is_validation = validation_rows(cache, self.split)
        self.entries, self.word_of_row = self._choose_words()
        self._latest: Accumulated | None = None

    def lens(self) -> TemplateLens:
        lens = TemplateLens(
            model=self.cache.header.model,
            seen=seen_by_fit(self.cache, self.split),
            fit={"ridge": self.ridge_rule, "seed": self.settings.seed},
            entries=self.entries,
            fitted_stages=self.stages,
            moments_at=lambda stage: self._accumulated(stage).moments,
            templates_at=self._templates,
        )
        base = self.base
        if base is None:
            return lens
        if self.ridge_rule is None:
            lens.fit["ridge"] = base.fit.get("ridge")
        return replace(lens, seen=base.seen | lens.seen, entries=base.entries + lens.entries, folders=base.folders)

    def _split(self) -> Split:
        cache = self.cache
        if self.ridge_rule == "auto" or self.settings.hold_out:
            return split_cache(cache, self.settings.seed, self.settings.split_by_group)
        # What the base lens kept for testing stays out.
        is_test = cache.in_groups(self.base.seen.test_groups if self.base else [])
        return Split(training=cache.take(~is_test).groups, validation=[], test=cache.take(is_test).groups)

    def _choose_words(self) -> tuple[list[Word], np.ndarray]:
        """The new words, and for each row that is fitted on, the number of its word; -1 for the other rows."""
        found = next_words(self.cache)
        is_fitted = ~self.cache.in_groups(self.split.test)
        counts = np.bincount(found.of_row[is_fitted & (found.of_row >= 0)], minlength=len(found.words)).tolist()
        fewest = self.settings.min_count or (1 if self.cache.holds_passages else MIN_POSITIONS)
        asked_for = self.settings.words
        wanted = set(found.words if asked_for is None else map(word_key, asked_for))
        if self.base:
            wanted -= {entry.word for entry in self.base.entries}
        entries = [
            Word.of(word, spelling, count, self.cache.tokenizer, ceiling=word in found.ceiling)
            for word, spelling, count in zip(found.words, found.spellings, counts, strict=True)
            if count >= fewest and word in wanted
        ]
        # A template is a difference from the other words, so a new lens needs two.
        enough = bool(entries) if self.base else sum(not entry.ceiling for entry in entries) >= 2
        if not enough:
            what = "new words" if self.base else "words"
            raise ActcacheError(
                f"{self.cache.folder} has too few {what} with at least {fewest} passages; "
                "extract passages from `actcache words`, or more running text with --positions text"
            )
        words = [entry.word for entry in entries]
        lacking = wanted.difference(words)
        if asked_for is not None and lacking:
            notify(
                f"{len(lacking):,} of the words, such as {min(lacking)!r}, have under {fewest} passages and no template"
            )
        return entries, np.where(is_fitted, found.among(words), -1)

    def _templates(self, stage: int) -> Templates:
        accumulated = self._accumulated(stage)
        return whiten(accumulated.moments, accumulated.ridge)

    def _accumulated(self, stage: int) -> Accumulated:
        """The latest stage is kept, since its templates and its moments are asked for in turn."""
        if self._latest is None or self._latest.stage != stage:
            self._latest = None  # Its memory is freed before the next stage takes as much.
            self._latest = self._accumulate(stage)
        return self._latest

    def _accumulate(self, stage: int) -> Accumulated:
        counts = [entry.passages for entry in self.entries]
        moments = Moments.expecting(counts, self.cache.header.model.width, self.device)
        moments.weights[[entry.ceiling for entry in self.entries]] = 0
        self._add_rows(moments, stage, ~self.is_validation)
        ridge = self._best_ridge(moments, stage) if self.ridge_rule == "auto" else self.ridge_rule
        self._add_rows(moments, stage, self.is_validation)
        if self.base:
            moments = self.base.moments(stage).to(self.device).followed_by(moments)
            if ridge is None:
                ridge = self.base.templates(stage).ridge.item()
        assert ridge is not None
        return Accumulated(stage, moments, ridge)

    def _add_rows(self, moments: Moments, stage: int, mask: np.ndarray) -> None:
        places = np.flatnonzero(mask & (self.word_of_row >= 0))
        words = self.word_of_row[places]
        blocks = stored_blocks(self.cache.take(places), stage, GRAM_ROWS)
        moments.add_all((h, torch.from_numpy(words[rows])) for rows, h in blocks)

    def _best_ridge(self, moments: Moments, stage: int) -> float:
        """The ridge with the best top-10 hit rate, and among equals the best reciprocal rank."""
        has_template = ((moments.counts > 0) & (moments.weights > 0)).cpu().numpy()
        places = np.flatnonzero(self.is_validation & (self.word_of_row >= 0) & has_template[self.word_of_row])
        if not len(places):
            raise ActcacheError("--shrinkage auto has no passage to validate on; choose ledoit-wolf, oas or a --ridge")
        places = np.random.default_rng(self.settings.seed).permutation(places)[:VALIDATION_ROWS]
        weights = balanced_weights(self.word_of_row[places])
        right_words = torch.from_numpy(self.word_of_row[places]).to(self.device)
        unscored = torch.from_numpy(~has_template).to(self.device)
        all_scores = cosines_by_ridge(moments, self.cache.take(places).states(stage), RIDGES)
        results = []
        for ridge, scores in zip(RIDGES, all_scores, strict=True):
            ranks = word_ranks(scores.masked_fill_(unscored, -torch.inf), right_words)
            top10 = round(weights @ (ranks <= 10), 9)  # Equal rates must tie, whatever the order of their sums.
            results.append((top10, weights @ (1 / ranks), ridge))
        _, _, best = max(results)
        return best
