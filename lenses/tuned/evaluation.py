"""How close a lens comes to the model's final distribution, stage by stage, beside the logit lens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from einops import einsum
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

# A key of the results is one of PREFIXES, for the lens, the logit lens or the model, and then one of METRICS.
METRICS = ("kl", "top1", "entropy", "cross_entropy")
PREFIXES = ("", "logit_lens_", "model_")
SUBSETS = ("all", "last", *ROLES)
REPORT_FILES = ("lens.png", "behavior.png", "behavior.csv", "lens_behavior_logit.jsonl", "lens_behavior_tuned.jsonl")
BLOCK_BYTES = 1 << 26
StageMeans = list[dict[str, Any]]
"""A dict for each stage, with its `stage` and the metrics' means."""


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The scores of a tuned or logit lens, as `metrics.json` has them."""

    model: str
    lens: str
    causal: bool
    tokens: int
    groups: int
    groups_left_out: int
    """How many of the cache's groups the lens was fitted or validated on."""
    tokens_left_out: int
    """How many of the other groups' states it was fitted on too, as it is on a template's opening."""
    stages: StageMeans
    """For each stage, the mean of each metric over the tokens. All but top-1 agreement are in nats."""
    last_position: StageMeans
    """The same over each example's last position alone."""
    roles: dict[str, StageMeans]
    """The same for each role."""
    behavior: Behavior | None
    """For multiple-choice examples."""

    def __repr__(self) -> str:
        return f"<Evaluation of the {self.lens} on {self.tokens:,} tokens: see stages, last_position, roles, behavior>"

    def save(self, location: Location, *, overwrite: bool = False) -> None:
        """Write `metrics.json`, the tables and the figures into a folder."""
        from actcache.lenses.tuned.figures import draw_behavior, draw_stages  # matplotlib is slow to import.

        held_out = "held-out " if self.groups_left_out else ""
        title = f"{self.model}: {self.tokens:,} tokens of {self.groups:,} {held_out}groups"
        files = {"lens.png": draw_stages(title, self.lens, self.stages, [] if self.causal else self.last_position)}
        metrics = dict(vars(self))
        if behavior := self.behavior:
            metrics["behavior"] = {name: value for name, value in vars(behavior).items() if name != "rows"}
            files["behavior.png"] = draw_behavior(behavior, self.model, self.lens)
            files["behavior.csv"] = csv_table(behavior.summary)
            for name, rows in behavior.rows.items():
                files[f"lens_behavior_{name}.jsonl"] = json_lines(rows)
        write_report(location, metrics, files, overwrite)

    def summary(self) -> Summary:
        scope = describe_scope(self.groups, self.groups_left_out, self.tokens_left_out)
        lines: Summary = [f"{self.tokens:,} tokens of {scope}. KL is in nats.", _stage_table(self.stages)]
        if not self.causal and self.last_position:
            lines.append("Some of those positions see later tokens. The last position alone, which sees none:")
            lines.append(_stage_table(self.last_position))
        if self.behavior:
            lines += self.behavior.describe()
        return lines


def evaluate_tuned(lens: TunedLens, held_out: HeldOut, stages: list[int], device: torch.device) -> Evaluation:
    cache = held_out.cache
    # The lens's own softcap, which another tool may have fitted it with, holds for the final distribution too.
    vocabulary = replace(Vocabulary.of(cache.readout, device), softcap=lens.readout.softcap)
    means = _subset_means(lens, cache, stages, vocabulary)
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


def _stage_table(stages: StageMeans) -> Table:
    layout = "{stage} {kl:.4f} {top1:.1%} {logit_lens_kl:.4f} {logit_lens_top1:.1%}"
    header = "stage", "KL", "top-1", "logit lens KL", "logit lens top-1"
    return Table(header, [layout.format(**row).split() for row in stages])


def _subset_means(lens: TunedLens, cache: Cache, stages: list[int], vocabulary: Vocabulary) -> dict[str, StageMeans]:
    """The metrics' means over each of SUBSETS that has any token."""
    sums = np.zeros((len(SUBSETS), len(stages), len(PREFIXES), len(METRICS)))
    counts = np.zeros((len(SUBSETS), len(METRICS)))
    with progress("eval", len(cache) * len(stages), "states") as advance:
        for rows in cache.blocks(BLOCK_BYTES // (4 * cache.header.model.width)):
            block = cache.take(rows)
            members = _subset_members(block)
            next_ids = block.tokens["next_token_id"].fill_null(-1).to_numpy()
            counted = np.ones((len(block), len(METRICS)))
            counted[:, METRICS.index("cross_entropy")] = next_ids >= 0
            counts += members @ counted
            next_tokens = torch.tensor(next_ids.clip(0), device=vocabulary.device)
            for place, values in enumerate(_token_metrics(lens, block, stages, next_tokens, vocabulary)):
                pattern = "subsets tokens, prefixes tokens metrics -> subsets prefixes metrics"
                sums[:, place] += einsum(members, values * counted, pattern)
                advance(len(block))
    means = {}
    for name, subset_sums, subset_counts in zip(SUBSETS, sums, counts, strict=True):
        if subset_counts[0]:
            means[name] = [
                {"stage": stage} | _named_means(stage_sums, subset_counts)
                for stage, stage_sums in zip(stages, subset_sums, strict=True)
            ]
    return means


def _subset_members(block: Cache) -> np.ndarray:
    """[SUBSETS, tokens]: 1 where the token is in the subset."""
    roles = block.tokens["role"].to_numpy()
    return np.array([np.ones(len(block)), block.tokens["last"].to_numpy(), *(roles == role for role in ROLES)])


def _token_metrics(
    lens: TunedLens, block: Cache, stages: list[int], next_tokens: Tensor, vocabulary: Vocabulary
) -> Iterator[np.ndarray]:
    """For each stage, [PREFIXES, tokens, METRICS]."""
    final = block.readout.standardise(block.states(block.final_stage).to(vocabulary.device))
    teacher = Teacher.of(final, vocabulary, statistics=True)

    def metrics(z: Tensor, kl: Tensor, softmax: Softmax) -> np.ndarray:
        top1 = softmax.top == teacher.softmax.top
        cross_entropy = softmax.logsumexp - vocabulary.logit_of(next_tokens, z)
        return torch.stack([kl, top1, softmax.entropy, cross_entropy], -1).cpu().numpy()

    of_model = metrics(final, torch.zeros_like(teacher.softmax.logsumexp), teacher.softmax)
    for stage in stages:
        h = block.states(stage).to(vocabulary.device).float()
        # Where the lens is the logit lens, one pass serves for both.
        readings = [h] if lens.translators[stage] is None else [lens.translate(h, stage), h]
        z = block.readout.standardise(torch.stack(readings))
        kl, _, softmax = divergence(z, teacher, vocabulary, statistics=True)
        of_lenses = metrics(z, kl, softmax)
        yield np.stack([of_lenses[0], of_lenses[-1], of_model])


def _named_means(sums: np.ndarray, counts: np.ndarray) -> dict[str, float | None]:
    means = {}
    for prefix, row in zip(PREFIXES, sums, strict=True):
        for metric, total, count in zip(METRICS, row, counts, strict=True):
            if prefix == "model_" and metric in ("kl", "top1"):  # These would compare the model with itself.
                continue
            means[prefix + metric] = float(total / count) if count else None
    return means
