"""Score a lens of any kind on the states that it has never seen."""

from typing import Any

import torch

from actcache.lenses.held_out import held_out
from actcache.lenses.kinds import kind_named
from actcache.lenses.lens import Lens
from actcache.lenses.loading import as_lens
from actcache.runtime.devices import choose_device
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Location
from actcache.runtime.options import checks_options
from actcache.runtime.products import full_precision
from actcache.runtime.reports.metrics import claim_report
from actcache.runtime.stages import StageSpec
from actcache.store.cache import Cache, open


@checks_options
@torch.no_grad()
@full_precision()
def evaluate(
    lens: Lens | Location,
    cache: Cache | Location,
    out: Location | None = None,
    *,
    stages: StageSpec = None,
    device: str | None = None,
    overwrite: bool = False,
) -> Any:
    """Score a lens beside the logit lens. The examples and the prefixes that its fit has seen are left out.

    Args:
        lens: A lens, its path or URL, or "logit".
        cache: A cache of the lens's model, a view of one, or its path or URL.
        out: A folder for `metrics.json`, tables and figures.
        stages: As in `[20, 24]` or "20-24". By default all that both have.
        device: As in "cpu" or "cuda:1". By default the best one present.
        overwrite: Replace a report that actcache wrote there.

    Returns:
        The scores. Their `stages` is a list of dicts, each with its `stage`: and with `kl` and `top1` for a tuned lens,
        or `top1`, `top10` and `mrr` for a template lens.

    Example:
        >>> scores = actcache.lenses.evaluate("runs/lens", "runs/cache")
        >>> {row["stage"]: row["kl"] for row in scores.stages}
    """
    cache = open(cache)
    inputs = [lens, cache.folder]
    lens = as_lens(lens, cache)
    kind = kind_named(lens.kind)
    chosen = lens.stages_in(cache, stages)
    if out is not None:
        claim_report(out, kind.REPORT_FILES, overwrite, inputs)
    cache.mention_if_unfinished()
    unseen = held_out(lens.seen, cache)
    if not len(unseen.cache):
        what = "states" if unseen.tokens_left_out else "groups"
        raise ActcacheError(f"the lens was fitted on every one of these {what}; evaluate it on other examples")
    scores = kind.evaluate(lens, unseen, chosen, choose_device(device))
    if out is not None:
        scores.save(out, overwrite=overwrite)
    return scores
