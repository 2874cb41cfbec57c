"""When a multiple-choice answer becomes readable: what each lens gives the labels at the answer position.

The metrics are those of VLM-MCQA (github.com/DivyG007/vlm-mcqa). Two things differ. Intervals resample whole
groups, since the variants of one question are not independent. And a milestone must hold from its stage to the
last, so that an early blip does not count. A `scheme` is an alphabet of labels, such as letters or numbers.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from einops import rearrange

from actcache.lenses.held_out import origins_of
from actcache.lenses.tuned.forced_lead import ForcedLead, forced_leads
from actcache.lenses.tuned.label_metrics import measure_labels
from actcache.lenses.tuned.lens import LOGIT_LENS, TunedLens
from actcache.lenses.tuned.vocabulary import Vocabulary
from actcache.runtime.progress import progress
from actcache.runtime.reports.tables import Summary, Table
from actcache.stats.bootstrap import group_intervals, independent_units
from actcache.store.cache import Cache

# Each metric of the summary, and the key of the variants' rows that it is the mean of.
METRICS = {
    "accuracy": "correct",
    "margin": "margin",
    "mean_label_logit": "mean_label_logit",
    "correct_restricted_prob": "correct_restricted_prob",
    "label_mass_full": "label_mass_full",
    "content_margin": "content_margin",
    "requested_mass_8way": "requested_mass_8way",
}
# Each milestone's metric and threshold.
MILESTONES = {
    "label_readable_stage": ("margin", 0.0),
    "content_readable_stage": ("content_margin", 0.0),
    "requested_majority_stage": ("requested_mass_8way", 0.5),
}
# Below this mean probability of any label, the model is not answering at the last position.
LEAST_LABEL_MASS = 0.05
# These reach the rows under names of their own.
NAMED_COLUMNS = ("example_id", "group", "item_id", "label_scheme", "question_family")
LONGEST_VALUE = 120


@dataclass(frozen=True, repr=False)
class Behavior:
    variants: int
    groups: int
    rows: dict[str, list[dict[str, Any]]]
    """For the lenses "logit" and "tuned", a row for each variant and stage."""
    summary: list[dict[str, Any]]
    """For each lens, alphabet, metric and stage: the mean, with its 95% interval."""
    milestones: dict[str, int | None]
    """Under `lens/alphabet/milestone`, the stage from which the whole interval stays above the threshold."""
    unanswered: dict[str, dict[str, Any]]
    """The alphabets whose labels the model finds unlikely, which get no accuracy and no milestone. For each, the mean
    `label_mass`, a forced lead's probability included, and the `token` that most often comes instead. The mass is None
    where the cache cannot give it, and the other alphabets decided."""
    unchecked: list[str]
    """The alphabets that are scored after a forced lead whose probability the cache cannot give."""

    def __repr__(self) -> str:
        return f"<Behavior of {self.variants:,} variants in {self.groups:,} groups: see summary and milestones>"

    def describe(self) -> Summary:
        lines: Summary = [f"The answer position of {self.variants:,} variants in {self.groups:,} groups:"]
        table = self._accuracy_table()
        if table:
            lines.append(table)
        for scheme, found in self.unanswered.items():
            if found["label_mass"] is None:
                cause = "finds the other alphabets' labels unlikely"
            else:
                cause = f"gives the labels a probability of {found['label_mass']:.1e}"
            lines.append(
                f"{scheme}: no accuracy, since the model {cause} and says {found['token']!r} instead. "
                "Extract with a prefill that leads up to the label."
            )
        for scheme in self.unchecked:
            lines.append(
                f"{scheme}: read after a token that all its labels begin with. This cache lacks the position before "
                "that token, so it cannot tell whether the model would say it. Extract the text positions to check."
            )
        return lines

    def _accuracy_table(self) -> Table | None:
        # The summary goes by stage, so the final stage's row is the one that stays.
        final_rows = {row["scheme"]: row for row in self.summary if row["metric"] == "accuracy"}
        lines = []
        for scheme, row in final_rows.items():
            no_milestone = "too few groups" if row["ci_low"] is None else "never"
            stages = [self.milestones[f"{lens}/{scheme}/label_readable_stage"] for lens in self.rows]
            readable_from = [no_milestone if stage is None else str(stage) for stage in stages]
            lines.append([scheme, f"{row['mean']:.1%}", *readable_from])
        header = ["labels", "model's accuracy", *(f"readable from, {lens}" for lens in self.rows)]
        return Table(header, lines) if lines else None


def study_behavior(lens: TunedLens, cache: Cache, stages: list[int], vocabulary: Vocabulary) -> Behavior | None:
    """None unless the cache has the last position of some multiple-choice example."""
    last = cache.take(cache.tokens["last"].to_numpy())
    last = last.take(last.choices["label_ids"].is_valid().to_numpy())
    if not len(last):
        return None
    stages = [*stages, cache.final_stage]
    leads = forced_leads(last, vocabulary)
    variants = _describe_variants(last, leads)
    rows = _measure_stages(lens, last, variants, stages, vocabulary)

    final_rows = rows["logit"][-len(last) :]
    unanswered, unchecked = _check_schemes(final_rows, leads)
    for lens_rows in rows.values():
        for row in lens_rows:
            if row["scheme"] in unanswered:
                row["correct"] = None

    groups = [variant["group"] for variant in variants]
    unit_of_group = dict(zip(groups, independent_units(origins_of(last)), strict=True))
    summary = [row for lens_rows in rows.values() for row in _summarise(lens_rows, stages, unit_of_group)]
    milestones = _milestones(summary)
    milestones |= dict.fromkeys(_milestones([row for row in summary if row["scheme"] in unanswered]))
    return Behavior(
        variants=len(last),
        groups=len(last.groups),
        rows=rows,
        summary=summary,
        milestones=milestones,
        unanswered=unanswered,
        unchecked=unchecked,
    )


def _is_brief(column: pa.ChunkedArray) -> bool:
    """A row is written for every stage, so a prompt or an explanation would swell the file."""
    if pa.types.is_string(column.type):
        return (pc.max(pc.utf8_length(column)).as_py() or 0) <= LONGEST_VALUE
    return not pa.types.is_nested(column.type)


def _describe_variants(last: Cache, leads: list[ForcedLead]) -> list[dict[str, Any]]:
    """What each variant's rows have at every stage. The user's own columns come too, if their values are short."""
    names = [name for name in last.examples.column_names if name in NAMED_COLUMNS or _is_brief(last.examples[name])]
    examples = last.examples.select(names).to_pylist()
    correct_indices = last.choices["correct_index"].to_pylist()
    return [
        {name: value for name, value in example.items() if name not in NAMED_COLUMNS}
        | {
            "variant_id": example["example_id"],
            "item_id": example.get("item_id"),
            "group": example["group"],
            "scheme": str(example.get("label_scheme") or "all"),
            "position": correct_index,
            "family": example.get("question_family"),
            "lead_probability": lead.probability,
        }
        for example, correct_index, lead in zip(examples, correct_indices, leads, strict=True)
    ]


def _measure_stages(
    lens: TunedLens, last: Cache, variants: list[dict[str, Any]], stages: list[int], vocabulary: Vocabulary
) -> dict[str, list[dict[str, Any]]]:
    """For each lens, a row for each stage and variant, in that order."""
    choices = last.choices.to_pylist()
    spell = lru_cache(None)(lens.spell)
    rows: dict[str, list[dict[str, Any]]] = {"logit": []}
    if lens.name != LOGIT_LENS:
        rows["tuned"] = []
    with progress("answers", len(last) * len(stages), "states") as advance:
        for stage in stages:
            h = last.states(stage).to(vocabulary.device)
            for name, lens_rows in rows.items():
                z = last.readout.standardise(h if name == "logit" else lens.translate(h, stage))
                for variant, metrics in zip(variants, measure_labels(z, choices, vocabulary), strict=True):
                    metrics["top_non_label_text"] = spell(metrics["top_non_label_id"])
                    lens_rows.append(variant | {"stage": stage, "lens": name} | metrics)
            advance(len(last))
    return rows


def _check_schemes(
    final_rows: list[dict[str, Any]], leads: list[ForcedLead]
) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """`Behavior.unanswered` and `Behavior.unchecked`, from the model's own distribution at each variant."""
    masses = defaultdict(list)
    other_tokens: dict[str, Counter[str]] = defaultdict(Counter)
    unknown_lead = set()
    for row, lead in zip(final_rows, leads, strict=True):
        scheme = row["scheme"]
        mass = row["label_mass_full"]
        if lead.probability is None:  # Then the mass after the lead is an upper bound.
            unknown_lead.add(scheme)
        else:
            mass *= lead.probability
        masses[scheme].append(mass)
        other_tokens[scheme][lead.instead or row["top_non_label_text"]] += 1

    unanswered: dict[str, dict[str, Any]] = {}
    for scheme, values in masses.items():
        if fmean(values) < LEAST_LABEL_MASS:
            unanswered[scheme] = {"label_mass": fmean(values), "token": _commonest(other_tokens[scheme])}
    unchecked = sorted(unknown_lead.difference(unanswered))
    # A model that goes on with other words after every alphabet that can be checked does so after the rest too.
    checked = [scheme for scheme in masses if scheme not in unknown_lead]
    if checked and all(scheme in unanswered for scheme in checked):
        token = _commonest(sum((other_tokens[scheme] for scheme in checked), Counter()))
        unanswered |= {scheme: {"label_mass": None, "token": token} for scheme in unchecked}
        unchecked = []
    return unanswered, unchecked


