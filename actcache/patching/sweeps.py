"""`sweep`: patch exactly the pairs that are given, in the direction given."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from actcache.data.images import ImageFinder
from actcache.patching import tables
from actcache.patching.job import Advance, Job, Step, Tables, join_tables, runs_of
from actcache.patching.pairs import open_pairs, origins_of, read_pairs
from actcache.patching.results import Sweep, claim_result
from actcache.patching.settings import (
    JOB_HELP,
    OUT_HELP,
    PAIRS_HELP,
    SWEEP_HELP,
    Metric,
    Pairs,
    Positions,
    SweepSettings,
)
from actcache.patching.sweeper import Sweeper, check_sweep, unaligned_rows, with_keys
from actcache.runtime.folders import Location
from actcache.runtime.hashes import digest_json
from actcache.runtime.options import Names, checks_options, settings_from, with_help
from actcache.runtime.ranks import together
from actcache.runtime.scratch import scratch_folder
from actcache.runtime.stages import StageSpec
from actcache.stats.bootstrap import independent_units
from actcache.tracing.loading import checkpoint_loader, if_loaded
from actcache.tracing.settings import MODEL_HELP, TEMPLATE_HELP, WEIGHTS_HELP, ModelSettings

if TYPE_CHECKING:
    from actcache.tracing.backbone import Backbone

PROMPTS_AT_ONCE = 8


@checks_options
@with_help(
    template=TEMPLATE_HELP,
    pairs=PAIRS_HELP,
    out=OUT_HELP,
    sweeping=SWEEP_HELP,
    job=JOB_HELP,
    loading=MODEL_HELP,
    weights=WEIGHTS_HELP,
)
def sweep(
    model: "Backbone | Location",
    pairs: Pairs,
    out: Location | None = None,
    *,
    sites: Names | None = None,
    positions: Positions = SweepSettings.positions,
    layers: StageSpec = None,
    metric: Metric | None = None,
    contrast: str | None = None,
    prefill: str | None = None,
    batch_tokens: int | None = None,
    overwrite: bool = False,
    revision: str | None = None,
    dtype: str = ModelSettings.dtype,
    device: str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    processor: Mapping[str, Any] | None = None,
    template: Mapping[str, Any] | None = None,
    adapter: Location | None = None,
    bits: int | None = None,
) -> Sweep:
    """Put each donor's values into its recipient's run, one site and place at a time, and see how the answer moves.

    Every cell is what a whole patched forward pass would give. `study` adds the controls that a paper needs.

    Args:
        model: A `Model`, a Hub id or a folder. A loaded one has its own weights, dtype and devices.
        {pairs}
        {out}
        {sweeping}
        metric: A function from the last position's logits [vocabulary] to one number. By default, the logit of the
            donor's answer less that of the recipient's.
        contrast: Which pairs to use, if their `contrast` column has several values.
        {job}
        {loading}
        {template}
        {weights}

    Example:
        >>> pair = {"recipient": "Paris is in", "donor": "Rome is in", "answers": ["France", "Italy"]}
        >>> result = actcache.patching.sweep(model, [pair], sites=["stage", "head"], positions="each")
        >>> result.cells.to_pandas()
    """
    settings = settings_from(SweepSettings, locals())
    checkpoint = checkpoint_loader(model, settings_from(ModelSettings, locals()))
    source = open_pairs(pairs)
    output = claim_result(Sweep, out, overwrite, [model, *source.files])
    with scratch_folder() as scratch, together(shared=out is not None) as ranks:
        given = read_pairs(source, ImageFinder(scratch), checkpoint().sees_images, contrast)
        chosen_layers = check_sweep(given, settings, checkpoint())
        job = Job(if_loaded(model), checkpoint(), [pair.recipient for pair in given], settings, ranks)
        sweeper = Sweeper(job, settings, chosen_layers)
        job.resume(output, sweeper.describe())

        def patch_pairs(numbers: list[int], advance: Advance) -> Tables:
            make_prompt = job.prompt_maker()
            encoded = [sweeper.encode(number, given[number], make_prompt) for number in numbers]
            runs = sweeper.clean_runs((pair.recipient, pair.donor, pair.alignment) for pair in encoded)
            found = []
            for pair in encoded:
                cells = sweeper.cells(runs[pair.recipient], runs[pair.donor], pair.alignment.places)
                outcomes = sweeper.outcomes(pair, runs, list(cells.values()), advance)
                found.append(with_keys(list(cells), outcomes, tables.CELLS))
            return {
                "cells": tables.joined(found, tables.CELLS),
                "pairs": pa.Table.from_pylist(list(map(sweeper.pair_row, encoded)), tables.PAIRS),
                "unaligned": unaligned_rows(encoded),
            }

        runs = runs_of(range(len(given)), lambda n: (given[n].recipient, given[n].donor), PROMPTS_AT_ONCE)
        steps = [Step(run, digest_json([[n, given[n].id, given[n].group, given[n].key] for n in run])) for run in runs]
        found = join_tables(job.run("patch", "pairs", steps, patch_pairs))
        result = Sweep(found, independent_units(origins_of(given)), job.describe() | sweeper.describe())
        if job.draft and ranks.is_first:
            result.publish(job.draft)
    return result
