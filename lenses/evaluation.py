"""How close a lens comes to the model's final distribution, stage by stage, beside the logit lens."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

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

METRICS_FILE = "metrics.json"
FIGURE_FILE = "lens.png"
METRICS = ("kl", "top1", "logit_lens_kl", "logit_lens_top1")
BLOCK_BYTES = 1 << 26


@dataclass(frozen=True)
class Evaluation:
    model: str
    lens: str
    causal: bool
    tokens: int
    groups: int
    groups_left_out: int
    """How many of the cache's groups the lens was fitted or validated on."""
    stages: list[dict[str, Any]]
    """For each stage, the mean over tokens of KL(final || lens) in nats and of top-1 agreement."""
    last_position: list[dict[str, Any]]
    """The same over each example's last position alone."""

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
    unseen = cache.take(~cache.in_groups(lens.seen_groups))
    if not len(unseen):
        raise ActcacheError("the lens was fitted on every one of these groups; evaluate it on other examples")

    sums = _score(lens, unseen, chosen, Vocabulary.of(cache.readout, choose_device(device)))
    counts = len(unseen), int(unseen.tokens["last"].to_numpy().sum())
    every, last = (
        [
            {"stage": stage, **dict(zip(METRICS, row, strict=True))}
            for stage, row in zip(chosen, (total / count).tolist(), strict=True)
        ]
        if count
        else []
        for total, count in zip(sums, counts, strict=True)
    )
    groups = len(unseen.groups)
    result = Evaluation(
        lens.model.name,
        lens.name,
        unseen.causal,
        len(unseen),
        groups,
        len(cache.groups) - groups,
        every,
        last,
    )
    if out is not None:
        result.save(out, overwrite=overwrite)
    return result


def _score(lens: TunedLens, cache: Cache, stages: list[int], vocabulary: Vocabulary) -> Float[Tensor, "2 stages 4"]:
    """Sums of the metrics over all positions, and over last positions."""
    device, readout = vocabulary.gain.device, cache.readout
    sums = torch.zeros(2, len(stages), len(METRICS), dtype=torch.float64, device=device)
    # In stored order, so that a block's rows come from few chunks.
    order = np.concatenate([chunk.places for chunk in cache.contents.chunk_reads(cache.rows)])
    size = max(1, BLOCK_BYTES // (4 * cache.header.model.width))
    with progress("eval", len(cache) * len(stages), "states") as advance:
        for start in range(0, len(order), size):
            block = cache.take(order[start : start + size])
            teacher = Teacher.of(
                readout.standardise(block.states(cache.final_stage).to(device)), vocabulary, report=True
            )
            last = torch.from_numpy(block.tokens["last"].to_numpy().astype(float)).to(device)
            for slot, stage in enumerate(stages):
                h = block.states(stage).to(device).float()
                views = [h] if lens.translators[stage] is None else [lens.translate(h, stage), h]
                result = divergence(readout.standardise(torch.stack(views)), teacher, vocabulary, report=True)
                agree = result.softmax.top == teacher.softmax.top
                values = torch.stack([result.kl[0], agree[0], result.kl[-1], agree[-1]]).double()
                sums[:, slot] += torch.stack([values.sum(1), values @ last])
                advance(len(block))
    return sums.cpu()
