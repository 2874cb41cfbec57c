"""Read sites of many prompts through packed batches, for as long as those are seen to be right.

The first batch of every new shape is compared with a plain forward pass. A shape that differs goes one prompt at a
time from then on, and so does a batch that the model will not take: speed never costs a wrong state.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from actcache.runtime.devices import allocate, is_out_of_memory
from actcache.runtime.errors import ActcacheError, first_line
from actcache.runtime.progress import notify
from actcache.tracing.backbone import Backbone, traced
from actcache.tracing.checks import is_causal, plain_trace, unexplained_gap
from actcache.tracing.features import ImageFeatures
from actcache.tracing.inputs import DecoderInputs, attention_windows
from actcache.tracing.memory import TokenBudget
from actcache.tracing.packing import PackedBatch, pack, plan_batches
from actcache.tracing.prompts import Prompt
from actcache.tracing.sites import Site
from actcache.tracing.tree import Tree

# Prompts with images wait on the device as embeddings, so only this many batches of them are planned together.
EMBEDDED_BATCHES = 16
# No position encoding switches below 2**8 tokens.
LEAST_OCTAVE = 8


class PromptStates(NamedTuple):
    prompt: Prompt
    positions: np.ndarray
    causal: np.ndarray
    """For each of the prompt's positions, whether it attended to no later token."""
    states: Float[Tensor, "sites nodes d"]
    """The whole batch's, on the CPU. A node that several prompts share is there once."""
    nodes: np.ndarray
    """For each of `positions`, its place in `states`."""


class BatchShape(NamedTuple):
    """The features of a batch that could make the fast path go wrong."""

    images: int
    shares: bool
    past_window: bool
    octaves: tuple[int, int]
    """Of the shortest prompt and the longest row: some position encodings switch at a length."""


