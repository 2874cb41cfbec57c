"""Let the model reply, and keep the states of the very pass that chose each token.

Prompts are traced as for any extraction, and then grow on their trunks, many at once. The first batch of every new
shape has a reply compared with a plain forward pass. A shape that differs, and a model that has no trunks, goes
through transformers' `generate`, one prompt at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from actcache.extraction.settings import ExtractSettings
from actcache.runtime.errors import first_line
from actcache.runtime.products import full_precision
from actcache.store.proof import proved_readout
from actcache.tracing.backbone import Backbone, traced
from actcache.tracing.checks import sample_siblings
from actcache.tracing.decoding import Decoding
from actcache.tracing.features import ImageFeatures
from actcache.tracing.generation import generate_plainly, stop_tokens
from actcache.tracing.memory import TokenBudget
from actcache.tracing.prompts import Prompt
from actcache.tracing.runner import LEAST_OCTAVE, PromptStates, Runner
from actcache.tracing.sampling import Sampling
from actcache.tracing.sites import Site

# A step reads all the weights however few its tokens, so a batch of replies holds this many batches' keys and values.
DECODED_BATCHES = 8
# Every prompt of a row pays attention's cost for its siblings' replies.
MOST_IN_A_ROW = 16
# Rows that have finished are dropped once they are this share of the batch, since dropping copies the others.
IDLE_SHARE = 0.25
CHECKED_STEPS = 4


@dataclass(frozen=True, eq=False)
class Siblings:
    """Prompts that lie in one packed row, and so reply in one."""

    prompts: list[PromptStates]
    steps: int

    @property
    def width(self) -> int:
        return max(int(each.trunk.columns[-1]) + 1 if each.trunk else len(each.prompt) for each in self.prompts)

    def __len__(self) -> int:
        return self.width + len(self.prompts) * self.steps


class Decoded(NamedTuple):
    states: Float[Tensor, "sites nodes width"]
    ids: list[list[int]]
    nodes: list[list[int]]
    """For each prompt: its reply's tokens, and their places in `states`."""