def _commonest(tokens: Counter[str]) -> str:
    return tokens.most_common(1)[0][0]


def _summarise(
    rows: list[dict[str, Any]], stages: list[int], unit_of_group: dict[str, str]
) -> Iterator[dict[str, Any]]:
    """One lens's part of `Behavior.summary`. The groups of one unit are resampled together."""
    for scheme in dict.fromkeys(row["scheme"] for row in rows):
        for metric, key in METRICS.items():
            measured = [row for row in rows if row["scheme"] == scheme and row.get(key) is not None]
            if not measured:
                continue
            values = np.array([row[key] for row in measured], float)
            values = rearrange(values, "(stages variants) -> variants stages", stages=len(stages))
            units = [unit_of_group[row["group"]] for row in measured[: len(values)]]
            names = {"lens": rows[0]["lens"], "scheme": scheme, "metric": metric}
            sizes = {"n": len(values), "groups": len(set(units))}
            for stage, interval in zip(stages, group_intervals(values, units), strict=True):
                yield names | {"stage": stage} | interval._asdict() | sizes


def _milestones(summary: list[dict[str, Any]]) -> dict[str, int | None]:
    reached: dict[str, int | None] = {}
    for milestone, (metric, threshold) in MILESTONES.items():
        for row in summary:
            if row["metric"] != metric:
                continue
            key = f"{row['lens']}/{row['scheme']}/{milestone}"
            if row["ci_low"] is None or min(row["mean"], row["ci_low"]) <= threshold:
                reached[key] = None
            elif reached.get(key) is None:
                reached[key] = row["stage"]
    return reached
