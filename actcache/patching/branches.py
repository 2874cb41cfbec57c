"""Run many cells of one prompt in a pass, each as a branch of its clean run.

An edit at a layer and a position changes nothing below that layer or before that position, so a branch has only the
rest. A cell at the last token is one node, and hundreds fit in a pass.

The first batch of every new shape has a few cells compared with a plain hooked forward pass. A shape that differs, and
a model that cannot branch, gets such a pass for every cell.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from actcache.patching.cells import Block, Cell, CleanRun, Patch, PatchesBySite, plain_final
from actcache.runtime.errors import ActcacheError
from actcache.runtime.stages import SITE_KINDS
from actcache.tracing.attention import block_edges
from actcache.tracing.backbone import Backbone, traced
from actcache.tracing.checks import sample_siblings, unexplained_gap
from actcache.tracing.features import ImageFeatures
from actcache.tracing.inputs import DecoderInputs
from actcache.tracing.prompts import Prompt
from actcache.tracing.runner import LEAST_OCTAVE, Runner
from actcache.tracing.sites import Site
from actcache.tracing.trunk import Branch, BranchBatch

CHECKED_CELLS = 3
# Fewer cells are checked where their plain passes would come to more tokens than this.
CHECKED_TOKENS = 256
Finals = Float[Tensor, "cells d"]


@dataclass(frozen=True, eq=False)
class NumberedCell:
    number: int
    cell: Cell
    branch: Branch
    nodes: int

    def __len__(self) -> int:
        return self.nodes


class Brancher:
    def __init__(
        self, backbone: Backbone, sites: Sequence[Site], features: ImageFeatures, batch_tokens: int | None
    ) -> None:
        """`sites` are those that cells may patch, or start at."""
        self.backbone = backbone
        self.features = features
        stages = {Site("stage", layer) for layer in (*(site.layer for site in sites), backbone.checkpoint.layers)}
        kept = sorted({*sites, *stages}, key=lambda site: site.order)
        self._slots = {site: slot for slot, site in enumerate(kept)}
        self._first_positions: dict[Prompt, int] = {}
        self._runner = Runner(
            backbone, kept, self._kept_positions, _refuse, batch_tokens, features, trunks=True, on_device=True
        )
        self._checked_shapes: dict[Any, bool] = backbone.learnt.setdefault("checked branches", {})

    def clean_runs(self, first_positions: dict[Prompt, int]) -> dict[Prompt, CleanRun]:
        """Trace the prompts together. Each keeps its values from the given position on."""
        self._first_positions = first_positions
        batches = self._runner.run(list(first_positions))
        return {each.prompt: CleanRun(self.backbone, each, self._slots) for batch in batches for each in batch}

    def finals(self, run: CleanRun, cells: Sequence[Cell]) -> Iterator[tuple[list[int], Finals]]:
        """Yield the numbers of some cells, with the last position's final stage in each. Empty cells never come."""
        trunk = run.traced.trunk
        pending = []
        for number, cell in enumerate(cells):
            if not cell.is_empty:
                fork = int(trunk.prompt.restarts[cell.first_position]) if trunk else 0
                pending.append(NumberedCell(number, cell, Branch(fork, cell.first_layer), len(run.prompt) - fork))
        pending.sort(key=lambda each: each.branch.start_layer)
        too_large = f"its {len(run.prompt):,} tokens do not fit in memory; use fewer image tokens, sites or layers"
        return self._runner.budget.run(pending, partial(self._attempt, run), lambda _: _refuse(run.prompt, too_large))

    def _kept_positions(self, prompt: Prompt, inputs: DecoderInputs | None) -> np.ndarray:
        first = self._first_positions.get(prompt, 0)
        return np.arange(first if inputs is None else inputs.restarts[first], len(prompt))

    def _attempt(
        self, run: CleanRun, pending: list[NumberedCell]
    ) -> Iterator[tuple[list[NumberedCell], tuple[list[int], Finals]]]:
        for batch in _batches(pending, self._runner.budget.tokens):
            finals = self._checked_batch(run, batch)
            if finals is not None:
                yield batch, ([each.number for each in batch], finals)
                continue
            for each in batch:
                yield [each], ([each.number], self._plain(run, each.cell, None))

    def _checked_batch(self, run: CleanRun, batch: list[NumberedCell]) -> Finals | None:
        """None if the cells must go one at a time."""
        if run.traced.trunk is None:
            return None
        prompt_shape = self._runner.shape_of([run.prompt], [len(run.prompt)])
        blocks = any(each.cell.block for each in batch)
        shape = prompt_shape, blocks, len(batch) > 1
        if (
            shape not in self._checked_shapes
            and prompt_shape.octaves[0] > LEAST_OCTAVE
            and not self._short_passes(blocks)
        ):
            self._checked_shapes[shape] = False
        if not self._checked_shapes.get(shape, True):
            return None
        try:
            finals = self._branch(run, batch)
            if not finals.isfinite().all():  # One branch's NaN spreads to all of its row.
                return None
            if shape not in self._checked_shapes:
                self._checked_shapes[shape] = self._agrees(run, batch, finals)
        except Exception as error:  # An unlisted family may fail here in any way, and still run plainly.
            self._runner.fall_back("the model does not take branches of this shape", error)
            return None
        return finals if self._checked_shapes[shape] else None

    def _branch(self, run: CleanRun, batch: list[NumberedCell]) -> Finals:
        backbone = self.backbone
        assert run.traced.trunk
        branches = BranchBatch(backbone, run.traced.trunk, [each.branch for each in batch])
        patches = PatchesBySite(backbone)
        blocks = []
        for number, each in enumerate(batch):
            patches.add(each.cell.patches, branches.origins[number])
            if block := each.cell.block:
                blocks.append((block.layers, np.ix_(*branches.edges(number, block.queries, block.keys))))

        def edit() -> Finals:
            for layer, nodes in branches.layers(lambda layer, positions: run.at(Site("stage", layer), positions)):
                if active := [edges for layers, edges in blocks if layer in layers]:
                    blocked = np.zeros((nodes, len(run.prompt) + nodes), bool)
                    for edges in active:
                        blocked[edges] = True
                    block_edges(backbone.layers[layer], torch.from_numpy(blocked))
                patches.apply(SITE_KINDS, layer)
            return backbone.stages[-1][0, torch.from_numpy(branches.ends - 1)].to(backbone.device)

        return traced(backbone.decoder, branches.inputs, edit)

    def _plain(self, run: CleanRun, cell: Cell, seed: int | None) -> Finals:
        images = run.prompt.images
        features = self.features.of(images) if images and run.traced.packed else None
        return plain_final(self.backbone, run.prompt, features, cell, seed)

    def _agrees(self, run: CleanRun, batch: list[NumberedCell], finals: Finals) -> bool:
        """The cells that would show a fault best start early, and have other branches before them."""
        count = min(max(CHECKED_TOKENS // len(run.prompt), 1), CHECKED_CELLS)
        spread = np.linspace(1, len(batch) - 1, count, endpoint=False).astype(int).clip(0, len(batch) - 1)
        for number in np.unique(spread):

            def plain_pass(seed: int | None, cell: Cell = batch[number].cell) -> Tensor:
                return self._plain(run, cell, seed)[None]

            if gap := unexplained_gap(finals[None, number : number + 1], plain_pass, self.backbone.module.dtype):
                self._runner.fall_back(f"patched branches differ from a plain forward pass by {gap:.2%}")
                return False
        return True

    def _short_passes(self, blocks: bool) -> bool:
        """Behind a long prefix, a branch that sees its siblings moves less than 16-bit rounding does. Here it shows."""
        recipient, donor = self.clean_runs(dict.fromkeys(sample_siblings(self.backbone)[:2], 0)).values()
        stage = next(iter(self._slots))
        places = np.arange(len(recipient.prompt))[-4:, None]
        if blocks:
            layers = range(stage.layer, self.backbone.checkpoint.layers)
            cells = [Cell(block=Block(layers, place, np.arange(1))) for place in places]
        else:
            cells = [Cell([Patch(stage, None, place, donor.at(stage, place))]) for place in places]
        return any(len(numbers) > 1 for numbers, _ in self.finals(recipient, cells))


def _batches(pending: list[NumberedCell], tokens: int) -> Iterator[list[NumberedCell]]:
    batch: list[NumberedCell] = []
    size = 0
    for each in pending:
        if batch and size + len(each) > tokens:
            yield batch
            batch = []
            size = 0
        batch.append(each)
        size += len(each)
    if batch:
        yield batch


def _refuse(prompt: Prompt, cause: str) -> None:
    raise ActcacheError(f"{prompt.example.place}: {cause}")