class Replier:
    def __init__(
        self,
        backbone: Backbone,
        sites: Sequence[Site],
        settings: ExtractSettings,
        refuse: Callable[[Prompt, str], None],
        features: ImageFeatures,
    ) -> None:
        """The arguments are those of a `Runner`. `sites` end with the final stage."""
        assert settings.generate
        self.backbone = backbone
        self.steps = settings.generate
        self.rule = settings.positions
        self.sampling = Sampling(settings.temperature, settings.top_p, settings.seed)
        self.runner = Runner(
            backbone, sites, self._prompt_positions, refuse, settings.batch_tokens, features, trunks=True
        )
        self.budget = TokenBudget(backbone.device, DECODED_BATCHES * self.runner.budget.limit)
        self.stops = stop_tokens(backbone.module)
        self._checked_shapes: dict[Any, bool] = backbone.learnt.setdefault("checked replies", {})

    @torch.inference_mode()
    def run(self, prompts: list[Prompt]) -> Iterator[list[PromptStates]]:
        """Yield the states of the prompts with their replies, batch by batch, in any order."""
        waiting: list[Siblings] = []
        for batch in self.runner.run(prompts):
            rows = self._siblings(batch, self.steps)
            if sum(map(len, [*waiting, *rows])) > self.budget.tokens:
                yield from self._reply(waiting)
                waiting = []
            waiting += rows
        yield from self._reply(waiting)

    def _prompt_positions(self, prompt: Prompt, _: object) -> np.ndarray:
        """The last one chooses the reply's first token, whether or not it is stored."""
        return np.union1d(prompt.positions(self.rule), [len(prompt) - 1])

    def _siblings(self, batch: list[PromptStates], steps: int) -> list[Siblings]:
        rows = []
        for _, same in groupby(batch, lambda each: each.trunk.row if each.trunk else id(each)):
            prompts = list(same)
            shares = np.array_split(np.arange(len(prompts)), -(-len(prompts) // MOST_IN_A_ROW))
            rows += [Siblings([prompts[number] for number in share], steps) for share in shares]
        return rows

    def _reply(self, rows: list[Siblings]) -> Iterator[list[PromptStates]]:
        def too_large(row: Siblings) -> None:
            for each in row.prompts:
                self.runner.refuse(each.prompt, "its reply does not fit in memory; lower --generate or --batch-tokens")

        return filter(None, self.budget.run(rows, self._attempt, too_large))

    def _attempt(self, rows: list[Siblings]) -> Iterator[tuple[list[Siblings], list[PromptStates]]]:
        for batch in _batches(rows, self.budget.tokens):
            if results := self._decode_checked(batch):
                yield batch, results
                continue
            for row in batch:
                yield [row], _in_one_array([done for each in row.prompts for done in self._one_at_a_time(each)])

    def _decode_checked(self, rows: list[Siblings]) -> list[PromptStates]:
        """Empty if the prompts must go one at a time."""
        prompts = [each for row in rows for each in row.prompts]
        if not all(each.trunk for each in prompts):
            return []
        # As far as the replies may reach, since they too can pass a window.
        longest = max((each.prompt for each in prompts), key=len)
        reach = self.backbone.checkpoint.encoder.wrap(np.zeros(len(longest) + rows[0].steps, np.int64), None)
        shape = self.runner.shape_of([*(each.prompt for each in prompts), reach], [len(reach)])
        shape = shape._replace(shares=len(prompts) > len(rows))
        if shape not in self._checked_shapes and shape.octaves[0] > LEAST_OCTAVE and not self._short_passes():
            self._checked_shapes[shape] = False
        if not self._checked_shapes.get(shape, True):
            return []
        try:
            decoded = self._decode(rows)
            if not decoded.states.isfinite().all():  # One reply's NaN spreads to all of its row.
                return []
            if shape not in self._checked_shapes:
                self._checked_shapes[shape] = self._agrees(prompts, decoded, both_ends=len(set(shape.octaves)) > 1)
        except Exception as error:  # An unlisted family may fail here in any way, and still generate plainly.
            self.runner.fall_back("the model does not reply in batches of this shape", error)
            return []
        if not self._checked_shapes[shape]:
            return []
        return self._joined(prompts, decoded)

    @full_precision()
    def _decode(self, rows: list[Siblings]) -> Decoded:
        prompts = [each for row in rows for each in row.prompts]
        decoding = Decoding(
            self.backbone, [[each.trunk for each in row.prompts if each.trunk] for row in rows], rows[0].steps
        )
        limits = [self._limit(each.prompt, rows[0].steps) for each in prompts]
        device = self.backbone.device
        finals = torch.stack([each.states[-1, each.nodes[-1]] for each in prompts]).to(device)
        ids: list[list[int]] = [[] for _ in prompts]
        nodes: list[list[int]] = [[] for _ in prompts]
        pieces: list[Tensor] = []
        stored = 0
        live = np.arange(len(prompts))
        while len(live):
            names = [prompts[number].prompt.example.id for number in live]
            tokens = self.sampling.choose(self._logits(finals), names, step=len(pieces)).to(device)
            is_live = np.isin(decoding.members, live)
            if (~is_live.any(1)).mean() >= IDLE_SHARE:
                decoding.keep_rows(np.flatnonzero(is_live.any(1)))
                is_live = np.isin(decoding.members, live)
            places = torch.from_numpy(is_live).to(device)
            grid = tokens.new_zeros(is_live.shape).masked_scatter_(places, tokens)
            states = traced(
                self.backbone.decoder, decoding.step(grid, places), partial(self.runner.gather, np.flatnonzero(is_live))
            )
            pieces.append(states.cpu())
            for number, token in zip(live, tokens.tolist(), strict=True):
                ids[number].append(token)
                nodes[number].append(stored)
                stored += 1
            goes_on = np.array([ids[n][-1] not in self.stops and len(ids[n]) < limits[n] for n in live])
            live = live[goes_on]
            finals = states[-1, torch.from_numpy(goes_on)]
        return Decoded(torch.cat(pieces, 1), ids, nodes)

    def _logits(self, finals: Float[Tensor, "n width"]) -> Float[Tensor, "n vocabulary"]:
        """A softcap or a scale changes no ranking, so greedy decoding needs only the model's own norm and head."""
        finals = finals[:, : self.backbone.checkpoint.width]
        if self.sampling.temperature:
            return proved_readout(self.backbone)(finals)
        norm = self.backbone.final_norm
        head = self.backbone.module.get_output_embeddings()
        return head(norm(finals.to(head.weight.device)))

    def _limit(self, prompt: Prompt, steps: int) -> int:
        most = self.backbone.checkpoint.encoder.max_tokens
        return min(steps, most - len(prompt)) if most else steps

    def _with_reply(self, prompt: Prompt, ids: list[int]) -> Prompt:
        return self.backbone.checkpoint.encoder.replied(prompt, ids, finished=ids[-1] in self.stops)

    def _joined(self, prompts: list[PromptStates], decoded: Decoded) -> list[PromptStates]:
        """Each prompt's states and its reply's, in one array for the batch."""
        earlier = _in_one_array(prompts)
        states = torch.cat([earlier[0].states, decoded.states], 1)
        results = []
        for each, ids, nodes in zip(earlier, decoded.ids, decoded.nodes, strict=True):
            whole = self._with_reply(each.prompt, ids)
            known = np.append(each.positions, len(each.prompt) + np.arange(len(ids)))
            places = np.append(each.nodes, earlier[0].states.shape[1] + np.array(nodes))
            kept = whole.positions(self.rule)
            causal = np.append(each.causal, np.ones(len(ids), bool))
            results.append(PromptStates(whole, kept, causal, states, places[np.searchsorted(known, kept)]))
        return results

    def _agrees(self, prompts: list[PromptStates], decoded: Decoded, both_ends: bool) -> bool:
        """The longest sequence reaches furthest. Where lengths differ much, the shortest is checked too."""
        lengths = [len(each.prompt) + len(ids) for each, ids in zip(prompts, decoded.ids, strict=True)]
        ranked = np.argsort(lengths, kind="stable")
        for number in ranked[[-1, 0]] if both_ends else ranked[-1:]:
            prompt = prompts[number].prompt
            ids = self._plain_part(decoded.ids[number])
            if ids:
                states = decoded.states[:, decoded.nodes[number][: len(ids)]]
                positions = len(prompt) + np.arange(len(ids))
                if not self.runner.agrees(self._with_reply(prompt, ids), positions, states, reuse_features=True):
                    return False
        return True

    def _plain_part(self, ids: list[int]) -> list[int]:
        """A plain pass would take a placeholder in a reply for part of an image."""
        placeholders = np.isin(ids, self.backbone.checkpoint.encoder.placeholder_ids)
        return ids[: placeholders.argmax()] if placeholders.any() else ids

    def _short_passes(self) -> bool:
        """Behind a long prefix, a reply that sees its siblings moves less than 16-bit rounding does. Here it shows."""
        batches = self.runner.run(sample_siblings(self.backbone))
        return all(self._decode_checked(self._siblings(batch, CHECKED_STEPS)) for batch in batches)

    def _one_at_a_time(self, earlier: PromptStates) -> list[PromptStates]:
        prompt = earlier.prompt

        def choose(logits: Tensor, step: int) -> Tensor:
            return self.sampling.choose(logits, [prompt.example.id], step)

        try:
            inputs = self.backbone.plain_inputs(prompt)
            ids = generate_plainly(self.backbone.module, inputs, self._limit(prompt, self.steps), choose)
        except (ValueError, IndexError) as error:
            self.runner.refuse(prompt, f"the model fails to reply to it ({first_line(error)})")
            return []
        whole = self._with_reply(prompt, ids)
        return self.runner.one_at_a_time(whole, whole.positions(self.rule))


def _batches(rows: list[Siblings], budget: int) -> Iterator[list[Siblings]]:
    """Rows with as many images and about as many prompts go together, since every row is padded to the largest."""

    def kind(row: Siblings) -> tuple[bool, int, int]:
        first = row.prompts[0]
        return first.trunk is None, len(first.prompt.example.images), (len(row.prompts) - 1).bit_length()

    for _, alike in groupby(sorted(rows, key=lambda row: (kind(row), -len(row))), kind):
        batch: list[Siblings] = []
        for row in alike:
            if batch and (len(batch) + 1) * len(batch[0]) > budget:
                yield batch
                batch = []
            batch.append(row)
        yield batch


def _in_one_array(prompts: list[PromptStates]) -> list[PromptStates]:
    """The same states, with all of them in one array that has no other node."""
    pieces = []
    results = []
    stored = 0
    for _, same in groupby(prompts, lambda each: id(each.states)):
        alike = list(same)
        used = np.unique(np.concatenate([each.nodes for each in alike]))
        states = alike[0].states
        pieces.append(states if len(used) == states.shape[1] else states[:, torch.from_numpy(used)])
        results += [each._replace(nodes=stored + np.searchsorted(used, each.nodes), trunk=None) for each in alike]
        stored += len(used)
    joined = torch.cat(pieces, 1) if pieces else None
    return [each._replace(states=joined) for each in results if joined is not None]
