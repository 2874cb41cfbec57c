"""Train a Laya head end to end: its gradients flow back through the trace, into the language model."""

import json
import math
import os
import random
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from actcache.data.sources import Data
from actcache.heads.backbones import load_backbone
from actcache.heads.datasets import Item, input_digests, open_questions, origins_of, read_items
from actcache.heads.files import claim_head, publish_head
from actcache.heads.fitted import Training
from actcache.heads.laya import Head
from actcache.heads.learner import Learner
from actcache.heads.metrics import MIN_ROWS, Answers, fit_temperatures
from actcache.heads.objective import SAMPLES
from actcache.heads.optimiser import Optimiser, centre
from actcache.heads.sampling import draw
from actcache.heads.settings import HeadSettings, TrainSettings
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Location
from actcache.runtime.hashes import digest_json
from actcache.runtime.options import settings_from
from actcache.runtime.outputs import Output
from actcache.runtime.progress import notify, progress
from actcache.runtime.ranks import Ranks, together
from actcache.runtime.reports.history import Entry, tracking
from actcache.runtime.scratch import scratch_folder
from actcache.runtime.signals import stopping_on_sigterm
from actcache.stats.seen import Seen
from actcache.stats.splits import split_examples
from actcache.tracing.features import ImageFeatures
from actcache.tracing.settings import ModelSettings

CHECKPOINT_FILE = "checkpoint.safetensors"
VALIDATION_QUESTIONS = 256
CALIBRATION_QUESTIONS = 4096


def train(
    model: Location,
    data: Data | Sequence[Location],
    out: Location | None = None,
    *,
    overwrite: bool = False,
    **options: Any,
) -> Head:
    """Train a head on `model`. `data` is a file, several files, or records.

    The options are the fields of `HeadSettings`, `TrainSettings` and `ModelSettings`. With `out`, the head is saved
    there, and an interrupted run goes on from its last validation.
    """
    shape = settings_from(HeadSettings, options)
    loading = settings_from(ModelSettings, options)
    settings = settings_from(TrainSettings, options)
    if loading.dtype == "float16":
        raise ActcacheError("a head's gradients underflow float16; train in bfloat16 or float32")
    several = isinstance(data, list | tuple) and data and all(isinstance(each, str | os.PathLike) for each in data)
    sources = [open_questions(each) for each in (data if several else [data])]  # type: ignore[union-attr]
    if settings.weights and len(settings.weights) != len(sources):
        raise ActcacheError(f"there are {len(sources)} datasets and {len(settings.weights)} weights; give one for each")
    inputs = [model, *(file for source in sources for file in source.files)]
    output = None if out is None else claim_head(out, overwrite, inputs)
    with stopping_on_sigterm(), together() as ranks, scratch_folder() as scratch, torch.random.fork_rng():
        if settings.batch < ranks.size:
            raise ActcacheError(f"a batch of {settings.batch} cannot be shared among {ranks.size} ranks; raise --batch")
        datasets = [read_items(source, scratch) for source in sources]
        backbone = load_backbone(Path(model).resolve() if Path(model).is_dir() else model, loading, shape.image_size)
        torch.manual_seed(settings.seed)
        head = Head(backbone, shape)
        identity = backbone.identify()
        head.source |= {"weights": identity.weights, "unordered_weights": identity.unordered_weights}
        features = ImageFeatures(backbone, lasting=True, connector_trains=settings.train == "full")
        with ranks.process_group(backbone.device):
            run = Run(head, datasets, settings, features, output, ranks)
            run.finish()
        if run.draft and ranks.is_first:
            publish_head(head, run.draft)
    return head


