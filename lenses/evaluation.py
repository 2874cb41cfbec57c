"""How close a lens comes to the model's final distribution, stage by stage, beside the logit lens."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

import actcache
from actcache.lenses.divergence import Teacher, divergence
from actcache.lenses.files import load
from actcache.lenses.tuned import TunedLens, logit_lens
from actcache.lenses.vocabulary import Vocabulary
from actcache.runtime.devices import choose_device
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.progress import progress
from actcache.runtime.stages import StageSpec, choose_stages
from actcache.store.cache import Cache
from actcache.store.header import ROLES

METRICS_FILE = "metrics.json"
FIGURE_FILE = "lens.png"
METRICS = ("kl", "top1", "logit_lens_kl", "logit_lens_top1")
SUBSETS = ("all", "last", *ROLES)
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
    stages: Rows
    """For each stage, the mean over tokens of KL(final || lens) in nats and of top-1 agreement."""
    last_position: Rows
    """The same over each example's last position alone."""
    roles: dict[str, Rows]
    """The same for each role. A template's opening is identical in every prompt, and flatters any lens."""

    def save(self, location: Location, *, overwrite: bool = False) -> None:
        from actcache.lenses.figures import draw_evaluation

        folder = Folder.at(location)
        folder.require_vacant(METRICS_FILE, overwrite)
        folder.write(FIGURE_FILE, draw_evaluation(self))
        folder.write_json(METRICS_FILE, asdict(self))


@torch.no_grad()
def evaluate(
    lens: TunedLens | Location,
    cache: Cache | Location,
    out: Location | None = None,
    *,
    stages: StageSpec = None,
    device: str | None = None,
    overwrite: bool = False,
) -> Evaluation:
    """Score a lens, or "logit", exactly, on the groups that it has never seen. `out` gets metrics and a figure."""
    cache = actcache.open(cache)
    if not isinstance(lens, TunedLens):
        lens = logit_lens(cache) if lens == "logit" else load(lens)
    lens.require_model_of(cache)
    common = [stage for stage in lens.stages if stage in cache.stages]
    if not common:
        raise ActcacheError(f"{cache.folder} has none of this lens's stages")
    chosen = choose_stages(stages, common, f"this lens with {cache.folder}")
    if out is not None:
        Folder.at(out).require_vacant(METRICS_FILE, overwrite)
    cache.mention_if_unfinished()
    unseen = lens.seen.unseen(cache)
    if not len(unseen):
        raise ActcacheError("the lens was fitted on every one of these groups; evaluate it on other examples")

    means = _score(lens, unseen, chosen, Vocabulary.of(cache.readout, choose_device(device)))
    every, last, groups = means.pop("all"), means.pop("last", []), len(unseen.groups)
    left_out = len(cache.groups) - groups
    result = Evaluation(lens.model.name, lens.name, unseen.causal, len(unseen), groups, left_out, every, last, means)
    if out is not None:
        result.save(out, overwrite=overwrite)
    return result


def _score(lens: TunedLens, cache: Cache, stages: list[int], vocabulary: Vocabulary) -> dict[str, Rows]:
    """The metrics' means over each of SUBSETS that has any token."""
    device, readout = vocabulary.gain.device, cache.readout
    sums, counts = np.zeros((len(SUBSETS), len(stages), len(METRICS))), np.zeros(len(SUBSETS))
    # In stored order, so that a block's rows come from few chunks.
    order = np.concatenate([chunk.places for chunk in cache.contents.chunk_reads(cache.rows)])
    size = max(1, BLOCK_BYTES // (4 * cache.header.model.width))
    with progress("eval", len(cache) * len(stages), "states") as advance:
        for start in range(0, len(order), size):
            block = cache.take(order[start : start + size])
            final = readout.standardise(block.states(cache.final_stage).to(device))
            teacher = Teacher.of(final, vocabulary, report=True)
            roles, last = (block.tokens[name].to_numpy() for name in ("role", "last"))
            members = np.array([np.ones(len(block)), last, *(roles == role for role in ROLES)])
            counts += members.sum(1)
            for slot, stage in enumerate(stages):
                h = block.states(stage).to(device).float()
                views = [h] if lens.translators[stage] is None else [lens.translate(h, stage), h]
                result = divergence(readout.standardise(torch.stack(views)), teacher, vocabulary, report=True)
                agree = result.softmax.top == teacher.softmax.top
                sums[:, slot] += (
                    members @ torch.stack([result.kl[0], agree[0], result.kl[-1], agree[-1]], 1).cpu().numpy()
                )
                advance(len(block))
    return {
        name: [
            {"stage": stage, **dict(zip(METRICS, row, strict=True))}
            for stage, row in zip(stages, (total / count).tolist(), strict=True)
        ]
        for name, total, count in zip(SUBSETS, sums, counts, strict=True)
        if count
    }
