"""`knockout`: keep one group of tokens from attending to another, over a window of layers (Geva et al., 2023)."""

from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from torch import Tensor

from actcache.data.examples import Example
from actcache.data.images import ImageFinder
from actcache.data.listed import list_examples, open_listed
from actcache.data.sources import Data
from actcache.patching import tables
from actcache.patching.answers import apply_metric, spell_answers
from actcache.patching.cells import Block, Cell, CleanRun
from actcache.patching.groups import own_groups, token_groups
from actcache.patching.job import PARTS, Advance, Job, Step, Tables, join_tables, runs_of
from actcache.patching.pairs import column
from actcache.patching.places import POSITION, from_start, require_known
from actcache.patching.results import Knockout, claim_result
from actcache.patching.settings import JOB_HELP, OUT_HELP, KnockoutSettings, Metric
from actcache.patching.sweeps import PROMPTS_AT_ONCE
from actcache.runtime.errors import ActcacheError, blaming
from actcache.runtime.folders import Location
from actcache.runtime.hashes import digest_json
from actcache.runtime.options import Names, checks_options, listed, settings_from, with_help
from actcache.runtime.ranks import together
from actcache.runtime.scratch import scratch_folder
from actcache.runtime.stages import StageSpec, choose_stages
from actcache.stats.bootstrap import independent_units
from actcache.stats.splits import Origins
from actcache.tracing.inputs import attention_windows, obeys_masks
from actcache.tracing.loading import checkpoint_loader, if_loaded
from actcache.tracing.prompts import Prompt
from actcache.tracing.settings import MODEL_HELP, TEMPLATE_HELP, WEIGHTS_HELP, ModelSettings
from actcache.tracing.sites import Site

if TYPE_CHECKING:
    from actcache.tracing.backbone import Backbone


@checks_options
@with_help(template=TEMPLATE_HELP, out=OUT_HELP, job=JOB_HELP, loading=MODEL_HELP, weights=WEIGHTS_HELP)
def knockout(
    model: "Backbone | Location",
    records: Data | Mapping[str, Any],
    out: Location | None = None,
    *,
    queries: Names = KnockoutSettings.queries,
    keys: Names = KnockoutSettings.keys,
    window: int = KnockoutSettings.window,
    layers: StageSpec = None,
    metric: Metric | None = None,
    prefill: str | None = None,
    batch_tokens: int | None = None,
    overwrite: bool = False,
    revision: str | None = None,
    dtype: str = ModelSettings.dtype,
    device: str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    processor: Mapping[str, Any] | None = None,
    template: Mapping[str, Any] | None = None,
    adapter: Location | None = None,
    bits: int | None = None,
) -> Knockout:
    """Block the attention of one group of tokens to another, around each layer in turn, and see how the answer falls.

    Args:
        model: A `Model`, a Hub id or a folder. A loaded one has its own weights, dtype and devices.
        records: One record, a list of them, or a file. The answer is a multiple-choice record's correct label, or else
            its `answer` column, or else the model's own likeliest token.
        {out}
        queries: The group that may not look: "last", "image", "question", "options", "labels", a role, one of the
            records' `spans` or `regions`, or a position. Several are blocked in turn.
        keys: The group that it may not look at, or several.
        window: How many layers are blocked at once. Fewer are, at the model's two ends.
        layers: The windows' centres, as in `[0, 8]` or "0,8,20-28". By default all.
        metric: A function from the last position's logits [vocabulary] to one number. By default, the answer's
            probability.
        {job}
        {loading}
        {template}
        {weights}

    Example:
        >>> result = actcache.patching.knockout(model, records, queries=["question", "last"], keys="image")
        >>> result.change.to_pandas()
    """
    settings = settings_from(KnockoutSettings, locals())
    checkpoint = checkpoint_loader(model, settings_from(ModelSettings, locals()))
    source = open_listed(records)
    output = claim_result(Knockout, out, overwrite, [model, *source.files])
    with scratch_folder() as scratch, together(shared=out is not None) as ranks:
        examples = list_examples(source.records, ImageFinder(scratch), checkpoint().sees_images)
        spans: set[str] = set()
        for example in examples:
            with blaming(example.place):
                spans.update(own_groups(example))
        require_known("queries", listed("queries", queries), spans)
        require_known("keys", listed("keys", keys), spans)
        count = checkpoint().layers
        centres = choose_stages(layers, range(count), checkpoint().name, count - 1)
        job = Job(if_loaded(model), checkpoint(), examples, settings, ranks)
        blocker = Blocker(job, settings, centres, examples)
        job.resume(output, blocker.describe())
        # Records about one image share its trunk, wherever they stand.
        order = sorted(range(len(examples)), key=lambda number: examples[number].image_key)
        runs = runs_of(order, lambda number: [examples[number]], PROMPTS_AT_ONCE)
        steps = [Step(run, digest_json([[number, examples[number].digest] for number in run])) for run in runs]
        found = join_tables(job.run("knockout", "records", steps, blocker.block))
        found = {name: table.sort_by("record") for name, table in found.items()}
        if not len(found["cells"]):
            raise ActcacheError(f"nothing can be blocked: in {examples[0].place}, {found['records']['left_out'][0]}")
        origins = Origins.of([each.group for each in examples], [each.subjects for each in examples])
        result = Knockout(found, independent_units(origins), job.describe() | blocker.describe())
        if job.draft and ranks.is_first:
            result.publish(job.draft)
    return result


class Flow(NamedTuple):
    """Two groups by name, with their positions."""

    names: tuple[str, str]
    queries: np.ndarray
    keys: np.ndarray


