"""Refit a head's temperatures on a user's data, with evidence from questions that each fit has not seen."""

from dataclasses import replace
from typing import Any

import numpy as np

from actcache.data.sources import Data
from actcache.heads.datasets import input_digests, open_questions, origins_of, read_items
from actcache.heads.files import CALIBRATION_FILE, FORMAT_VERSION, fingerprint, load
from actcache.heads.laya import Head
from actcache.heads.metrics import MIN_ROWS, Answers, fit_temperatures
from actcache.runtime.errors import ActcacheError, require_positive
from actcache.runtime.folders import Location
from actcache.runtime.hashes import digest
from actcache.runtime.outputs import Output
from actcache.runtime.records import publish_sealed
from actcache.runtime.scratch import scratch_folder
from actcache.stats.bootstrap import group_means
from actcache.stats.seen import Seen
from actcache.stats.splits import Split
from actcache.tracing.features import ImageFeatures

FOLDS = 5


def calibrate(
    head: Head | Location, data: Data, *, n_permutations: int = 1, overwrite: bool = False, **options: Any
) -> dict[str, Any]:
    """Set the head's temperatures, and return them with the evidence. Given a folder, they are saved there too.

    The options are those of `load`. Questions that the head was trained on are left out.
    """
    require_positive(n_permutations=n_permutations)
    source = open_questions(data)
    output = None
    if not isinstance(head, Head):
        output = Output.claim(head, CALIBRATION_FILE, [], overwrite=overwrite, inputs=source.files)
    with scratch_folder() as scratch:
        given, head = read_items(source, scratch), load(head, **options)
        items = head.training.unseen(given, calibrated=False)
        origins = origins_of(items)
        # A head whose training was split by group alone is calibrated in the same way.
        cluster_of = {item.group: item.group for item in items} if head.training.seen.shared else origins.clusters()
        groups = sorted(set(cluster_of.values()), key=lambda group: digest(group.encode()))
        if len(items) < MIN_ROWS or len(groups) < FOLDS:
            raise ActcacheError(
                f"calibration needs {MIN_ROWS} questions in {FOLDS} groups that the head was not trained on, "
                f"and there are {len(items)} in {len(groups)}"
            )
        features = ImageFeatures(head.backbone, lasting=True)
        raw = Answers.of(head, items, features, permutations=n_permutations)
    raw = replace(raw, groups=np.array([cluster_of[item.group] for item in items]))
    fold_of = {group: rank % FOLDS for rank, group in enumerate(groups)}
    folds = np.array([fold_of[cluster_of[item.group]] for item in items])
    before, new = [head.temperature(item.question) for item in items], fit_temperatures(raw)
    kept = {key: value for key, value in head.training.temperatures.items() if key.partition(":")[0] not in new}
    fitted = [fit_temperatures(raw[folds != fold]) for fold in range(FOLDS)]
    unseen = [fitted[fold].get(kind, old) for fold, kind, old in zip(folds, raw.types, before, strict=True)]
    report = {
        "temperatures": kept | new,
        "fold_temperatures": fitted,
        "questions": len(items),
        "questions_left_out": len(given) - len(items),
        "n_permutations": n_permutations,
        "evidence": _evidence({"raw": raw, "checkpoint": raw.tempered(before), "calibrated_oof": raw.tempered(unseen)}),
    }
    used = Seen.of(origins, Split(list(cluster_of), [], []), input_digests(items))
    head.training = replace(head.training, temperatures=kept | new, calibrated_on=head.training.calibrated_on | used)
    if output:
        fields = report | {"head": fingerprint(head), "training": head.training.to_json()}
        publish_sealed(output.draft(), FORMAT_VERSION, fields, [])
    return report


def _evidence(versions: dict[str, Answers]) -> dict[str, Any]:
    """ECE and NLL with 95% intervals over groups, and the paired gain in ECE."""
    points, draws = {}, {}
    for name, answers in versions.items():
        values = np.column_stack([answers.overconfidence, answers.nll])
        means = np.vstack([values.mean(0), group_means(values, answers.groups.tolist())])  # type: ignore[list-item]
        draws[name] = {"ece": np.abs(means[:, :-1]).sum(1), "nll": means[:, -1]}
        points[name] = {metric: _interval(values) for metric, values in draws[name].items()}
    return points | {"ece_improvement": _interval(draws["checkpoint"]["ece"] - draws["calibrated_oof"]["ece"])}


def _interval(values: np.ndarray) -> dict[str, float]:
    """From the value itself, followed by its resamples."""
    low, high = np.percentile(values[1:], [2.5, 97.5]).tolist()
    return {"mean": float(values[0]), "ci_low": low, "ci_high": high}
