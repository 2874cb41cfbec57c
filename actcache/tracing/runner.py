"""Turn prompts into states by the fast path, for as long as that path is seen to be right.

The first batch of every new shape is compared with a plain forward pass. A shape that differs, or that the
model cannot take, goes one prompt at a time from then on: speed never costs a wrong state.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from actcache.runtime.errors import RowError, first_line
from actcache.runtime.progress import notify
from actcache.tracing.encoder import Prompt
from actcache.tracing.model import Model
from actcache.tracing.packing import FULL, SLIDING, Strand, attention_windows, flat_paths, pack, read_sights
from actcache.tracing.tree import Tree, batch_trees, grow_trees

BATCH_TOKENS = {"cuda": 8192, "cpu": 2048}
# A tree may take the whole budget. Short rows are stacked only so far, which keeps a CPU's activations in its cache.
STACKED_TOKENS = {"cpu": 640}
EMBEDDED_BATCHES = 16
MAX_PADDING = {"cuda": 1024, "cpu": 96}
# Mean relative error. bfloat16's honest noise is about 1% on average, and several percent on single tokens.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 4e-2}


class Traced(NamedTuple):
    prompt: Prompt
    positions: np.ndarray
    causal: np.ndarray
    """For each of the prompt's positions, whether it attended to no later token."""
    states: Float[Tensor, "stages positions d"]


class Shape(NamedTuple):
    """The features of a batch that could make the fast path go wrong."""

    images: int
    shared: bool
    past_window: bool
    octaves: tuple[int, int]
    """Of the shortest prompt and the longest row: some position encodings switch at a length."""