class Blocker:
    def __init__(self, job: Job, settings: KnockoutSettings, centres: list[int], examples: list[Example]) -> None:
        self.job = job
        self.settings = settings
        self.examples = examples
        self.flows = list(product(listed("queries", settings.queries), listed("keys", settings.keys)))
        count = job.checkpoint.layers
        starts = {centre: centre - settings.window // 2 for centre in centres}
        self.windows = {centre: range(max(at, 0), min(at + settings.window, count)) for centre, at in starts.items()}
        _require_softmax_attention(job)
        self.brancher = job.brancher([Site("stage", layers[0]) for layers in self.windows.values()])

    def describe(self) -> dict[str, Any]:
        metric = "custom" if self.settings.metric else "probability"
        return {"flows": self.flows, "window": self.settings.window, "layers": list(self.windows), "metric": metric}

    def block(self, numbers: list[int], advance: Advance) -> Tables:
        make_prompt = self.job.prompt_maker()
        encoded = []
        firsts: dict[Prompt, int] = {}
        for number in numbers:
            with blaming(self.examples[number].place):
                prompt, answer = self._encode(self.examples[number], make_prompt)
                flows, causes = self._flows_in(prompt)
            encoded.append((number, prompt, answer, flows, causes))
            firsts[prompt] = min([len(prompt) - 1, *(int(flow.queries[0]) for flow in flows)])
        runs = self.brancher.clean_runs(firsts)
        cells = []
        rows = []
        for number, prompt, answer, flows, causes in encoded:
            run = runs[prompt]
            for flow in flows:
                if flow.keys[0] > flow.queries[-1] and run.traced.causal[flow.queries].all():
                    flows = [other for other in flows if other is not flow]
                    causes.append(f"{flow.names[0]!r} comes before {flow.names[1]!r}, and so never attends to it")
            token = int(self.job.readout(run.final).argmax()) if answer is None else answer
            cells += [{"record": number} | cell for cell in self._cells(run, flows, token)]
            example = self.examples[number]
            row = {"record": number, "id": example.id, "group": example.group, "left_out": "; ".join(causes) or None}
            rows.append(row | {"answer": self.job.encoder.tokenizer.spell([token])[0]})
            advance(PARTS)
        return {
            "cells": pa.Table.from_pylist(cells, tables.KNOCKOUT_CELLS),
            "records": pa.Table.from_pylist(rows, tables.RECORDS),
        }

    def _encode(self, example: Example, make_prompt: Callable[..., Prompt]) -> tuple[Prompt, int | None]:
        """The prompt, and its answer's token if it has one."""
        prompt = make_prompt(example)
        if prompt.choices:
            return prompt, prompt.choices.label_ids[prompt.choices.correct_index]
        answer = column(example, "answer")
        if answer is None or answer == "" or self.settings.metric:
            return prompt, None
        if not isinstance(answer, str):
            raise ActcacheError(f"its `answer` is {answer!r:.40}; it must be the text that should come next")
        ids, lead = spell_answers([answer], prompt, self.job.encoder)
        return make_prompt(example, lead), ids[0]

    def _flows_in(self, prompt: Prompt) -> tuple[list[Flow], list[str]]:
        """Those that can be blocked, and why each other one cannot."""
        groups = token_groups(prompt, self.job.encoder.tokenizer)
        for name in filter(POSITION.fullmatch, (name for flow in self.flows for name in flow)):
            if 0 <= (position := int(from_start(name, prompt))) < len(prompt):
                groups[name] = np.array([position])
        flows = []
        causes = []
        for queries, keys in self.flows:
            if missing := [name for name in (queries, keys) if name not in groups]:
                causes.append(f"there is no group {missing[0]!r}")
            elif self._blinds(groups[queries], groups[keys]):
                causes.append(f"blocking {keys!r} would leave a token of {queries!r} nothing to attend to")
            else:
                flows.append(Flow((queries, keys), groups[queries], groups[keys]))
        return flows, list(dict.fromkeys(causes))

    def _blinds(self, queries: np.ndarray, keys: np.ndarray) -> bool:
        """Whether some query has only those keys in its shortest window."""
        windows = attention_windows(self.job.checkpoint.text_config).values()
        starts = np.maximum(queries + 1 - min(size or queries[-1] + 1 for size in windows), 0)
        blocked = np.searchsorted(keys, queries, side="right") - np.searchsorted(keys, starts)
        return bool((blocked == queries + 1 - starts).any())

    def _cells(self, run: CleanRun, flows: list[Flow], token: int) -> Iterator[dict[str, Any]]:
        def probability(logits: Tensor) -> Tensor:
            return logits.softmax(0)[token]

        metric = self.settings.metric or probability
        listing = list(product(flows, self.windows.items()))
        cells = [Cell(block=Block(layers, flow.queries, flow.keys)) for flow, (_, layers) in listing]
        values = np.zeros(len(cells), np.float32)
        for numbers, finals in self.brancher.finals(run, cells):
            values[numbers] = apply_metric(finals, self.job.readout, metric)
        (unblocked,) = apply_metric(run.final, self.job.readout, metric)
        for (flow, (centre, layers)), value in zip(listing, values, strict=True):
            place = {"layer": centre, "first_layer": layers[0], "last_layer": layers[-1]}
            yield {"queries": flow.names[0], "keys": flow.names[1], **place, "value": value, "unblocked": unblocked}


def _require_softmax_attention(job: Job) -> None:
    """Information would flow on through any other kind of layer, and a knockout would seem to do nothing."""
    with_heads = job.backbone.sites("head").layers
    others = [layer for layer in range(job.checkpoint.layers) if layer not in with_heads]
    if others or not obeys_masks(job.checkpoint.text_config):
        which = f"layer {others[0]} of {job.checkpoint.name}" if others else f"a layer of {job.checkpoint.name}"
        raise ActcacheError(f"{which} is recurrent, linear or of an unknown kind, so its attention cannot be blocked")
