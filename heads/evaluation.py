"""Score a head on questions that it has never seen, with two controls: reversed options, and the wrong image."""

import random
from typing import Any

import numpy as np

from actcache.data.sources import Data
from actcache.heads.datasets import Item, open_questions, read_items
from actcache.heads.files import load
from actcache.heads.laya import Head
from actcache.heads.metrics import BINS, Answers
from actcache.heads.settings import TYPES
from actcache.runtime.errors import ActcacheError, require_positive
from actcache.runtime.folders import Location
from actcache.runtime.reports.metrics import claim_report, write_report
from actcache.runtime.scratch import scratch_folder
from actcache.tracing.features import ImageFeatures


def evaluate(
    head: Head | Location,
    data: Data,
    out: Location | None = None,
    *,
    n_permutations: int = 1,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """The metrics over all questions and by type. `out` gets them and a reliability diagram; options go to `load`."""
    require_positive(n_permutations=n_permutations)
    source = open_questions(data)
    if out is not None:
        claim_report(out, ["reliability.png"], overwrite, [head, *source.files])
    with scratch_folder() as scratch:
        given, head = read_items(source, scratch), load(head, **options)
        if not (items := head.training.unseen(given)):
            raise ActcacheError(
                "the head was trained or calibrated on every one of these questions; evaluate it on others"
            )
        features = ImageFeatures(head.backbone, lasting=True)
        raw = Answers.of(head, items, features, permutations=n_permutations)
        # Several orders include the reversal, so reversing them would test nothing.
        turned = Answers.of(head, items, features, reverse=True) if n_permutations == 1 else None
        misled, swapped = np.full(len(items), np.nan), _with_other_images(items)
        if swapped:
            wrong = Answers.of(head, list(swapped.values()), features, permutations=n_permutations)
            misled[list(swapped)] = wrong.correct
        truncated = sum(bool(head.lay_out(item, features).truncated) for item in items)
    answers = raw.tempered([head.temperature(item.question) for item in items])
    chance = np.array([1 / len(item.question.names) for item in items])

    def metrics(chosen: np.ndarray) -> dict[str, Any]:
        control = misled[chosen & ~np.isnan(misled)]
        return answers[chosen].summary() | {
            "uncalibrated_ece": raw[chosen].summary()["ece"],
            "flip_rate": float((turned.choices != raw.choices)[chosen].mean()) if turned else None,
            "shuffled_image_accuracy": float(control.mean()) if len(control) else None,
            "chance": float(chance[chosen].mean()),
        }

    result = metrics(np.ones(len(items), bool)) | {
        "questions_left_out": len(given) - len(items),
        "truncated": truncated,
    }
    result["types"] = {kind: metrics(answers.types == kind) for kind in TYPES if kind in answers.types}
    if out is not None:
        write_report(out, result, {"reliability.png": _draw(raw, answers)}, overwrite)
    return result


def _with_other_images(items: list[Item]) -> dict[int, Item]:
    """Each question that has images, with those of another state in their place."""
    sets = list({item.state.image_key: item.state.images for item in items if item.state.images}.items())
    random.Random(0).shuffle(sets)
    others = {key: sets[at - 1][1] for at, (key, _) in enumerate(sets)} if len(sets) > 1 else {}
    having = ((at, item) for at, item in enumerate(items) if item.state.image_key in others)
    return {at: item._replace(state=item.state._replace(images=others[item.state.image_key])) for at, item in having}


def _draw(raw: Answers, tempered: Answers) -> bytes:
    from matplotlib.ticker import AutoLocator

    from actcache.runtime.reports.figures import BLUE, GREY, VERMILION, panels, to_bytes

    kinds = [kind for kind in TYPES if kind in raw.types]
    figure, (row,) = panels("Reliability; a marker's area is its share of the questions", 1, len(kinds), "confidence")
    for axes, kind in zip(row, kinds, strict=True):
        axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
        for name, every, colour in (("raw", raw, VERMILION), ("calibrated", tempered, BLUE)):
            answers = every[every.types == kind]
            counts = np.bincount(answers.bins, minlength=BINS)
            x, y = (
                np.bincount(answers.bins, each, BINS)[counts > 0] / counts[counts > 0]
                for each in (answers.confidence, answers.correct)
            )
            axes.scatter(x, y, 600 * counts[counts > 0] / len(answers), colour, alpha=0.6, linewidths=0)
            axes.plot(x, y, color=colour, linewidth=0.8, label=f"{name}: ECE {answers.summary()['ece']:.3f}")
        axes.set_title(f"{kind} ({len(answers):,})", fontsize=10)
        axes.xaxis.set_major_locator(AutoLocator())
        axes.legend(frameon=False, loc="upper left")
    row[0].set_ylabel("accuracy")
    return to_bytes(figure)
