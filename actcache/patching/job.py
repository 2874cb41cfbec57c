"""What sweeps and knockouts share: the loaded model, its prompts, and work in steps that are kept once finished."""

import inspect
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from actcache.data.examples import Example
from actcache.patching.branches import Brancher
from actcache.patching.pairs import content_key
from actcache.patching.settings import JobSettings, Metric
from actcache.runtime.hashes import digest_json
from actcache.runtime.outputs import Draft, Output
from actcache.runtime.products import full_precision
from actcache.runtime.progress import progress
from actcache.runtime.ranks import Ranks
from actcache.runtime.version import VERSION
from actcache.store.parts import to_parquet
from actcache.store.proof import proved_readout
from actcache.tracing.backbone import Backbone
from actcache.tracing.checkpoint import Checkpoint
from actcache.tracing.features import ImageFeatures
from actcache.tracing.lead_in import find_prefill, sample_ranks
from actcache.tracing.prompts import Prefill, ProcessedImages, Prompt
from actcache.tracing.sites import Site

Tables = dict[str, pa.Table]
# One pair may take minutes, so the bar moves in parts of it.
PARTS = 1000
Advance = Callable[[int], None]


class Step(NamedTuple):
    """Pairs or records whose clean runs are made together."""

    numbers: list[int]
    key: str
    """A digest of all that decides its results, apart from the job's own settings."""


class Job:
    def __init__(
        self,
        model: Backbone | None,
        checkpoint: Checkpoint,
        examples: Sequence[Example],
        settings: JobSettings,
        ranks: Ranks,
    ) -> None:
        """`model` is the caller's, if it is loaded already. The lead-in is found from `examples`."""
        self.backbone = model or Backbone(checkpoint)
        self.checkpoint = checkpoint
        self.encoder = checkpoint.encoder
        self.settings = settings
        self.ranks = ranks
        self.backbone.notice_edits()
        self.weights: str | None = None
        """Their digest, for a result that is stored. It takes a second or so."""
        self.readout = proved_readout(self.backbone)
        self.features = ImageFeatures(self.backbone)
        self.prefill = Prefill(settings.prefill or "")
        if settings.prefill is None:
            asked = [example for example in examples if example.choices]
            sample = [asked[rank] for rank in sample_ranks(len(asked))]
            # Rounding may differ between ranks, and the first one's finding holds for all.
            self.prefill = Prefill(*ranks.gather(find_prefill(self.backbone, self.encoder, sample, self.features))[0])
        self.draft: Draft | None = None

    def describe(self) -> dict[str, Any]:
        """What decides every cell, for the report."""
        return {
            "model": {"name": self.checkpoint.name, "revision": self.checkpoint.revision, "weights": self.weights},
            "dtype": self.checkpoint.dtype,
            "adapter": self.checkpoint.adapter and self.checkpoint.adapter.provenance,
            "quantisation": self.checkpoint.quantisation,
            "processor": self.encoder.options,
            "template": self.encoder.chat.arguments,
            "prefill": self.prefill.text,
            "template_options": self.prefill.template_options,
            "actcache": VERSION,
        }

    def resume(self, output: Output | None, choices: dict[str, Any]) -> None:
        """Keep finished steps in the output's draft, and use those of an earlier run with the same `choices`."""
        if output:
            self.weights = self.backbone.identify().weights
            reading = [self.checkpoint.config_digest, self.encoder.chat.template, str(self.encoder.image_settings())]
            job = digest_json([self.describe(), reading, choices, self._fingerprint(self.settings.metric)])
            self.draft = output.draft(job)

    def brancher(self, sites: Sequence[Site]) -> Brancher:
        return Brancher(self.backbone, sites, self.features, self.settings.batch_tokens)

    def prompt_maker(self) -> Callable[..., Prompt]:
        """A function from an example, and any tokens to add, to its prompt. Equal examples get the same object."""
        images: dict[str, ProcessedImages | None] = {}
        prompts: dict[tuple[object, ...], Prompt] = {}

        def make(example: Example, lead: Sequence[int] = ()) -> Prompt:
            key = content_key(example), *lead
            if example.image_key not in images:
                images[example.image_key] = self.encoder.process_images(example.images)
            if key not in prompts:
                prompt = self.encoder.encode(example, images[example.image_key], self.prefill)
                prompts[key] = self.encoder.extended(prompt, list(lead)) if lead else prompt
            return prompts[key]

        return make

    def run(
        self, label: str, unit: str, steps: Sequence[Step], work: Callable[[list[int], Advance], Tables]
    ) -> list[Tables]:
        """Each step's tables, whichever rank or run made them. `work` advances by PARTS for each of its numbers."""
        mine = [step for step in self.ranks.share(steps) if not (self.draft and self.draft.has(step.key))]
        results = {}
        total = sum(len(step.numbers) for step in mine)
        with progress(label, total, unit, self.ranks, PARTS) as advance, _computing():
            for step in mine:
                results[step.key] = work(step.numbers, advance)
                if self.draft:
                    self.draft.write(step.key, _to_bytes(results.pop(step.key)))
        if self.draft:
            results = {step.key: _from_bytes(self.draft.read(step.key)) for step in steps}
        self.ranks.gather()  # All have read the draft, which publishing removes.
        return [results[step.key] for step in steps]

    def _fingerprint(self, metric: Metric | None) -> list[object]:
        """A metric is known by its code, by the values that it refers to, and by its results on some fixed logits."""
        if metric is None:
            return []
        logits = 3 * torch.randn(3, len(self.readout.bias), generator=torch.Generator().manual_seed(0))
        known: list[object] = [f"{float(metric(row)):.4e}" for row in logits.to(self.backbone.device)]
        if inspect.isfunction(metric):
            referred = inspect.getclosurevars(metric)
            code = metric.__code__
            known += [
                code.co_code.hex(),
                repr([code.co_consts, code.co_names, metric.__defaults__, referred.nonlocals, referred.globals]),
            ]
        else:
            known.append(repr(metric))
        return self.ranks.gather(known)[0]  # An object's address differs between ranks.


def join_tables(results: Iterable[Tables]) -> Tables:
    listed: dict[str, list[pa.Table]] = {}
    for tables in results:
        for name, table in tables.items():
            listed.setdefault(name, []).append(table)
    return {name: pa.concat_tables(tables) for name, tables in listed.items()}


def runs_of(numbers: Iterable[int], examples: Callable[[int], Iterable[Example]], most: int) -> Iterator[list[int]]:
    """Cut a list wherever its prompts would come to more than `most`, or its entries to more than twice that."""
    run: list[int] = []
    keys: set[str] = set()
    for number in numbers:
        own = set(map(content_key, examples(number)))
        if run and (len(keys | own) > most or len(run) >= 2 * most):
            yield run
            run = []
            keys = set()
        run.append(number)
        keys |= own
    if run:
        yield run


@contextmanager
def _computing() -> Iterator[None]:
    with torch.inference_mode(), full_precision():
        yield


def _to_bytes(tables: Tables) -> bytes:
    """As one file, which is there whole or not at all."""
    return to_parquet(pa.table({"name": list(tables), "parquet": list(map(to_parquet, tables.values()))}))


def _from_bytes(content: bytes) -> Tables:
    rows = pq.read_table(io.BytesIO(content)).to_pylist()
    return {row["name"]: pq.read_table(io.BytesIO(row["parquet"])) for row in rows}
