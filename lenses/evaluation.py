"""Score a lens of any kind on the groups that it has never seen."""

from typing import Any

import torch

import actcache
from actcache.lenses.lens import Lens
from actcache.lenses.loading import as_lens
from actcache.lenses.template.diagnostic import diagnose
from actcache.lenses.template.lens import TemplateLens
from actcache.lenses.tuned.evaluation import evaluate_tuned
from actcache.lenses.tuned.lens import TunedLens
from actcache.runtime.devices import choose_device
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.reports import METRICS_FILE
from actcache.runtime.stages import StageSpec
from actcache.store.cache import Cache

EVALUATORS: dict[type, Any] = {TunedLens: evaluate_tuned, TemplateLens: diagnose}


@torch.no_grad()
def evaluate(
    lens: Lens | Location,
    cache: Cache | Location,
    out: Location | None = None,
    *,
    stages: StageSpec = None,
    device: str | None = None,
    overwrite: bool = False,
) -> Any:
    """Score a lens, or "logit", beside the logit lens. `out` gets `metrics.json`, tables and figures."""
    cache = actcache.open(cache)
    lens = as_lens(lens, cache)
    chosen = lens.stages_in(cache, stages)
    if out is not None:
        Folder.at(out).require_vacant(METRICS_FILE, overwrite)
    cache.mention_if_unfinished()
    unseen = lens.seen.unseen(cache)
    if not len(unseen):
        raise ActcacheError("the lens was fitted on every one of these groups; evaluate it on other examples")
    left_out = len(cache.groups) - len(unseen.groups)
    result = EVALUATORS[type(lens)](lens, unseen, chosen, choose_device(device), left_out)
    if out is not None:
        result.save(out, overwrite=overwrite)
    return result
