"""The fast recipe: a closed-form start, then a few preconditioned steps on samples of the vocabulary.

The final norm ignores scale, so a translator can be a matrix `A` on `x = [h, 1] / rms(h)` and still be affine.
Dividing by the size keeps the huge states of first positions from dominating.

Teacher and lens are compared on the same sample of the vocabulary. The sampling noise then shrinks with the KL
itself, and no pass over the whole vocabulary is needed for the training tokens.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from actcache.lenses.tuned.divergence import Teacher
from actcache.lenses.tuned.geometry import Geometry
from actcache.lenses.tuned.lens import Translator
from actcache.lenses.tuned.precision import for_training
from actcache.lenses.tuned.settings import FitSettings
from actcache.lenses.tuned.training import (
    BLOCK_ROWS,
    Fitted,
    Score,
    Validation,
    batch_rows,
    fetch,
    hold,
    subsample,
    summarise,
    through_norm,
)
from actcache.lenses.tuned.vocabulary import Vocabulary
from actcache.runtime.devices import free_bytes
from actcache.runtime.products import multiply
from actcache.store.cache import Cache

TOKENS_PER_STEP = 1024
EPOCHS = 2
STEP_RANGE = (25, 200)
START_TOKENS = 1 << 16
GEOMETRY_TOKENS = 2048
TRAINING_VOCABULARY = 2048
VALIDATION_VOCABULARY = 6144
# In units of each matrix's diagonal. Heavy damping is what keeps the steps from overfitting a small cache.
RIDGES = (1e-3, 3e-2, 1.0, 30.0)
GRAM_DAMPING = 0.5
FISHER_DAMPING = 10.0
# A first step's length in the preconditioner's metric, in units of sqrt(KL). It falls linearly to zero.
STRIDE = 0.2
VALIDATE_EVERY = 25
PATIENCE = 3
# The stages that train together share the teacher's work. These bound their states and their matrices.
HELD_BYTES = 1 << 30
DEVICE_BYTES = 3 << 30


@dataclass
class Student:
    """One stage in training."""

    stage: int
    states: Float[Tensor, "tokens d"]
    held_out: Float[Tensor, "validation d"]
    inverse_gram: Float[Tensor, "d+1 d+1"]
    matrix: Float[Tensor, "d+1 d"]
    best: Float[Tensor, "d+1 d"]
    best_kl: float
    best_step: int = 0
    setbacks: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)


class FastRecipe:
    def __init__(self, training: Cache, validation: Validation, settings: FitSettings) -> None:
        self.validation, self.seed, self.readout = validation, settings.seed, training.readout
        self.size = min(settings.tokens_per_step or TOKENS_PER_STEP, len(training))
        fewest, most = STEP_RANGE
        self.steps = settings.steps or min(max(math.ceil(EPOCHS * len(training) / self.size), fewest), most)
        self.training = subsample(training, max(self.steps * self.size, START_TOKENS), self.seed)
        self.device, width = validation.vocabulary.gain.device, len(self.readout.gain)
        working = 4 * width * (8 * width + 8 * self.size)
        room = DEVICE_BYTES if self.device.type == "cpu" else min(DEVICE_BYTES, free_bytes(self.device) // 2)
        self.stages_at_once = max(1, min(max(HELD_BYTES // (4 * width * len(self.training)), 3), room // working))

    def fit(self, stages: list[int], advance: Callable[[int], None]) -> list[Fitted]:
        active = students = [self._start(stage) for stage in stages]
        rows = batch_rows(len(self.training), self.size, self.steps, self.seed)
        batches = fetch([self._final, *(student.states for student in students)], rows, self.device)
        samples = self._geometry.samples(TRAINING_VOCABULARY, self.seed + 1)
        for step, (final, *states) in enumerate(batches, 1):
            batch, sample = dict(zip(stages, states, strict=True)), next(samples)
            teacher = Teacher.of(self.readout.standardise(final), sample)
            # A GPU wants the stages stacked in one GEMM; a CPU wants each one's work to stay in cache.
            for stack in [[student] for student in active] if self.device.type == "cpu" else [active]:
                self._step(stack, torch.stack([batch[student.stage] for student in stack]), teacher, sample, step)
            if step % VALIDATE_EVERY == 0 or step == self.steps:
                for student in active:
                    self._validate(student, step)
                active = [student for student in active if student.setbacks < PATIENCE]
            advance(len(stages) * (1 if active else self.steps - step + 1))
            if not active:
                break
        return [self._finish(student) for student in students]

    def _start(self, stage: int) -> Student:
        """Ridge-regress the standardised final state, shrinking toward the logit lens.

        So directions that the cache never shows pass through, as they must for the lens to work on other text.
        """
        states, held_out = hold(self.training, stage), self.validation.states(stage)
        width = states.shape[1]
        moments = torch.zeros(width + 1, 2 * width + 1, dtype=torch.float64, device=self.device)
        for h, final in fetch([states, self._final], torch.arange(len(states)).split(BLOCK_ROWS), self.device):
            x = features(h)
            moments += multiply(x.T, torch.cat([x, self.readout.standardise(final)], 1))
        gram, cross = (moments / len(states)).split([width + 1, width], dim=1)
        identity = torch.eye(width + 1, width, dtype=torch.float64, device=self.device)
        prior = identity * (cross.diagonal().sum() / gram.diagonal()[:-1].sum()).clamp_min(0.05)
        scales = gram.diagonal().clamp_min(1e-8).diag()
        residual = cross - gram @ prior
        options = [(prior + torch.linalg.solve(gram + ridge * scales, residual)).float() for ridge in RIDGES]
        score, choice = min((self._estimate(held_out, option), at) for at, option in enumerate(options))
        inverse_gram = torch.linalg.inv(gram + max(RIDGES[choice], GRAM_DAMPING) * scales).float()
        student = Student(stage, states, held_out, inverse_gram, options[choice].clone(), options[choice], score.kl)
        student.history.append(score.entry(stage, 0, STRIDE) | {"ridge": RIDGES[choice]})
        return student

    def _step(
        self,
        students: list[Student],
        h: Float[Tensor, "stages tokens d"],
        teacher: Teacher,
        sample: Vocabulary,
        step: int,
    ) -> None:
        """A natural-gradient step with Kronecker factors (Martens and Grosse, 2015, arXiv:1503.05671)."""
        x = features(h)
        y = multiply(x, torch.stack([student.matrix for student in students]), sample.dtype)
        kl, slope = through_norm(self.readout, y, teacher, sample)
        gradients = multiply(x.mT, slope, sample.dtype) / h.shape[1]
        for student, gradient, loss in zip(students, gradients, kl.mean(1), strict=True):
            direction = multiply(multiply(student.inverse_gram, gradient), self._inverse_fisher)
            scale = loss.clamp_min(0) / (direction * gradient).sum().clamp_min(1e-20)
            student.matrix -= self._stride(student, step - 1) * scale.sqrt() * direction

    def _stride(self, student: Student, done: int) -> float:
        return STRIDE * (1 - done / self.steps) / 2**student.setbacks

    def _validate(self, student: Student, step: int) -> None:
        """Keep an improvement. Otherwise go back to the best so far, with half the stride."""
        score = self._estimate(student.held_out, student.matrix)
        student.history.append(score.entry(student.stage, step, self._stride(student, step)))
        if score.kl < student.best_kl:
            student.best, student.best_kl, student.best_step = student.matrix.clone(), score.kl, step
        else:
            student.matrix, student.setbacks = student.best.clone(), student.setbacks + 1

    def _finish(self, student: Student) -> Fitted:
        """Rewrite `A` as `h + h W' + b`, at the size of the final state, and score exactly what is saved."""
        h, weight, bias = student.held_out, student.best[:-1].T, student.best[-1]
        scale = self._final_size / (h @ weight.T + bias).norm(dim=1).median().clamp_min(1e-12)
        translator = Translator(scale * weight - torch.eye(len(bias), device=self.device), scale * bias)
        logit_lens, tuned = self.validation.score(h), self.validation.score(translator(h))
        helps = tuned.kl < logit_lens.kl
        best, best_step = (tuned, student.best_step) if helps else (logit_lens, 0)
        summary = summarise(student.stage, logit_lens, best, best_step, student.history[-1]["step"])
        return Fitted(translator.to("cpu") if helps else None, summary, student.history)

    def _estimate(self, h: Tensor, matrix: Tensor) -> Score:
        """The validation score on one fixed, wide sample of the vocabulary."""
        return Score.of(self.readout.standardise(multiply(features(h), matrix)), *self._judge)

    @cached_property
    def _final(self) -> Tensor:
        return hold(self.training, self.training.final_stage)

    @cached_property
    def _final_size(self) -> Tensor:
        return self.validation.states(self.training.final_stage).norm(dim=1).median()

    @cached_property
    def _geometry(self) -> Geometry:
        z = self.readout.standardise(self._final[:GEOMETRY_TOKENS].to(self.device))
        return Geometry.of(z, for_training(self.validation.vocabulary))

    @cached_property
    def _inverse_fisher(self) -> Tensor:
        return self._geometry.inverse_fisher(FISHER_DAMPING)

    @cached_property
    def _judge(self) -> tuple[Teacher, Vocabulary]:
        sample = next(self._geometry.samples(VALIDATION_VOCABULARY, self.seed))
        sample = replace(sample, dtype=torch.float32, fused=False)
        return Teacher.of(self.validation.teacher.z, sample, report=True), sample


def features(h: Float[Tensor, "... d"]) -> Float[Tensor, "... d+1"]:
    size = h.norm(dim=-1, keepdim=True) / math.sqrt(h.shape[-1])
    return torch.cat([h, torch.ones_like(size)], -1).div_(size.clamp_min(1e-4))
