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

import safetensors.torch
import torch

from actcache.data.sources import Data
from actcache.heads.backbones import load_backbone
from actcache.heads.calibration import names_of
from actcache.heads.datasets import Item, read_items, scratch_folder
from actcache.heads.features import Features
from actcache.heads.laya import Head, Training
from actcache.heads.learner import Learner
from actcache.heads.metrics import MIN_ROWS, Answers, fit_temperatures
from actcache.heads.objective import SAMPLES
from actcache.heads.optimiser import Optimiser, centre
from actcache.heads.sampling import draw
from actcache.heads.settings import HeadSettings, TrainSettings
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.hashes import digest_json
from actcache.runtime.history import Entry, tracking
from actcache.runtime.progress import notify, progress
from actcache.runtime.ranks import Ranks, together
from actcache.runtime.splits import split_examples
from actcache.tracing.settings import ModelSettings, take_options

UNFINISHED = "unfinished"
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
    shape = HeadSettings(**take_options(options, HeadSettings))
    loading = ModelSettings(**take_options(options, ModelSettings))
    settings, folder = TrainSettings(**options), None if out is None else Folder.at(out)
    several = isinstance(data, list | tuple) and data and all(isinstance(each, str | os.PathLike) for each in data)
    sources: list[Any] = list(data) if several else [data]  # type: ignore[arg-type]
    if settings.weights and len(settings.weights) != len(sources):
        raise ActcacheError(f"there are {len(sources)} datasets and {len(settings.weights)} weights; give one for each")
    if folder:
        folder.require_room("head", overwrite)
    with together() as ranks, scratch_folder() as scratch, torch.random.fork_rng():
        if settings.batch < ranks.size:
            raise ActcacheError(f"a batch of {settings.batch} cannot be shared among {ranks.size} ranks; raise --batch")
        datasets = [read_items(source, scratch) for source in sources]
        backbone = load_backbone(Path(model).resolve() if Path(model).is_dir() else model, loading, shape.image_size)
        torch.manual_seed(settings.seed)
        head = Head(backbone, shape)
        head.source["weights"] = backbone.digest
        with (
            Features(backbone, connector_trains=settings.train == "full") as features,
            ranks.process_group(backbone.device),
        ):
            Run(head, datasets, settings, features, folder and folder / UNFINISHED, ranks).finish()
        if out is not None and ranks.leads:
            head.save(out, overwrite=overwrite)
            Folder.at(out).remove(UNFINISHED)
    return head


class Run:
    def __init__(
        self,
        head: Head,
        datasets: list[list[Item]],
        settings: TrainSettings,
        features: Features,
        shelf: Folder | None,
        ranks: Ranks,
    ) -> None:
        self.head, self.settings, self.features, self.shelf = head, settings, features, shelf
        self.ranks = ranks
        everything = [item for items in datasets for item in items]
        groups, subjects = [item.group for item in everything], [item.subjects for item in everything]
        self.split = split_examples(groups, subjects, settings.seed)
        training, order = set(self.split.training), {group: at for at, group in enumerate(self.split.validation)}
        self.datasets = [[item for item in items if item.group in training] for items in datasets]
        if not all(self.datasets):
            raise ActcacheError("one of the datasets is so small that the split leaves it nothing to train on")
        self.held_out = sorted((item for item in everything if item.group in order), key=lambda item: order[item.group])
        self.tested = [item for item in everything if item.group not in training and item.group not in order]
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

    def finish(self) -> None:
        head, settings, done = self.head, self.settings, self._resume()
        drawn = islice(
            draw(self.datasets, settings.weights or [1] * len(self.datasets), settings.seed), done * self.size, None
        )
        with (
            tracking(settings.wandb and self.ranks.leads, asdict(settings)) as log,
            progress("train", self.steps - done, "steps") as advance,
        ):
            for step in range(done + 1, self.steps + 1):
                entry = self._step(step, list(islice(drawn, self.size)))
                head.history.append(entry)
                if self.ranks.leads and (step % settings.validate_every == 0 or step == self.steps):
                    scores = Answers.of(head, self.held_out[:VALIDATION_QUESTIONS], self.features).summary()
                    entry |= {"val_nll": scores["nll"], "val_accuracy": scores["accuracy"]}
                    notify(f"step {step:,}: validation accuracy {scores['accuracy']:.1%}, NLL {scores['nll']:.3f}")
                    self._shelve()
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
        result.seen = names_of([*self.held_out, *(item for items in self.datasets for item in items)])
        result.test_groups = sorted(self.split.test)
        result.shared = sorted(set(result.seen).intersection(names_of(self.tested)))
        result.summary = asdict(self.settings) | {"steps": self.steps, "validation": answers.summary()}
        return result

    def _shelve(self) -> None:
        if self.shelf:
            history = torch.frombuffer(bytearray(json.dumps(self.head.history).encode()), dtype=torch.uint8)
            self.shelf.write(
                f"{self.job}.safetensors", safetensors.torch.save(self.optimiser.state() | {"history": history})
            )

    def _resume(self) -> int:
        if self.shelf and self.shelf.has(name := f"{self.job}.safetensors"):
            state = safetensors.torch.load(self.shelf.read(name))
            self.head.history = json.loads(state.pop("history").numpy().tobytes())
            self.optimiser.restore(state)
        if len({*map(tuple, self.ranks.gather([self.job, len(self.head.history)]))}) > 1:
            raise ActcacheError("the ranks do not share one dataset and one output; use a shared file system or a URL")
        return len(self.head.history)