class Runner:
    def __init__(self, model: Model, stages: list[int], positions: str, batch_tokens: int | None = None) -> None:
        self.model, self.stages, self.rule = model, stages, positions
        self.hardware = model.device.type
        self.budget = batch_tokens or BATCH_TOKENS[self.hardware]
        self.stacked = batch_tokens or STACKED_TOKENS.get(self.hardware, self.budget)
        self.windows = attention_windows(model.checkpoint.text_config)
        # Recurrent and chunked layers take no notice of a tree's mask.
        self.can_share = model.causal and self.windows.keys() <= {FULL, SLIDING}
        # Only the latest images' features are kept: some towers return every layer's states with them.
        self._features: Callable[[Any], Any] = lru_cache(1)(model.image_features)

    @torch.inference_mode()
    def run(self, prompts: list[Prompt]) -> Iterator[list[Traced]]:
        """Yield the prompts' states, batch by batch, in any order."""
        for count in sorted({len(prompt.example.images) for prompt in prompts}):
            left = {prompt: None for prompt in prompts if len(prompt.example.images) == count}
            while left:
                try:
                    for batch in self._run(self._next_round(list(left))):
                        yield batch
                        for traced in batch:
                            del left[traced.prompt]
                except torch.OutOfMemoryError:
                    self._halve(max(left, key=len))

    def _next_round(self, prompts: list[Prompt]) -> list[Prompt]:
        """The prompts to plan together. Those with images wait on the device as embeddings, so they are rationed."""
        count = int((np.cumsum([len(prompt) for prompt in prompts]) <= EMBEDDED_BATCHES * self.budget).sum())
        if not prompts[0].visuals or count == len(prompts):
            return prompts
        whole_sets = [prompt for prompt in prompts[:count] if prompt.visuals is not prompts[count].visuals]
        return whole_sets or prompts[: max(count, 1)]

    def _run(self, prompts: list[Prompt]) -> Iterator[list[Traced]]:
        strands = self._strands(prompts)
        if strands is None:
            yield from ([self._plain(prompt)] for prompt in prompts)
            return
        families = [
            prompt.example.image_key if self.can_share and strand.shareable(prompt) else None
            for prompt, strand in zip(prompts, strands, strict=True)
        ]
        trees = grow_trees([prompt.ids for prompt in prompts], families, self.budget)
        for shared in (True, False):
            rows = [tree for tree in trees if (len(tree.members) > 1) == shared]
            for batch in batch_trees(rows, min(self.budget, self.stacked), MAX_PADDING[self.hardware]):
                members = [prompts[member] for tree in batch for member in tree.members]
                shape = self._shape(batch, members, shared)
                traced = self._checked(batch, prompts, strands, shape) if self.model.verdicts.get(shape, True) else None
                yield from [traced] if traced else ([self._plain(prompt)] for prompt in members)

    def _strands(self, prompts: list[Prompt]) -> list[Strand] | None:
        if not self.model.causal or not self.model.verdicts.get("images", True):
            return None
        if not prompts[0].visuals:
            return [Strand.of_text(prompt) for prompt in prompts]
        try:
            handed = (self.model.decoder_inputs(prompt, self._features(prompt.visuals)) for prompt in prompts)
            return [Strand.of_inputs(inputs, list(self.windows)) for inputs in handed]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # An unlisted family may fail here in any way, and still run plainly.
            self._give_up("images", f"cannot reuse image features ({first_line(error)})")
            return None

    def _checked(
        self, trees: list[Tree], prompts: list[Prompt], strands: list[Strand], shape: Shape
    ) -> list[Traced] | None:
        members = [member for tree in trees for member in tree.members]
        paths, kept = flat_paths(trees), [prompts[member].positions(self.rule) for member in members]
        rows = [path[positions] for path, positions in zip(paths, kept, strict=True)]
        # The last prompt has the most padding after it and the most strangers before it.
        chosen = max(range(len(members)), key=lambda at: (self._past_window(prompts[members[at]]), at))
        witness, unproved = prompts[members[chosen]], shape not in self.model.verdicts
        rows.append(paths[chosen][witness.positions("text")] if unproved else np.arange(0))
        try:
            inputs = pack(trees, strands, self.windows, self.model.module.get_input_embeddings().weight)
            states = self.model.read_stages(inputs, self.stages, torch.from_numpy(np.concatenate(rows)), whole=False)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._give_up(shape, f"the model does not take batches of this shape ({first_line(error)})")
            return None
        *pieces, witnessed = states.cpu().split([len(row) for row in rows], dim=1)
        if unproved:
            plain = self._plain_states(witness, witness.positions("text")).float()
            gap = ((witnessed - plain).norm(dim=-1) / plain.norm(dim=-1).clamp_min(1e-12)).mean(1).max().item()
            if not gap <= TOLERANCES[states.dtype]:
                self._give_up(shape, f"batched states differ from a plain forward pass by {gap:.2%}")
                return None
            self.model.verdicts[shape] = True
        return [
            Traced(prompts[member], positions, strands[member].causal(prompts[member]), piece)
            for member, positions, piece in zip(members, kept, pieces, strict=True)
        ]

    def _plain(self, prompt: Prompt) -> Traced:
        positions, causal = prompt.positions(self.rule), np.arange(len(prompt)) == len(prompt) - 1
        if self.model.causal:
            with _blaming(prompt):
                handed = self.model.decoder_inputs(prompt) if prompt.types else {}
            causal = Strand({}, read_sights(handed.get("attention_mask"), list(self.windows))).causal(prompt)
        return Traced(prompt, positions, causal, self._plain_states(prompt, positions))

    def _plain_states(self, prompt: Prompt, positions: np.ndarray) -> Tensor:
        inputs = self.model.prepare(prompt)
        with _blaming(prompt):
            return self.model.read_stages(inputs, self.stages, torch.from_numpy(positions), whole=True).cpu()

    def _shape(self, trees: list[Tree], members: list[Prompt], shared: bool) -> Shape:
        low, high = (max(8, (size - 1).bit_length()) for size in (min(map(len, members)), trees[0].size))
        return Shape(len(members[0].example.images), shared, any(map(self._past_window, members)), (low, high))

    def _past_window(self, prompt: Prompt) -> bool:
        return any(window and len(prompt) > window for window in self.windows.values())

    def _give_up(self, shape: Shape | str, reason: str) -> None:
        self.model.verdicts[shape] = False
        notify(f"{reason}; tracing such prompts one at a time, which is slower and exact")

    def _halve(self, longest: Prompt) -> None:
        if self.budget <= 1:
            remedy = "use fewer image tokens or stages, or --device-map auto"
            raise RowError(longest.example.source, f"its {len(longest):,} tokens do not fit in memory; {remedy}")
        self.budget //= 2
        notify(f"out of memory; going on with batches of {self.budget:,} tokens")


@contextmanager
def _blaming(prompt: Prompt) -> Iterator[None]:
    """A plain forward pass is transformers' own, so its failure is the input's or the settings'."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, IndexError) as error:
        cause = f"the model fails on it ({first_line(error)}); check the --processor settings"
        raise RowError(prompt.example.source, cause) from error
