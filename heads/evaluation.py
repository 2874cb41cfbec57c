"""Score a head on questions that it has never seen, with two controls: reversed options, and the wrong image."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from actcache.data.sources import Data
from actcache.heads.datasets import Query, open_questions, read_queries
from actcache.heads.head import Head
from actcache.heads.loading import LOADING_HELP, load
from actcache.heads.metrics import BINS, Predictions
from actcache.heads.settings import N_PERMUTATIONS, PERMUTATIONS_HELP, TYPES
from actcache.runtime.errors import ActcacheError, require_positive
from actcache.runtime.folders import Location
from actcache.runtime.options import checks_options, with_help
from actcache.runtime.reports.metrics import claim_report, write_report
from actcache.runtime.scratch import scratch_folder
from actcache.tracing.features import ImageFeatures
from actcache.tracing.settings import ModelSettings

FIGURE_FILE = "reliability.png"
LARGEST_MARKER = 600


@checks_options
@with_help(permutations=PERMUTATIONS_HELP, loading=LOADING_HELP)
def evaluate(
    head: Head | Location,
    data: Data,
    out: Location | None = None,
    *,
    n_permutations: int = N_PERMUTATIONS,
    backbone: Location | None = None,
    dtype: str = ModelSettings.dtype,
    device: str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Score a head on the questions that it was neither trained nor calibrated on.

    The result has `accuracy`, `nll`, `ece` and `chance`, and the controls `flip_rate` (the options reversed) and
    `shuffled_image_accuracy` (another state's images), over all questions and again under `types`.

    Args:
        head: A head, or its folder.
        data: A file or records of labelled questions. `questions_left_out` counts those that the head has seen.
        out: A folder for `metrics.json` and `reliability.png`.
        {permutations}
        {loading}
        overwrite: Replace a report that actcache wrote there.

    Example:
        >>> actcache.heads.evaluate("runs/head", "test.jsonl")["accuracy"]
    """
    require_positive(n_permutations=n_permutations)
    source = open_questions(data)
    if out is not None:
        claim_report(out, [FIGURE_FILE], overwrite, [head, *source.files])
    with scratch_folder() as scratch:
        given = read_queries(source, scratch)
        head = load(head, backbone=backbone, dtype=dtype, device=device, device_map=device_map)
        queries = head.training.unseen(given)
        if not queries:
            raise ActcacheError(
                "the head was trained or calibrated on every one of these questions; evaluate it on others"
            )
        features = ImageFeatures(head.backbone, lasting=True)
        raw = Predictions.of(head, queries, features, permutations=n_permutations)
        flipped = np.full(len(queries), np.nan)
        if n_permutations == 1:  # Several orders include the reversal, so reversing them would test nothing.
            flipped[:] = Predictions.of(head, queries, features, reverse=True).choices != raw.choices
        correct_with_wrong_image = np.full(len(queries), np.nan)
        if swapped := _with_other_images(queries):
            misled = Predictions.of(head, list(swapped.values()), features, permutations=n_permutations)
            correct_with_wrong_image[list(swapped)] = misled.correct
        truncated = sum(bool(head.lay_out(query, features).truncated) for query in queries)
    calibrated = raw.tempered([head.temperature(query.question) for query in queries])
    chance = np.array([1 / len(query.question.names) for query in queries])

    def metrics(chosen: np.ndarray) -> dict[str, Any]:
        return calibrated[chosen].summary() | {
            "uncalibrated_ece": raw[chosen].ece,
            "flip_rate": _mean_of_measured(flipped[chosen]),
            "shuffled_image_accuracy": _mean_of_measured(correct_with_wrong_image[chosen]),
            "chance": float(chance[chosen].mean()),
        }

    result = metrics(np.ones(len(queries), bool))
    result["questions_left_out"] = len(given) - len(queries)
    result["truncated"] = truncated
    result["types"] = {kind: metrics(raw.types == kind) for kind in TYPES if kind in raw.types}
    if out is not None:
        write_report(out, result, {FIGURE_FILE: _draw_reliability(raw, calibrated)}, overwrite)
    return result


def _mean_of_measured(values: np.ndarray) -> float | None:
    """NaN marks a question that a control does not apply to."""
    measured = values[~np.isnan(values)]
    return float(measured.mean()) if len(measured) else None


def _with_other_images(queries: list[Query]) -> dict[int, Query]:
    """By index, each query that has images, with those of another state in their place."""
    images_of = {query.state.image_key: query.state.images for query in queries if query.state.images}
    if len(images_of) < 2:
        return {}
    keys = list(images_of)
    random.Random(0).shuffle(keys)
    replacements = {key: images_of[keys[index - 1]] for index, key in enumerate(keys)}
    swapped = {}
    for index, query in enumerate(queries):
        if query.state.images:
            state = query.state._replace(images=replacements[query.state.image_key])
            swapped[index] = query._replace(state=state)
    return swapped


def _draw_reliability(raw: Predictions, calibrated: Predictions) -> bytes:
    from matplotlib.ticker import AutoLocator

    from actcache.runtime.reports.figures import BLUE, GREY, VERMILION, panels, to_bytes

    kinds = [kind for kind in TYPES if kind in raw.types]
    figure, (row,) = panels("Reliability; a marker's area is its share of the questions", 1, len(kinds), "confidence")
    for axes, kind in zip(row, kinds, strict=True):
        axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
        _draw_curve(axes, raw.of_type(kind), "raw", VERMILION)
        _draw_curve(axes, calibrated.of_type(kind), "calibrated", BLUE)
        axes.set_title(f"{kind} ({len(raw.of_type(kind)):,})", fontsize=10)
        axes.xaxis.set_major_locator(AutoLocator())
        axes.legend(frameon=False, loc="upper left")
    row[0].set_ylabel("accuracy")
    return to_bytes(figure)


def _draw_curve(axes: Any, predictions: Predictions, name: str, colour: str) -> None:
    from sklearn.calibration import calibration_curve

    accuracy, confidence = calibration_curve(predictions.correct, predictions.confidence, pos_label=True, n_bins=BINS)
    _, counts = np.unique(predictions.bins, return_counts=True)
    areas = LARGEST_MARKER * counts / len(predictions)
    axes.scatter(confidence, accuracy, s=areas, color=colour, alpha=0.6, linewidths=0)
    axes.plot(confidence, accuracy, color=colour, linewidth=0.8, label=f"{name}: ECE {predictions.ece:.3f}")
