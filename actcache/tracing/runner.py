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
from actcache.tracing.checks import is_causal, plain_trace, sample_siblings, unexplained_gap
from actcache.tracing.features import ImageFeatures
from actcache.tracing.inputs import DecoderInputs, attention_windows, obeys_masks
from actcache.tracing.memory import TokenBudget
from actcache.tracing.packing import PackedBatch, pack, plan_batches
from actcache.tracing.prompts import Prompt
from actcache.tracing.sites import Site
from actcache.tracing.tree import Tree
from actcache.tracing.trunk import Recorder, Trunk, with_cache

# Prompts with images wait on the device as embeddings, so only this many batches of them are planned together.
EMBEDDED_BATCHES = 16
# No position encoding switches below 2**8 tokens.
LEAST_OCTAVE = 8


class PromptStates(NamedTuple):
    prompt: Prompt
    positions: np.ndarray
    causal: np.ndarray
    """For each of the prompt's positions, whether it attended to no later token."""
    states: Float[Tensor, "sites nodes width"]
    """The whole batch's. A node that several prompts share is there once. Narrower sites are padded with zeros."""
    nodes: np.ndarray
    """For each of `positions`, its place in `states`."""
    packed: bool = False
    """Whether they came through a packed batch, and so whether the model is known to take stored image features."""
    trunk: Trunk | None = None
    """If trunks were asked for, and this prompt can have one."""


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
        positions: Callable[[Prompt, DecoderInputs | None], np.ndarray],
        refuse: Callable[[Prompt, str], None],
        batch_tokens: int | None = None,
        features: ImageFeatures | None = None,
        *,
        trunks: bool = False,
        on_device: bool = False,
    ) -> None:
        """
        Args:
            backbone: The model.
            sites: What to read, in the model's order.
            positions: Gives those of a prompt's positions that are to be kept. In a packed batch, it is also given
                the decoder's inputs.
            refuse: Is told of each prompt that the model cannot take, and why. It may raise.
            batch_tokens: The most tokens in a batch.
            features: The store to use, if the job has one already.
            trunks: Keep each prompt's keys and values, for branches or a reply.
            on_device: Leave the states on the model's device. Otherwise they go to the CPU.
        """
        self.backbone = backbone
        self.sites = sites
        self.positions = positions
        self.trunks = trunks
        self.refuse = refuse
        self.budget = TokenBudget(backbone.device, batch_tokens)
        self.features = features or ImageFeatures(backbone)
        self.checked_shapes: dict[BatchShape, bool] = backbone.learnt.setdefault("checked shapes", {})
        self._causal = is_causal(backbone)
        self._windows = [size for size in attention_windows(backbone.checkpoint.text_config).values() if size]
        self._widths = [backbone.width_of(site) for site in sites]
        self._home = backbone.device if on_device else torch.device("cpu")
        # Right stages prove the updates between them, which are smaller and so noisier.
        self._checked_slots = [slot for slot, site in enumerate(sites) if site.kind == "stage"] or [len(sites) - 1]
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
            if (self.trunks or not _is_plain(members)) and (states := self._packed(prompts, inputs, trees)):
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
            self.fall_back("cannot reuse image features", error)
            return None

    def _packed(self, prompts: list[Prompt], inputs: list[DecoderInputs], trees: list[Tree]) -> list[PromptStates]:
        """Empty if the batch's prompts must go one at a time."""
        members = [prompts[member] for tree in trees for member in tree.members]
        shape = self.shape_of(members, [tree.size for tree in trees])
        if shape not in self.checked_shapes and shape.shares and shape.octaves[0] > LEAST_OCTAVE:
            self._check_short_tree(shape)
        if not self.checked_shapes.get(shape, True):
            return []
        is_new = shape not in self.checked_shapes and not _is_plain(members)
        recorder = Recorder() if self.trunks and obeys_masks(self.backbone.checkpoint.text_config) else None
        try:
            batch = pack(self.backbone, inputs, trees)
            kept = [self.positions(prompts[member], inputs[member]) for member in batch.members]
            wanted = [nodes[positions] for nodes, positions in zip(batch.nodes, kept, strict=True)]
            checked, own_start = self._choose_checked(members, batch)
            checked_positions = members[checked].positions("text")
            wanted.append(batch.nodes[checked][checked_positions] if is_new else np.arange(0))
            distinct, places = np.unique(np.concatenate(wanted), return_inverse=True)
            arguments = batch.inputs if recorder is None else with_cache(self.backbone, batch.inputs, recorder)
            states = traced(self.backbone.decoder, arguments, partial(self.gather, distinct))
        except Exception as error:
            self.fall_back("the model does not take batches of this shape", error)
            return []
        if not _is_finite(states):  # One prompt's NaN spreads to all of its row, masked or not.
            return []
        states = states.to(self._home)
        *nodes, checked_nodes = np.split(places, np.cumsum([len(each) for each in wanted[:-1]]))
        if is_new and not self._check(shape, members[checked], checked_positions, own_start, states[:, checked_nodes]):
            return []
        results = []
        for number, member in enumerate(batch.members):
            trunk = None
            if recorder is not None:
                rows, columns = np.divmod(batch.nodes[number], batch.width)
                trunk = Trunk(inputs[member], recorder.recorded, int(rows[0]), torch.from_numpy(columns))
            causal = inputs[member].causal()
            results.append(
                PromptStates(prompts[member], kept[number], causal, states, nodes[number], packed=True, trunk=trunk)
            )
        return results

    def _check_short_tree(self, shape: BatchShape) -> None:
        """Behind a long prefix, a branch that sees its siblings moves less than 16-bit rounding does. Here it shows."""
        prompts = sample_siblings(self.backbone)
        inputs = [DecoderInputs.of(self.backbone, prompt) for prompt in prompts]
        for trees in plan_batches(inputs, TokenBudget(self.backbone.device)):
            self._packed(prompts, inputs, trees)
            if not self.checked_shapes.get(self.shape_of(prompts, [tree.size for tree in trees]), True):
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
        try:
            self.checked_shapes[shape] = self.agrees(prompt, positions, states, parts or [slice(None)])
        except (RuntimeError, ValueError, IndexError) as error:
            self.fall_back("a plain forward pass fails", error)
            return False
        return self.checked_shapes[shape]

    def agrees(
        self,
        prompt: Prompt,
        positions: np.ndarray,
        states: Tensor,
        parts: Sequence[slice] = (slice(None),),
        *,
        reuse_features: bool = False,
    ) -> bool:
        """Whether a plain forward pass gives those states. Each of `parts` of the positions is judged apart."""
        slots = self._checked_slots

        def plain_pass(seed: int | None) -> Tensor:
            features = self.features.of(prompt.images) if reuse_features and prompt.images else None
            return self._plain_states(prompt, positions, seed, features)[slots]

        gap = unexplained_gap(states[slots], plain_pass, self.backbone.module.dtype, parts)
        if gap:
            self.fall_back(f"batched states differ from a plain forward pass by {gap:.2%}")
        return not gap

    def _one_at_a_time(self, prompt: Prompt) -> list[PromptStates]:
        return self.one_at_a_time(prompt, self.positions(prompt, None))

    def one_at_a_time(self, prompt: Prompt, positions: np.ndarray) -> list[PromptStates]:
        """A plain forward pass is transformers' own, so its failure is the input's or the settings'."""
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

    def _plain_states(self, prompt: Prompt, positions: np.ndarray, seed: int | None, features: Any = None) -> Tensor:
        inputs = self.backbone.plain_inputs(prompt, features)
        return plain_trace(self.backbone, inputs, partial(self.gather, positions), seed).to(self._home)

    def gather(self, nodes: np.ndarray) -> Float[Tensor, "sites nodes width"]:
        """Within a trace. The other nodes' states never leave their device."""
        backbone = self.backbone
        device = backbone.device
        widest = max(self._widths)
        states = allocate((len(self.sites), len(nodes), widest), backbone.module.dtype, device)
        index = torch.from_numpy(nodes).to(device)
        for slot, (site, width) in enumerate(zip(self.sites, self._widths, strict=True)):
            values = rearrange(backbone.read(site), "rows tokens ... -> (rows tokens) (...)")
            if (values.device, values.dtype, width) == (device, states.dtype, widest):
                torch.index_select(values, 0, index, out=states[slot])
            else:
                states[slot, :, :width] = values[index.to(values.device)]
                states[slot, :, width:] = 0
        return states

    def shape_of(self, members: list[Prompt], rows: list[int]) -> BatchShape:
        """`rows` are the sizes of the batch's rows."""

        def octave(length: int) -> int:
            return max(LEAST_OCTAVE, (length - 1).bit_length())

        return BatchShape(
            images=len(members[0].example.images),
            shares=len(members) > len(rows),
            past_window=any(map(self._past_window, members)),
            octaves=(octave(min(map(len, members))), octave(max(rows))),
        )

    def _past_window(self, prompt: Prompt) -> bool:
        return any(len(prompt) > window for window in self._windows)

    def fall_back(self, reason: str, error: Any = None) -> None:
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


def _is_plain(members: list[Prompt]) -> bool:
    """Whether a batch is what a plain forward pass would be given."""
    return len(members) == 1 and not members[0].images


def _is_finite(states: Tensor) -> bool:
    """The extremes carry any NaN or infinity, and need no array of flags."""
    return bool(torch.stack(states.aminmax()).isfinite().all())
