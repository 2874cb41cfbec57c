"""Refit a head's temperatures on a user's data, with evidence from questions that each fit has not seen."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from actcache.data.sources import Data
from actcache.heads.datasets import Query, input_digests, open_questions, origins_of, read_queries
from actcache.heads.files import CALIBRATION_FILE, write_calibration
from actcache.heads.head import Head
from actcache.heads.loading import LOADING_HELP, load
from actcache.heads.metrics import MIN_QUESTIONS, Predictions, fit_temperatures
from actcache.heads.settings import N_PERMUTATIONS, PERMUTATIONS_HELP
from actcache.runtime.errors import ActcacheError, require_positive
from actcache.runtime.folders import Location
from actcache.runtime.hashes import digest
from actcache.runtime.options import checks_options, with_help
from actcache.runtime.outputs import Output
from actcache.runtime.scratch import scratch_folder
from actcache.stats.bootstrap import group_means
from actcache.stats.seen import Seen
from actcache.stats.splits import Origins, Split
from actcache.tracing.features import ImageFeatures
from actcache.tracing.settings import ModelSettings

FOLDS = 5


@checks_options
@with_help(permutations=PERMUTATIONS_HELP, loading=LOADING_HELP)
def calibrate(
    head: Head | Location,
    data: Data,
    *,
    n_permutations: int = N_PERMUTATIONS,
    backbone: Location | None = None,
    dtype: str = ModelSettings.dtype,
    device: str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Refit a head's temperatures, and return them under `temperatures`, with `evidence` from five folds.

    Questions that the head was trained on are left out. From then on, `evaluate` leaves out these questions too.

    Args:
        head: A `Head`, which is changed in memory, or its folder, where `calibration.json` is written.
        data: A file or records of labelled questions: at least 30, in five groups.
        {permutations}
        {loading}
        overwrite: Replace an earlier `calibration.json`. Its questions still count as seen.

    Example:
        >>> report = actcache.heads.calibrate("runs/head", "test.jsonl")
        >>> report["evidence"]["ece_improvement"]
    """
    require_positive(n_permutations=n_permutations)
    source = open_questions(data)
    output = None
    if not isinstance(head, Head):
        output = Output.claim(head, CALIBRATION_FILE, [], overwrite=overwrite, inputs=source.files)
    with scratch_folder() as scratch:
        given = read_queries(source, scratch)
        head = load(head, backbone=backbone, dtype=dtype, device=device, device_map=device_map)
        queries = head.training.unseen(given, calibrated=False)
        origins = origins_of(queries)
        clusters = _clusters(head, queries, origins)
        if len(queries) < MIN_QUESTIONS or len(set(clusters)) < FOLDS:
            raise ActcacheError(
                f"calibration needs {MIN_QUESTIONS} questions in {FOLDS} groups that the head was not trained on, "
                f"and there are {len(queries)} in {len(set(clusters))}"
            )
        features = ImageFeatures(head.backbone, lasting=True)
        raw = Predictions.of(head, queries, features, permutations=n_permutations)

    folds = _folds(clusters)
    fold_temperatures = [fit_temperatures(raw[folds != fold]) for fold in range(FOLDS)]
    before = [head.temperature(query.question) for query in queries]
    out_of_fold = [
        fold_temperatures[fold].get(kind, old) for fold, kind, old in zip(folds, raw.types, before, strict=True)
    ]
    versions = {"raw": raw, "checkpoint": raw.tempered(before), "calibrated_oof": raw.tempered(out_of_fold)}
    temperatures = _updated(head.training.temperatures, fit_temperatures(raw))
    report = {
        "temperatures": temperatures,
        "fold_temperatures": fold_temperatures,
        "questions": len(queries),
        "questions_left_out": len(given) - len(queries),
        "n_permutations": n_permutations,
        "evidence": _evidence(versions, clusters),
    }

    all_fitted = Split(training=list({query.group for query in queries}), validation=[], test=[])
    calibrated_on = head.training.calibrated_on | Seen.of(origins, all_fitted, input_digests(queries))
    head.training = replace(head.training, temperatures=temperatures, calibrated_on=calibrated_on)
    if output:
        write_calibration(output, head.network, head.training, report)
    return report


def _clusters(head: Head, queries: list[Query], origins: Origins) -> list[str]:
    """For each query, the name of what it shares a fold and a resample with."""
    if head.training.seen.shared:  # Its training was split by group alone, so its calibration is too.
        return [query.group for query in queries]
    cluster_of = origins.clusters()
    return [cluster_of[query.group] for query in queries]


def _folds(clusters: list[str]) -> np.ndarray:
    """For each query, its fold. Clusters are dealt out in the order of their digests, whatever the file's order."""
    ranked = sorted(set(clusters), key=lambda cluster: digest(cluster.encode()))
    fold_of = {cluster: rank % FOLDS for rank, cluster in enumerate(ranked)}
    return np.array([fold_of[cluster] for cluster in clusters])


def _updated(old: dict[str, float], fitted: dict[str, float]) -> dict[str, float]:
    """A fitted type loses all its old temperatures, such as that of "choice:3-5". Other types keep theirs."""
    kept = {key: value for key, value in old.items() if key.partition(":")[0] not in fitted}
    return kept | fitted


def _evidence(versions: dict[str, Predictions], clusters: list[str]) -> dict[str, Any]:
    """Each version's ECE and NLL with 95% intervals over clusters, and the paired gain in ECE."""
    evidence: dict[str, Any] = {}
    eces = {}
    for name, predictions in versions.items():
        eces[name] = np.abs(_mean_and_resamples(predictions.overconfidence, clusters)).sum(1)
        nlls = _mean_and_resamples(predictions.nll[:, None], clusters)[:, 0]
        evidence[name] = {"ece": _interval(eces[name]), "nll": _interval(nlls)}
    evidence["ece_improvement"] = _interval(eces["checkpoint"] - eces["calibrated_oof"])
    return evidence


def _mean_and_resamples(values: np.ndarray, clusters: list[str]) -> np.ndarray:
    """The columns' means, and below them their means in each resample. Every call draws the same resamples."""
    resamples: Any = group_means(values, clusters)  # It is None only with fewer clusters than there are folds.
    return np.vstack([values.mean(0), resamples])


def _interval(values: np.ndarray) -> dict[str, float]:
    """From the value itself, followed by its resamples."""
    low, high = np.percentile(values[1:], [2.5, 97.5]).tolist()
    return {"mean": float(values[0]), "ci_low": low, "ci_high": high}
