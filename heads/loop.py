"""One run of training: split the questions, take the steps, validate, and at the end fit the temperatures.

A step is a function of the seed and its number alone, so a run that resumes ends exactly as a whole one does.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from actcache.heads.checkpoints import Checkpoints
from actcache.heads.datasets import Query, input_digests, origins_of
from actcache.heads.fitted import Training
from actcache.heads.head import Head
from actcache.heads.learner import Learner
from actcache.heads.metrics import MIN_QUESTIONS, Predictions, fit_temperatures
from actcache.heads.objective import SAMPLES
from actcache.heads.optimiser import Optimiser, centre_type_embeddings
from actcache.heads.sampling import draw
from actcache.heads.sequences import Order
from actcache.heads.settings import TrainSettings
from actcache.runtime.errors import ActcacheError
from actcache.runtime.outputs import Output
from actcache.runtime.progress import notify, progress
from actcache.runtime.ranks import Ranks
from actcache.runtime.reports.history import tracking
from actcache.stats.seen import Seen
from actcache.stats.splits import Split, split_examples
from actcache.tracing.features import ImageFeatures

VALIDATION_QUESTIONS = 256
CALIBRATION_QUESTIONS = 4096


class SplitQueries(NamedTuple):
    split: Split
    training: list[list[Query]]
    """By dataset."""
    validation: list[Query]
    """In the split's order of groups, which is random, so that its start is a fair sample."""
    seen: Seen


def split_queries(datasets: list[list[Query]], settings: TrainSettings) -> SplitQueries:
    everything = list(chain(*datasets))
    origins = origins_of(everything)
    split = split_examples(origins, settings.seed, settings.split_by_group)
    training_groups = set(split.training)
    training = [[query for query in dataset if query.group in training_groups] for dataset in datasets]
    if not all(training):
        raise ActcacheError("one of the datasets is so small that the split leaves it nothing to train on")

    inputs = input_digests(everything)
    is_trained_input = np.isin(inputs, inputs[origins.in_groups(split.training)])
    validates = origins.in_groups(split.validation) & ~is_trained_input
    validation = [everything[index] for index in np.flatnonzero(validates)]
    if not validation:
        raise ActcacheError("every validation question is also a training question; add more varied ones")
    rank_of = {group: rank for rank, group in enumerate(split.validation)}
    validation.sort(key=lambda query: rank_of[query.group])

    is_fitted = origins.in_groups(split.training + split.validation)
    return SplitQueries(split, training, validation, Seen.of(origins, split, inputs[is_fitted]))


class Run:
    def __init__(
        self,
        head: Head,
        datasets: list[list[Query]],
        settings: TrainSettings,
        features: ImageFeatures,
        output: Output | None,
        ranks: Ranks,
    ) -> None:
        self.head = head
        self.settings = settings
        self.features = features
        self.ranks = ranks
        self.data = split_queries(datasets, settings)
        self.job = Checkpoints.job_of(head, settings, datasets)
        self.checkpoints = None
        if output:
            self.checkpoints = Checkpoints(output.draft(self.job))
            self.checkpoints.adopt_format_1(head, settings, datasets, self.data.split)

        self.step_size = settings.batch * settings.accumulate
        training_questions = sum(map(len, self.data.training))
        self.steps = settings.steps or math.ceil(settings.epochs * training_questions / self.step_size)
        equal_weights = [1.0] * len(datasets)
        self.weights = settings.weights or equal_weights

        centre_type_embeddings(head, draw(self.data.training, equal_weights, settings.seed), features)
        self.optimiser = Optimiser(head, settings)
        parameters = list(self.optimiser.parameters.values())
        self.learner = Learner(head, features, parameters, settings.objective, ranks).across_ranks()

    def finish(self) -> None:
        """Take the steps that are left, and leave the head trained and calibrated."""
        head = self.head
        settings = self.settings
        done = self._resume()
        drawn = islice(draw(self.data.training, self.weights, settings.seed), done * self.step_size, None)
        with (
            tracking(settings.wandb and self.ranks.is_first, asdict(settings)) as log,
            progress("train", self.steps - done, "steps") as advance,
        ):
            for step in range(done + 1, self.steps + 1):
                entry = self._step(step, list(islice(drawn, self.step_size)))
                head.history.append(entry)
                validates = step % settings.validate_every == 0 or step == self.steps
                if validates and self.ranks.is_first:
                    entry |= self._validate(step)
                    if self.checkpoints:
                        self.checkpoints.save(self.optimiser.state(), head.history)
                log(entry)
                advance(1)
        head.backbone.module.requires_grad_(False).eval()
        head.tuned = {name: self.optimiser.masters[name] for name in self.optimiser.backbone_parameters}
        head.training = self._calibrate()

    def _resume(self) -> int:
        """Returns how many steps are done."""
        if self.checkpoints and (saved := self.checkpoints.load()):
            state, self.head.history = saved
            self.optimiser.restore(state)
        done = len(self.head.history)
        starting_points = {tuple(each) for each in self.ranks.gather([self.job, done])}
        if len(starting_points) > 1:
            raise ActcacheError("the ranks do not share one dataset and one output; use a shared file system or a URL")
        return done

    def _step(self, step: int, pairs: Sequence[tuple[Query, Order]]) -> dict[str, Any]:
        """Returns the step's entry in the history."""
        step_seed = random.Random(f"{self.settings.seed}:{step}").getrandbits(63)
        torch.manual_seed(step_seed)
        most_options = max(len(order) for _, order in pairs)
        noise = torch.randn(SAMPLES, len(pairs), most_options)
        torch.manual_seed(step_seed + 1 + self.ranks.rank)  # The ranks share the noise, but each has its own dropout.

        total_cross_entropy = 0.0
        self.head.network.train()
        for start in range(0, len(pairs), self.settings.batch):
            batch = slice(start, start + self.settings.batch)
            with torch.enable_grad():
                loss, cross_entropy = self.learner(pairs[batch], noise[:, batch])
                (loss / len(pairs)).backward()
            self.optimiser.accumulate_gradients()
            total_cross_entropy += cross_entropy.item()
        self.head.network.eval()

        gradient_norm = self.optimiser.step(step - 1, self.steps)
        if not math.isfinite(gradient_norm):
            raise ActcacheError(f"the gradient of step {step} is not finite; lower the rates")
        return {"step": step, "train_ce": total_cross_entropy / len(pairs), "gradient_norm": gradient_norm}

    def _validate(self, step: int) -> dict[str, float]:
        scores = Predictions.of(self.head, self.data.validation[:VALIDATION_QUESTIONS], self.features).summary()
        notify(f"step {step:,}: validation accuracy {scores['accuracy']:.1%}, NLL {scores['nll']:.3f}")
        return {"val_nll": scores["nll"], "val_accuracy": scores["accuracy"]}

    def _calibrate(self) -> Training:
        queries = self.data.validation[:CALIBRATION_QUESTIONS]
        predictions = Predictions.of(self.head, queries, self.features)
        temperatures = fit_temperatures(predictions)
        if not temperatures:
            notify(f"under {MIN_QUESTIONS} held-out questions, so the temperatures stay 1; calibrate on more data")
        truncated = sum(bool(self.head.lay_out(query, self.features).truncated) for query in queries)
        if truncated:
            notify(
                f"{truncated:,} of {len(queries):,} held-out questions were truncated; see --max-len and --head-max-len"
            )
        summary = asdict(self.settings) | {"steps": self.steps, "validation": predictions.summary()}
        training = Training(seen=self.data.seen, summary=summary)
        training.temperatures |= temperatures
        return training