class Runner:
    def __init__(
        self,
        backbone: Backbone,
        sites: Sequence[Site],
        positions: str,
        refuse: Callable[[Prompt, str], None],
        batch_tokens: int | None = None,
        features: ImageFeatures | None = None,
    ) -> None:
        """
        Args:
            backbone: The model.
            sites: What to read, in the model's order. They are all as wide as a stage.
            positions: Which of a prompt's positions to keep: a rule of `Prompt.positions`.
            refuse: Is told of each prompt that the model cannot take, and why. It may raise.
            batch_tokens: The most tokens in a batch.
            features: The store to use, if the job has one already.
        """
        self.backbone = backbone
        self.sites = sites
        self.rule = positions
        self.refuse = refuse
        self.budget = TokenBudget(backbone.device, batch_tokens)
        self.features = features or ImageFeatures(backbone)
        self.checked_shapes: dict[BatchShape, bool] = backbone.learnt.setdefault("checked shapes", {})
        self._causal = is_causal(backbone)
        self._windows = [size for size in attention_windows(backbone.checkpoint.text_config).values() if size]
        self._mentioned: set[str] = set()

    @torch.inference_mode()
    def run(self, prompts: list[Prompt]) -> Iterator[list[PromptStates]]:
        """Yield the prompts' states, batch by batch, in any order."""
        for count in sorted({len(prompt.example.images) for prompt in prompts}):
            alike = [prompt for prompt in prompts if len(prompt.example.images) == count]
            yield from filter(None, self.budget.run(alike, self._attempt, self._refuse_as_too_large))

    def _attempt(self, prompts: list[Prompt]) -> Iterator[tuple[list[Prompt], list[PromptStates]]]:
        prompts = self._next_round(prompts)
        inputs = self._decoder_inputs(prompts)
        if inputs is None:
            yield from (([prompt], self._one_at_a_time(prompt)) for prompt in prompts)
            return
        for trees in plan_batches(inputs, self.budget):
            members = [prompts[member] for tree in trees for member in tree.members]
            is_plain_already = len(members) == 1 and not members[0].images
            if not is_plain_already and (states := self._packed(prompts, inputs, trees)):
                yield members, states
            else:
                yield from (([prompt], self._one_at_a_time(prompt)) for prompt in members)

    def _next_round(self, prompts: list[Prompt]) -> list[Prompt]:
        """The prompts to plan together, with those about one set of images kept together if they fit."""
        totals = np.cumsum([len(prompt) for prompt in prompts])
        count = int((totals <= EMBEDDED_BATCHES * self.budget.tokens).sum())
        if not prompts[0].images or count == len(prompts):
            return prompts
        whole_sets = [prompt for prompt in prompts[:count] if prompt.images is not prompts[count].images]
        return whole_sets or prompts[: max(count, 1)]

    def _decoder_inputs(self, prompts: list[Prompt]) -> list[DecoderInputs] | None:
        if not self._causal:
            return None
        try:
            self.features.compute([prompt.images for prompt in prompts if prompt.images])
            return [
                DecoderInputs.of(self.backbone, prompt, prompt.images and self.features.of(prompt.images))
                for prompt in prompts
            ]
        except Exception as error:  # An unlisted family may fail here in any way, and still run plainly.
            self._fall_back("cannot reuse image features", error)
            return None

    def _packed(self, prompts: list[Prompt], inputs: list[DecoderInputs], trees: list[Tree]) -> list[PromptStates]:
        """Empty if the batch's prompts must go one at a time."""
        members = [prompts[member] for tree in trees for member in tree.members]
        shape = self._shape(members, trees)
        if shape not in self.checked_shapes and shape.shares and shape.octaves[0] > LEAST_OCTAVE:
            self._check_short_tree(shape)
        if not self.checked_shapes.get(shape, True):
            return []
        kept = [prompt.positions(self.rule) for prompt in members]
        try:
            batch = pack(self.backbone, inputs, trees)
            wanted = [nodes[positions] for nodes, positions in zip(batch.nodes, kept, strict=True)]
            checked, own_start = self._choose_checked(members, batch)
            checked_positions = members[checked].positions("text")
            is_new = shape not in self.checked_shapes
            wanted.append(batch.nodes[checked][checked_positions] if is_new else np.arange(0))
            distinct, places = np.unique(np.concatenate(wanted), return_inverse=True)
            states = traced(self.backbone.decoder, batch.inputs, partial(self._gather, distinct))
        except Exception as error:
            self._fall_back("the model does not take batches of this shape", error)
            return []
        if not _is_finite(states):  # One prompt's NaN spreads to all of its row, masked or not.
            return []
        states = states.cpu()
        *nodes, checked_nodes = np.split(places, np.cumsum([len(each) for each in wanted[:-1]]))
        if is_new and not self._check(shape, members[checked], checked_positions, own_start, states[:, checked_nodes]):
            return []
        return [
            PromptStates(prompts[member], positions, inputs[member].causal(), states, own)
            for member, positions, own in zip(batch.members, kept, nodes, strict=True)
        ]

    def _check_short_tree(self, shape: BatchShape) -> None:
        """Behind a long prefix, a branch that sees its siblings moves less than 16-bit rounding does. Here it shows."""
        ids = self.backbone.sample_inputs()["input_ids"][0].cpu().numpy()
        opening, rest = np.split(ids, [len(ids) // 3 + 1])
        wrap = self.backbone.checkpoint.encoder.wrap
        prompts = [wrap(np.concatenate([opening, np.roll(rest, turn)]), None) for turn in range(4)]
        inputs = [DecoderInputs.of(self.backbone, prompt) for prompt in prompts]
        for trees in plan_batches(inputs, TokenBudget(self.backbone.device)):
            self._packed(prompts, inputs, trees)
            if not self.checked_shapes.get(self._shape(prompts, trees), True):
                self.checked_shapes[shape] = False

    def _choose_checked(self, members: list[Prompt], batch: PackedBatch) -> tuple[int, int]:
        """The member that would show a fault best, and the position at which its own nodes begin.

        That is the branch with the most other nodes before it in its row, or else the row with the most padding.
        """

        def own_start(number: int) -> int:
            return int(np.isin(batch.nodes[number], batch.nodes[number - 1]).sum()) if number else 0

        def exposure(number: int) -> tuple[bool, bool, int, int]:
            nodes = batch.nodes[number]
            others_before = nodes[-1] % batch.width + 1 - len(nodes)
            return others_before > 0, self._past_window(members[number]), others_before, number

        number = max(range(len(members)), key=exposure)
        while number and own_start(number) == len(members[number]):  # It repeats the prompt before it.
            number -= 1
        return number, own_start(number)

    def _check(self, shape: BatchShape, prompt: Prompt, positions: np.ndarray, own_start: int, states: Tensor) -> bool:
        split = int(np.searchsorted(positions, own_start))
        parts = [part for part in (slice(0, split), slice(split, len(positions))) if part.start < part.stop]
        plain_pass = partial(self._plain_states, prompt, positions)
        try:
            gap = unexplained_gap(states, plain_pass, self.backbone.module.dtype, parts or [slice(None)])
        except (RuntimeError, ValueError, IndexError) as error:
            self._fall_back("a plain forward pass fails", error)
            return False
        self.checked_shapes[shape] = not gap
        if gap:
            self._fall_back(f"batched states differ from a plain forward pass by {gap:.2%}")
        return not gap

    def _one_at_a_time(self, prompt: Prompt) -> list[PromptStates]:
        """A plain forward pass is transformers' own, so its failure is the input's or the settings'."""
        positions = prompt.positions(self.rule)
        try:
            if not self._causal:
                causal = np.arange(len(prompt)) == len(prompt) - 1
            elif prompt.token_types:
                causal = DecoderInputs.of(self.backbone, prompt).causal()
            else:
                causal = np.ones(len(prompt), bool)
            states = self._plain_states(prompt, positions, None)
        except (RuntimeError, ValueError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            self.refuse(prompt, f"the model fails on it ({first_line(error)}); check the settings in --processor")
            return []
        for site, values in zip(self.sites, states, strict=True):
            if not _is_finite(values):
                remedy = "; it may overflow float16, so try --dtype float32" if states.dtype == torch.float16 else ""
                self.refuse(prompt, f"the model's state at {site.kind} {site.layer} is not finite{remedy}")
                return []
        return [PromptStates(prompt, positions, causal, states, np.arange(len(positions)))]

    def _plain_states(self, prompt: Prompt, positions: np.ndarray, seed: int | None) -> Tensor:
        inputs = self.backbone.plain_inputs(prompt)
        return plain_trace(self.backbone, inputs, partial(self._gather, positions), seed).cpu()

    def _gather(self, nodes: np.ndarray) -> Float[Tensor, "sites nodes d"]:
        """Within a trace. The other nodes' states never leave their device."""
        backbone = self.backbone
        device = backbone.device
        states = allocate((len(self.sites), len(nodes), backbone.checkpoint.width), backbone.module.dtype, device)
        index = torch.from_numpy(nodes).to(device)
        for slot, site in enumerate(self.sites):
            values = rearrange(backbone.read(site), "rows tokens d -> (rows tokens) d")
            if (values.device, values.dtype) == (device, states.dtype):
                torch.index_select(values, 0, index, out=states[slot])
            else:
                states[slot] = values[index.to(values.device)]
        return states

    def _shape(self, members: list[Prompt], trees: list[Tree]) -> BatchShape:
        def octave(length: int) -> int:
            return max(LEAST_OCTAVE, (length - 1).bit_length())

        return BatchShape(
            images=len(members[0].example.images),
            shares=len(members) > len(trees),
            past_window=any(map(self._past_window, members)),
            octaves=(octave(min(map(len, members))), octave(trees[0].size)),
        )

    def _past_window(self, prompt: Prompt) -> bool:
        return any(len(prompt) > window for window in self._windows)

    def _fall_back(self, reason: str, error: Any = None) -> None:
        """An error may pass, so the next batch tries again. Lack of memory is the budget's to handle."""
        if error and (is_out_of_memory(error) or isinstance(error, ActcacheError)):
            raise error
        if reason not in self._mentioned:
            self._mentioned.add(reason)
            cause = f" ({first_line(error)})" if error else ""
            notify(f"{reason}{cause}; tracing such prompts one at a time, which is slower and exact")

    def _refuse_as_too_large(self, prompt: Prompt) -> None:
        remedy = "use fewer image tokens or stages, or --device-map auto"
        self.refuse(prompt, f"its {len(prompt):,} tokens do not fit in memory; {remedy}")


def _is_finite(states: Tensor) -> bool:
    """The extremes carry any NaN or infinity, and need no array of flags."""
    return bool(torch.stack(states.aminmax()).isfinite().all())
