"""`study`: a sweep with the protocol of VLM-MCQA (github.com/DivyG007/vlm-mcqa)."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from actcache.data.images import ImageFinder
from actcache.patching.controls import WRONG, ControlledSweeper
from actcache.patching.head_sets import HeadSets, head_sets, rank_heads
from actcache.patching.job import Job, Step, Tables, join_tables
from actcache.patching.pairs import open_pairs, origins_of, read_pairs
from actcache.patching.results import Study, claim_result
from actcache.patching.schedule import HALVES, both_directions, clusters_of, halves_of, steps_of
from actcache.patching.settings import (
    JOB_HELP,
    OUT_HELP,
    PAIRS_HELP,
    SWEEP_HELP,
    Metric,
    Pairs,
    Positions,
    StudySettings,
)
from actcache.patching.sweeper import Sweeper, check_sweep
from actcache.runtime.errors import ActcacheError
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
def study(
    model: "Backbone | Location",
    pairs: Pairs,
    out: Location | None = None,
    *,
    sites: Names | None = None,
    positions: Positions = StudySettings.positions,
    layers: StageSpec = None,
    metric: Metric | None = None,
    contrast: str | None = None,
    all_pairs: bool = False,
    skip_bad: bool = False,
    seed: int = StudySettings.seed,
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
) -> Study:
    """Sweep pairs in both directions, where the model gets both answers right, with controls. It is `actcache patch`.

    Each cell is also patched from a random donor. Heads are ranked on half of the groups, and the top ones are patched
    together on the other half, beside random sets. Each update's direct effect on the answer is recorded.

    Args:
        model: A `Model`, a Hub id or a folder. A loaded one has its own weights, dtype and devices.
        {pairs}
        {out}
        {sweeping}
        metric: A function from the last position's logits [vocabulary] to one number. By default, the logit of the
            donor's answer less that of the recipient's.
        contrast: Which pairs to use, if their `contrast` column has several values.
        all_pairs: Keep the pairs that the model gets wrong, too.
        skip_bad: Leave out and count each pair that cannot be encoded, rather than stop at it.
        seed: Of the two halves, the random donors and the random sets.
        {job}
        {loading}
        {template}
        {weights}

    Example:
        >>> result = actcache.patching.study(model, "pairs.jsonl", "runs/patch", positions="groups")
        >>> result.recovery.to_pandas()
    """
    settings = settings_from(StudySettings, locals())
    checkpoint = checkpoint_loader(model, settings_from(ModelSettings, locals()))
    source = open_pairs(pairs)
    output = claim_result(Study, out, overwrite, [model, *source.files])
    with scratch_folder() as scratch, together(shared=out is not None) as ranks:
        given = read_pairs(source, ImageFinder(scratch), checkpoint().sees_images, contrast)
        chosen_layers = check_sweep(given, settings, checkpoint())
        job = Job(if_loaded(model), checkpoint(), [pair.recipient for pair in given], settings, ranks)
        sweeper = Sweeper(job, settings, chosen_layers)
        choices = sweeper.describe() | {"all_pairs": all_pairs, "seed": seed}
        job.resume(output, choices)
        directed = both_directions(given)
        halves = halves_of(directed, clusters_of(directed), seed)
        units = independent_units(origins_of(directed))
        controlled = ControlledSweeper(sweeper, settings, directed, units)

        def patch_half(half: str, sets: HeadSets) -> list[Tables]:
            steps = []
            for numbers in steps_of(directed, [n for n, name in enumerate(halves) if name == half], seed):
                content = [[n, directed[n].id, directed[n].group, directed[n].key, units[n]] for n in numbers]
                steps.append(Step(numbers, digest_json([content, list(sets.values())])))
            return job.run(half, "pairs", steps, partial(controlled.patch, sets))

        discovery = patch_half(HALVES[0], {})
        ranked = rank_heads(join_tables(discovery)["cells"], orient=metric is not None)
        found = join_tables(discovery + patch_half(HALVES[1], head_sets(ranked, seed)))
        found = {name: table.sort_by("pair") for name, table in found.items()}
        found["pairs"] = found["pairs"].append_column("half", [halves])
        _require_some(found["pairs"]["left_out"].to_pylist())
        result = Study(found, units, job.describe() | choices | {"ranked_heads": ranked})
        if job.draft and ranks.is_first:
            result.publish(job.draft)
    return result


def _require_some(causes: list[str | None]) -> None:
    if None in causes:
        return
    if WRONG in causes:
        raise ActcacheError(
            f"the model gets both answers right in none of the {len(causes):,} pairs; check their answers and the "
            "--prefill, or pass --all-pairs"
        )
    raise ActcacheError(f"none of the {len(causes):,} pairs can be patched; for the first, {causes[0]}")
