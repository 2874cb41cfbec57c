"""Fit a template lens from a cache of passages or of ordinary text, one stage at a time."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

import actcache
from actcache.lenses.exposure import Exposure, split_cache
from actcache.lenses.files import require_room
from actcache.lenses.loading import load
from actcache.lenses.settings import TemplateSettings
from actcache.lenses.template.diagnostic import equal_shares, ranks
from actcache.lenses.template.labels import label_rows
from actcache.lenses.template.lens import TemplateLens, Word
from actcache.lenses.template.moments import GRAM_ROWS, Moments
from actcache.lenses.template.whitening import Templates, cosines_by_ridge, whiten
from actcache.runtime.devices import choose_device
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.progress import notify, progress
from actcache.runtime.ranks import together
from actcache.runtime.splits import Split
from actcache.runtime.stages import choose_stages
from actcache.runtime.threads import map_ahead
from actcache.runtime.words import word_key
from actcache.store.cache import Cache

RIDGES = (1e-4, 1e-3, 1e-2, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
VALIDATION_ROWS = 4096
# In running text, a word needs this many positions.
MIN_POSITIONS = 8


def fit_template(
    cache: Cache | Location | None,
    out: Location | None = None,
    *,
    base: TemplateLens | Location | None = None,
    overwrite: bool = False,
    **options: Any,
) -> TemplateLens:
    """Fit a template for each word and stage. The options are the fields of `TemplateSettings`.

    With `base`, a template lens, the cache's new words join that lens's; with no cache, only its ridge changes.
    With `out`, each stage is saved as it is finished, and only one is ever in memory.
    """
    settings, earlier = TemplateSettings(**options), _base(base)
    if out is not None:
        require_room(Folder.at(out), overwrite)
    if earlier and settings.shrinkage == "auto":
        raise ActcacheError("--shrinkage auto needs every word's passages; keep the lens's ridge, or give another")
    if cache is not None:
        lens = Fit(actcache.open(cache), settings, earlier).lens()
    elif settings.words is not None or settings.min_count:
        raise ActcacheError("--words and --min-count choose among a cache's words, so they need a cache")
    elif earlier and settings.rule is not None:
        stages = choose_stages(settings.stages, earlier.stages, "the lens")
        lens = replace(earlier.with_ridge(settings.rule), fitted_stages=stages)
    else:
        raise ActcacheError("give a cache, or a lens to start --from and a new --ridge or --shrinkage")

    with (
        torch.no_grad(),
        together(out is not None) as ranks,
        progress("fit", len(ranks.share(lens.stages)), "stages", ranks) as advance,
    ):

        def solve(stage: int) -> Templates:
            templates = lens.solve(stage)
            advance(1)
            return templates

        if out is None:
            solved = {stage: (solve(stage), lens.moments(stage).to("cpu")) for stage in lens.stages}
            return replace(lens, solve=lambda at: solved[at][0], moments=lambda at: solved[at][1], folders=frozenset())
        replace(lens, solve=solve).save(out, overwrite=overwrite, ranks=ranks)
    return cast(TemplateLens, load(out))


class Fit:
    def __init__(self, cache: Cache, settings: TemplateSettings, earlier: TemplateLens | None) -> None:
        cache.mention_if_unfinished()
        self.cache, self.settings, self.earlier, self.device = cache, settings, earlier, choose_device(settings.device)
        self.stages = (
            earlier.stages_in(cache, settings.stages)
            if earlier
            else choose_stages(settings.stages, cache.stages, str(cache.folder))
        )
        self.rule = settings.rule if earlier or settings.rule is not None else "auto"
        holding = self.rule == "auto" or settings.hold_out
        if holding:
            self.split = split_cache(cache, settings.seed)
        else:  # What the earlier lens kept for testing stays out.
            tested = cache.in_groups(earlier.seen.test_groups if earlier else [])
            self.split = Split(cache.take(~tested).groups, [], cache.take(tested).groups)
        self.validating = cache.in_groups(self.split.validation) & (self.rule == "auto")
        self.entries, self.labels = self._choose_words(~cache.in_groups(self.split.test))
        self.accumulated: Callable[[int], tuple[Moments, float | str]] = lru_cache(1)(self._accumulate)

    def lens(self) -> TemplateLens:
        seen, earlier = Exposure.of(self.cache, self.split), self.earlier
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
            folders=earlier.folders if earlier else frozenset(),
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
