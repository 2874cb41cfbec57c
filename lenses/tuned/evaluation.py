"""How close a lens comes to the model's final distribution, stage by stage, beside the logit lens."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actcache.lenses.held_out import HeldOut, describe_scope
from actcache.lenses.tuned.behavior import Behavior, study_behavior
from actcache.lenses.tuned.divergence import Teacher, divergence
from actcache.lenses.tuned.lens import TunedLens
from actcache.lenses.tuned.vocabulary import Softmax, Vocabulary
from actcache.runtime.folders import Location
from actcache.runtime.progress import progress
from actcache.runtime.reports.metrics import write_report
from actcache.runtime.reports.tables import Summary, Table, csv_table, json_lines
from actcache.runtime.text.roles import ROLES
from actcache.store.cache import Cache

METRICS = ("kl", "top1", "entropy", "cross_entropy")
PREFIXES = ("", "logit_lens_", "model_")
SUBSETS = ("all", "last", *ROLES)
REPORT_FILES = ("lens.png", "behavior.png", "behavior.csv", "lens_behavior_logit.jsonl", "lens_behavior_tuned.jsonl")
BLOCK_BYTES = 1 << 26
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Evaluation:
    model: str
    lens: str
    causal: bool
    tokens: int
    groups: int
    groups_left_out: int
    """How many of the cache's groups the lens was fitted or validated on."""
    tokens_left_out: int
    """How many of the other groups' states it was fitted on too, as it is on a template's opening."""
    stages: Rows
    """For each stage, the mean of each metric over the tokens. All but top-1 agreement are in nats."""
    last_position: Rows
    """The same over each example's last position alone."""
    roles: dict[str, Rows]
    """The same for each role."""
    behavior: Behavior | None
    """For multiple-choice examples."""

    def save(self, location: Location, *, overwrite: bool = False) -> None:
        from actcache.lenses.tuned.figures import draw_behavior, draw_evaluation

        metrics, files = dict(vars(self)), {"lens.png": draw_evaluation(self)}
        if behavior := self.behavior:
            metrics["behavior"] = {name: value for name, value in vars(behavior).items() if name != "rows"}
            files["behavior.png"] = draw_behavior(behavior, self.model, self.lens)
            files["behavior.csv"] = csv_table(behavior.summary)
            files |= {f"lens_behavior_{name}.jsonl": json_lines(rows) for name, rows in behavior.rows.items()}
        write_report(location, metrics, files, overwrite)

    def summary(self) -> Summary:
        scope = describe_scope(self.groups, self.groups_left_out, self.tokens_left_out)
        lines: Summary = [f"{self.tokens:,} tokens of {scope}. KL is in nats.", _stage_table(self.stages)]
        if not self.causal and self.last_position:
            lines.append("Some of those positions see later tokens. The last position alone, which sees none:")
            lines.append(_stage_table(self.last_position))
        return lines + (self.behavior.describe() if self.behavior else [])


def evaluate_tuned(lens: TunedLens, held_out: HeldOut, stages: list[int], device: torch.device) -> Evaluation:
    cache = held_out.cache
    # The lens's own softcap, which another tool may have fitted it with, holds for the final distribution too.
    vocabulary = replace(Vocabulary.of(cache.readout, device), softcap=lens.readout.softcap)
    means = _score(lens, cache, stages, vocabulary)
    return Evaluation(
        model=lens.model.name,
        lens=lens.name,
        causal=cache.causal,
        tokens=len(cache),
        groups=len(cache.groups),
        groups_left_out=held_out.groups_left_out,
        tokens_left_out=held_out.tokens_left_out,
        stages=means["all"],
        last_position=means.get("last", []),
        roles={role: means[role] for role in ROLES if role in means},
        behavior=study_behavior(lens, cache, stages, vocabulary),
    )


def _stage_table(stages: Rows) -> Table:
    layout = "{stage} {kl:.4f} {top1:.1%} {logit_lens_kl:.4f} {logit_lens_top1:.1%}"
    header = "stage", "KL", "top-1", "logit lens KL", "logit lens top-1"
    return Table(header, [layout.format(**row).split() for row in stages])


def _score(lens: TunedLens, cache: Cache, stages: list[int], vocabulary: Vocabulary) -> dict[str, Rows]:
    """The metrics' means over each of SUBSETS that has any token."""
    device, readout = vocabulary.gain.device, cache.readout
    sums = np.zeros((len(SUBSETS), len(stages), len(PREFIXES), len(METRICS)))
    counts = np.zeros((len(SUBSETS), len(METRICS)))
    with progress("eval", len(cache) * len(stages), "states") as advance:
        for block in map(cache.take, cache.blocks(BLOCK_BYTES // (4 * cache.header.model.width))):
            final = readout.standardise(block.states(cache.final_stage).to(device))
            teacher = Teacher.of(final, vocabulary, report=True)
            roles, last = (block.tokens[name].to_numpy() for name in ("role", "last"))
            following = torch.tensor(block.tokens["next_token_id"].fill_null(-1).to_numpy(), device=device)
            members = np.array([np.ones(len(block)), last, *(roles == role for role in ROLES)])
            counted = np.ones((len(block), len(METRICS)))
            counted[:, -1] = (following >= 0).cpu().numpy()
            counts += members @ counted
            upcoming = vocabulary[following.clamp_min(0)]
            own = _metrics(final, torch.zeros_like(final[:, 0]), teacher.softmax, teacher, upcoming) * counted
            for slot, stage in enumerate(stages):
                h = block.states(stage).to(device).float()
                z = readout.standardise(
                    torch.stack([h] if lens.translators[stage] is None else [lens.translate(h, stage), h])
                )
                kl, _, softmax = divergence(z, teacher, vocabulary, report=True)
                found = _metrics(z, kl, softmax, teacher, upcoming) * counted
                sums[:, slot] += np.einsum("st,ltm->slm", members, np.stack([found[0], found[-1], own]))
                advance(len(block))
    return {
        name: [{"stage": stage} | _means(totals, count) for stage, totals in zip(stages, total, strict=True)]
        for name, total, count in zip(SUBSETS, sums, counts, strict=True)
        if count[0]
    }


def _metrics(z: Tensor, kl: Tensor, softmax: Softmax, teacher: Teacher, upcoming: Vocabulary) -> np.ndarray:
    """[..., tokens, METRICS]. `upcoming` has a row for each token: that of the token after it."""
    logit = upcoming.capped((z * (upcoming.gain * upcoming.weight)).sum(-1))
    columns = kl, softmax.top == teacher.softmax.top, softmax.entropy, softmax.logsumexp - logit
    return torch.stack(columns, -1).cpu().numpy()


def _means(totals: np.ndarray, counts: np.ndarray) -> dict[str, float | None]:
    return {
        prefix + metric: float(total / count) if count else None
        for prefix, row in zip(PREFIXES, totals, strict=True)
        for metric, total, count in zip(METRICS, row, counts, strict=True)
        if prefix != "model_" or "entropy" in metric
    }
