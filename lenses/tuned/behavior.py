"""When a multiple-choice answer becomes readable: what each lens gives the labels at the answer position.

The metrics are those of VLM-MCQA (github.com/DivyG007/vlm-mcqa). Two things differ. Intervals resample whole
groups, since the variants of one question are not independent. And a milestone must hold from its stage to the
last, so that an early blip does not count.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from jaxtyping import Float
from torch import Tensor

from actcache.lenses.held_out import origins_of
from actcache.lenses.tuned.lens import LOGIT_LENS, TunedLens
from actcache.lenses.tuned.vocabulary import Vocabulary
from actcache.runtime.progress import progress
from actcache.runtime.reports.tables import Summary, Table
from actcache.stats.bootstrap import group_intervals, independent_units
from actcache.store.cache import Cache

LOGIT_BYTES = 1 << 28
METRICS = {
    "accuracy": "correct",
    **{name: name for name in ("margin", "mean_label_logit", "correct_restricted_prob", "label_mass_full")},
    **{name: name for name in ("content_margin", "requested_mass_8way")},
}
MILESTONES = {
    "label_readable_stage": ("margin", 0.0),
    "content_readable_stage": ("content_margin", 0.0),
    "requested_majority_stage": ("requested_mass_8way", 0.5),
}
# Below this mean probability of any label, the model is not answering at the last position.
LEAST_LABEL_MASS = 0.05
ID_COLUMNS = ("label_ids", "content_ids", "letter_ids")
Row = dict[str, Any]


@dataclass(frozen=True)
class Behavior:
    variants: int
    groups: int
    rows: dict[str, list[Row]]
    """For the lenses "logit" and "tuned", a row for each variant and stage."""
    summary: list[Row]
    """For each lens, alphabet, metric and stage: the mean, with its 95% interval."""
    milestones: dict[str, int | None]
    """Under `lens/alphabet/milestone`, the stage from which the whole interval stays above the threshold."""
    unanswered: dict[str, Row]
    """The alphabets whose labels the model finds unlikely, which get no accuracy and no milestone. For each, the mean
    `label_mass` and the `token` that most often comes instead."""

    def describe(self) -> Summary:
        lines: Summary = [f"The answer position of {self.variants:,} variants in {self.groups:,} groups:"]
        final = {row["scheme"]: row for row in self.summary if row["metric"] == "accuracy"}
        rows = []
        for scheme, row in final.items():
            stages = [self.milestones[f"{lens}/{scheme}/label_readable_stage"] for lens in self.rows]
            missing = "too few groups" if row["ci_low"] is None else "never"
            rows.append([scheme, f"{row['mean']:.1%}", *(missing if stage is None else str(stage) for stage in stages)])
        if rows:
            lines.append(Table(["labels", "model's accuracy", *(f"readable from, {lens}" for lens in self.rows)], rows))
        for scheme, found in self.unanswered.items():
            lines.append(
                f"{scheme}: no accuracy, since the model gives the labels a probability of {found['label_mass']:.1e} "
                f"and says {found['token']!r} instead. Extract with a prefill that leads up to the label."
            )
        return lines


def study_behavior(lens: TunedLens, cache: Cache, stages: list[int], vocabulary: Vocabulary) -> Behavior | None:
    """None unless the cache has the last position of some multiple-choice example."""
    last = cache.take(cache.tokens["last"].to_numpy())
    last = last.take(last.choices["label_ids"].is_valid().to_numpy())
    if not len(last):
        return None
    stages = [*stages, cache.final_stage]
    variants = _describe(last)
    choices = last.choices.to_pylist()
    spell = lru_cache(None)(lens.spell)
    rows: dict[str, list[Row]] = {name: [] for name in ("logit", "tuned")[: 1 + (lens.name != LOGIT_LENS)]}
    with progress("answers", len(last) * len(stages), "states") as advance:
        for stage in stages:
            h = last.states(stage).to(vocabulary.gain.device)
            for name, found in rows.items():
                z = cache.readout.standardise(h if name == "logit" else lens.translate(h, stage))
                measured = dict(_measure_all(z, choices, vocabulary))
                for at, variant in enumerate(variants):
                    text = spell(measured[at]["top_non_label_id"])
                    found.append(variant | {"stage": stage, "lens": name} | measured[at] | {"top_non_label_text": text})
            advance(len(last))
    unanswered = _unanswered([row for row in rows["logit"] if row["stage"] == cache.final_stage])
    for row in (row for found in rows.values() for row in found if row["scheme"] in unanswered):
        row["correct"] = None
    units = dict(zip((variant["group"] for variant in variants), independent_units(origins_of(last)), strict=True))
    summary = [row for found in rows.values() for row in _summarise(found, stages, units)]
    milestones = _milestones(summary)
    milestones |= {key: None for key in milestones if key.partition("/")[2].rpartition("/")[0] in unanswered}
    return Behavior(len(last), len(last.groups), rows, summary, milestones, unanswered)


def _unanswered(final_rows: list[Row]) -> dict[str, Row]:
    found = {}
    for scheme in dict.fromkeys(row["scheme"] for row in final_rows):
        rows = [row for row in final_rows if row["scheme"] == scheme]
        mass = float(np.mean([row["label_mass_full"] for row in rows]))
        if mass < LEAST_LABEL_MASS:
            ((token, _),) = Counter(row["top_non_label_text"] for row in rows).most_common(1)
            found[scheme] = {"label_mass": mass, "token": token}
    return found


def _describe(cache: Cache) -> list[Row]:
    kept = ("example_id", "group", "item_id", "label_scheme", "labels", "question_family")
    examples = cache.examples.select([name for name in kept if name in cache.examples.column_names]).to_pylist()
    return [
        {
            "variant_id": example["example_id"],
            "item_id": example.get("item_id"),
            "group": example["group"],
            "scheme": str(example.get("label_scheme") or "all"),
            "position": position,
            "family": example.get("question_family"),
        }
        for example, position in zip(examples, cache.choices["correct_index"].to_pylist(), strict=True)
    ]


def _measure_all(z: Tensor, choices: list[Row], vocabulary: Vocabulary) -> Iterator[tuple[int, Row]]:
    """Each variant's place and metrics. Variants with the same shape of ids go through together."""
    alike = defaultdict(list)
    for at, row in enumerate(choices):
        alike[tuple(len(row[name] or ()) for name in ID_COLUMNS)].append(at)
    size = max(1, LOGIT_BYTES // (4 * len(vocabulary)))
    for places in (members[at : at + size] for members in alike.values() for at in range(0, len(members), size)):
        logits = torch.cat([tile.logits(z[places]) for tile in vocabulary.tiles()], 1)
        given = (name for name in ("correct_index", *ID_COLUMNS) if choices[places[0]][name] is not None)
        ids = {name: torch.tensor([choices[at][name] for at in places], device=z.device) for name in given}
        columns = {name: value.tolist() for name, value in _measure(logits, **ids).items()}
        yield from zip(places, pa.table(columns).to_pylist(), strict=True)


def _measure(
    logits: Float[Tensor, "n vocabulary"],
    correct_index: Tensor,
    label_ids: Tensor,
    content_ids: Tensor | None = None,
    letter_ids: Tensor | None = None,
) -> dict[str, Tensor]:
    def correct(values: Tensor) -> Tensor:
        return values.gather(1, correct_index[:, None])[:, 0]

    def best_wrong(values: Tensor) -> Tensor:
        return values.scatter(1, correct_index[:, None], -torch.inf).amax(1)

    labels = logits.gather(1, label_ids)
    full, restricted = (labels - logits.logsumexp(1, keepdim=True)).exp(), labels.softmax(1)
    first, second = labels.topk(2).values.T
    found = {
        "label_logits": labels,
        "predicted_index": labels.argmax(1),
        "correct": labels.argmax(1) == correct_index,
        "correct_logit": correct(labels),
        "best_incorrect_logit": best_wrong(labels),
        "mean_label_logit": labels.mean(1),
        "margin": correct(labels) - best_wrong(labels),
        "top_gap": first - second,
        "restricted_probs": restricted,
        "correct_restricted_prob": correct(restricted),
        "label_mass_full": full.sum(1),
        "correct_prob_full": correct(full),
        "correct_rank_full": 1 + (logits > correct(labels)[:, None]).sum(1),
    }
    if content_ids is not None:
        contents = logits.gather(1, content_ids)
        found["content_logits"], found["content_margin"] = contents, correct(contents) - best_wrong(contents)
        found["content_restricted_prob"] = correct(contents.softmax(1))
    if letter_ids is not None:
        letters = logits.gather(1, letter_ids)
        requested = (labels.logsumexp(1) - letters.logsumexp(1)).sigmoid()
        found |= {"default_logits": letters, "default_mass_8way": 1 - requested, "requested_mass_8way": requested}
        found["requested_correct_minus_position_default"] = correct(labels) - correct(letters)
    other, other_id = logits.scatter_(1, label_ids, -torch.inf).max(1)
    return found | {"global_top_is_label": first >= other, "top_non_label_id": other_id, "top_non_label_logit": other}


def _summarise(rows: list[Row], stages: list[int], units: dict[str, str]) -> Iterator[Row]:
    """`units` gives what each group is resampled with."""
    for scheme in dict.fromkeys(row["scheme"] for row in rows):
        for metric, key in METRICS.items():
            if having := [row for row in rows if row["scheme"] == scheme and row.get(key) is not None]:
                values = np.array([row[key] for row in having], float).reshape(len(stages), -1).T
                groups = [units[row["group"]] for row in having[: len(values)]]
                shared = {"lens": rows[0]["lens"], "scheme": scheme, "metric": metric}
                sizes = {"n": len(values), "groups": len(set(groups))}
                for stage, interval in zip(stages, group_intervals(values, groups), strict=True):
                    yield shared | {"stage": stage} | interval._asdict() | sizes


def _milestones(summary: list[Row]) -> dict[str, int | None]:
    reached: dict[str, int | None] = {}
    for milestone, (metric, threshold) in MILESTONES.items():
        for row in (row for row in summary if row["metric"] == metric):
            key = f"{row['lens']}/{row['scheme']}/{milestone}"
            if row["ci_low"] is None or min(row["mean"], row["ci_low"]) <= threshold:
                reached[key] = None
            elif reached.get(key) is None:
                reached[key] = row["stage"]
    return reached