class Run:
    def __init__(
        self,
        head: Head,
        datasets: list[list[Item]],
        settings: TrainSettings,
        features: ImageFeatures,
        output: Output | None,
        ranks: Ranks,
    ) -> None:
        self.head, self.settings, self.features = head, settings, features
        self.ranks = ranks
        everything = [item for items in datasets for item in items]
        origins = origins_of(everything)
        self.split = split_examples(origins, settings.seed, settings.split_by_group)
        fitted = origins.in_groups(self.split.training + self.split.validation)
        self.seen = Seen.of(origins, self.split, input_digests(everything)[fitted])
        training, order = set(self.split.training), {group: at for at, group in enumerate(self.split.validation)}
        self.datasets = [[item for item in items if item.group in training] for items in datasets]
        if not all(self.datasets):
            raise ActcacheError("one of the datasets is so small that the split leaves it nothing to train on")
        self.held_out = sorted((item for item in everything if item.group in order), key=lambda item: order[item.group])
        trained_inputs = input_digests([item for items in self.datasets for item in items])
        repeats = np.isin(input_digests(self.held_out), trained_inputs)
        self.held_out = [item for item, repeated in zip(self.held_out, repeats, strict=True) if not repeated]
        if not self.held_out:
            raise ActcacheError("every validation question is also a training question; add more varied ones")
        self.size = settings.batch * settings.accumulate
        self.steps = settings.steps or math.ceil(settings.epochs * sum(map(len, self.datasets)) / self.size)
        centre(head, draw(self.datasets, [1] * len(self.datasets), settings.seed), features)
        self.optimiser = Optimiser(head, settings)
        self.learner = Learner(
            head, features, list(self.optimiser.live.values()), settings.objective == "rlcd", ranks
        ).wrapped()
        contents = [
            [(item.state.image_key, item.state.text, item.question, item.group, item.target) for item in items]
            for items in datasets
        ]
        relevant = replace(settings, wandb=False, checkpointing=False)
        processor = head.backbone.checkpoint.settings.processor
        self.job = digest_json([head.source, processor, asdict(head.settings), asdict(relevant), contents])
        self.draft = output.draft(self.job) if output else None

    def finish(self) -> None:
        head, settings, done = self.head, self.settings, self._resume()
        drawn = islice(
            draw(self.datasets, settings.weights or [1] * len(self.datasets), settings.seed), done * self.size, None
        )
        with (
            tracking(settings.wandb and self.ranks.is_first, asdict(settings)) as log,
            progress("train", self.steps - done, "steps") as advance,
        ):
            for step in range(done + 1, self.steps + 1):
                entry = self._step(step, list(islice(drawn, self.size)))
                head.history.append(entry)
                if self.ranks.is_first and (step % settings.validate_every == 0 or step == self.steps):
                    scores = Answers.of(head, self.held_out[:VALIDATION_QUESTIONS], self.features).summary()
                    entry |= {"val_nll": scores["nll"], "val_accuracy": scores["accuracy"]}
                    notify(f"step {step:,}: validation accuracy {scores['accuracy']:.1%}, NLL {scores['nll']:.3f}")
                    self._save_checkpoint()
                log(entry)
                advance(1)
        head.backbone.module.requires_grad_(False).eval()
        head.tuned = {name: self.optimiser.masters[name] for name in self.optimiser.backbone}
        head.training = self._calibrate()

    def _step(self, step: int, pairs: list[tuple[Item, Any]]) -> Entry:
        torch.manual_seed(random.Random(f"{self.settings.seed}:{step}").getrandbits(63))
        noise, total = torch.randn(SAMPLES, len(pairs), max(len(order) for _, order in pairs)), 0.0
        torch.manual_seed(torch.initial_seed() + 1 + self.ranks.rank)  # Unlike the noise, dropout is each rank's own.
        self.head.network.train()
        for start in range(0, len(pairs), self.settings.batch):
            batch = slice(start, start + self.settings.batch)
            with torch.enable_grad():
                loss, plain = self.learner(pairs[batch], noise[:, batch])
                (loss / len(pairs)).backward()
            self.optimiser.gather()
            total += plain.item()
        self.head.network.eval()
        if not math.isfinite(norm := self.optimiser.step(step - 1, self.steps)):
            raise ActcacheError(f"the gradient of step {step} is not finite; lower the rates")
        return {"step": step, "train_ce": total / len(pairs), "gradient_norm": norm}

    def _calibrate(self) -> Training:
        items = self.held_out[:CALIBRATION_QUESTIONS]
        answers, result = Answers.of(self.head, items, self.features), Training()
        if not (fitted := fit_temperatures(answers)):
            notify(f"under {MIN_ROWS} held-out questions, so the temperatures stay 1; run `actcache laya calibrate`")
        if cut := sum(bool(self.head.lay_out(item, self.features).truncated) for item in items):
            notify(f"{cut:,} of {len(items):,} held-out questions were truncated; see --max-len and --head-max-len")
        result.temperatures |= fitted
        result.seen = self.seen
        result.summary = asdict(self.settings) | {"steps": self.steps, "validation": answers.summary()}
        return result

    def _save_checkpoint(self) -> None:
        if self.draft:
            history = torch.frombuffer(bytearray(json.dumps(self.head.history).encode()), dtype=torch.uint8)
            self.draft.write(CHECKPOINT_FILE, safetensors.torch.save(self.optimiser.state() | {"history": history}))

    def _resume(self) -> int:
        if self.draft and self.draft.has(CHECKPOINT_FILE):
            state = safetensors.torch.load(self.draft.read(CHECKPOINT_FILE))
            self.head.history = json.loads(state.pop("history").numpy().tobytes())
            self.optimiser.restore(state)
        if len({*map(tuple, self.ranks.gather([self.job, len(self.head.history)]))}) > 1:
            raise ActcacheError("the ranks do not share one dataset and one output; use a shared file system or a URL")
        return len(self.head.history)
