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
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from actcache.lenses.minibatches import hold_stage, minibatch_rows, read_minibatches, subsample
from actcache.lenses.tuned.divergence import Teacher, kl_and_gradient
from actcache.lenses.tuned.geometry import Geometry
from actcache.lenses.tuned.precision import for_training
from actcache.lenses.tuned.results import StageResult, stage_summary
from actcache.lenses.tuned.settings import FitSettings
from actcache.lenses.tuned.translators import Translator
from actcache.lenses.tuned.validation import Validation, ValidationScore
from actcache.lenses.tuned.vocabulary import Vocabulary
from actcache.runtime.devices import free_bytes
from actcache.runtime.products import multiply
from actcache.store.cache import Cache

TOKENS_PER_STEP = 1024
EPOCHS = 2
FEWEST_STEPS = 25
MOST_STEPS = 200
# The regression reads at least this many tokens, if the cache has them, and BLOCK_ROWS at a time.
REGRESSION_TOKENS = 1 << 16
BLOCK_ROWS = 4096
GEOMETRY_TOKENS = 2048
# The sizes of the samples of the vocabulary.
TRAINING_VOCABULARY = 2048
VALIDATION_VOCABULARY = 6144
# In units of each matrix's diagonal. Heavy damping is what keeps the steps from overfitting a small cache.
RIDGES = (1e-3, 3e-2, 1.0, 30.0)
GRAM_DAMPING = 0.5
FISHER_DAMPING = 10.0
# A first step's length in the preconditioner's metric, in units of sqrt(KL). It falls linearly to zero.
STEP_SIZE = 0.2
VALIDATE_EVERY = 25
# A stage ends when this many validations have brought no improvement.
PATIENCE = 3
# The stages that train together share the teacher's work. These bound their states and their matrices.
HELD_BYTES = 1 << 30
DEVICE_BYTES = 3 << 30
# This many train together even if their states exceed HELD_BYTES, since large states lie in scratch files.
FEWEST_HELD_STAGES = 3


@dataclass(kw_only=True)
class Student:
    """One stage in training."""

    stage: int
    training_states: Float[Tensor, "tokens d"]
    validation_states: Float[Tensor, "validation d"]
    inverse_gram: Float[Tensor, "d+1 d+1"]
    matrix: Float[Tensor, "d+1 d"]
    best_matrix: Float[Tensor, "d+1 d"]
    best_kl: float
    best_step: int = 0
    failed_validations: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)


class FastRecipe:
    def __init__(self, training: Cache, validation: Validation, settings: FitSettings) -> None:
        self.validation = validation
        self.seed = settings.seed
        self.readout = training.readout
        self.device = validation.vocabulary.device
        self.tokens_per_step = min(settings.tokens_per_step or TOKENS_PER_STEP, len(training))
        steps_for_epochs = math.ceil(EPOCHS * len(training) / self.tokens_per_step)
        self.steps = settings.steps or min(max(steps_for_epochs, FEWEST_STEPS), MOST_STEPS)
        tokens_read = max(self.steps * self.tokens_per_step, REGRESSION_TOKENS)
        self.training = subsample(training, tokens_read, self.seed)
        self.stages_at_once = self._stages_that_fit()

    def prepare(self, map_over_ranks: object) -> None:
        """The ranks have no work to share, since each step computes its own teacher."""

    def fit(self, stages: list[int], advance: Callable[[int], None]) -> list[StageResult]:
        students = [self._start(stage) for stage in stages]
        active = students
        rows = minibatch_rows(len(self.training), self.tokens_per_step, self.steps, self.seed)
        held = [self._final_states, *(student.training_states for student in students)]
        samples = self._geometry.samples(TRAINING_VOCABULARY, self.seed + 1)
        for step, (final, *states) in enumerate(read_minibatches(held, rows, self.device), 1):
            states_at = dict(zip(stages, states, strict=True))
            sample = next(samples)
            teacher = Teacher.of(self.readout.standardise(final), sample)
            # A GPU wants the stages stacked in one product; a CPU wants each one's work to stay in cache.
            stacks = [[student] for student in active] if self.device.type == "cpu" else [active]
            for stack in stacks:
                h = torch.stack([states_at[student.stage] for student in stack])
                self._step(stack, h, teacher, sample, step)
            advance(len(stages))
            if step % VALIDATE_EVERY == 0 or step == self.steps:
                for student in active:
                    self._validate(student, step)
                active = [student for student in active if student.failed_validations < PATIENCE]
            if not active:
                advance(len(stages) * (self.steps - step))
                break
        return [self._finish(student) for student in students]

    def _stages_that_fit(self) -> int:
        width = len(self.readout.gain)
        state_bytes = 4 * width * len(self.training)
        host_limit = max(HELD_BYTES // state_bytes, FEWEST_HELD_STAGES)
        # A stage in training has about eight matrices and eight copies of a minibatch, in float32.
        working_bytes = 4 * width * (8 * width + 8 * self.tokens_per_step)
        room = DEVICE_BYTES
        if self.device.type != "cpu":
            room = min(room, free_bytes(self.device) // 2)
        device_limit = max(room // working_bytes, 1)
        return min(host_limit, device_limit)

    def _start(self, stage: int) -> Student:
        """Ridge-regress the standardised final state, shrinking toward the logit lens.

        So directions that the cache never shows pass through, as they must for the lens to work on other text.
        """
        training_states = hold_stage(self.training, stage)
        validation_states = self.validation.states(stage)
        gram, cross = self._regression_moments(training_states)
        # The logit lens, at the scale that fits best.
        identity = torch.eye(*cross.shape, dtype=torch.float64, device=self.device)
        prior = identity * (cross.diagonal().sum() / gram.diagonal()[:-1].sum()).clamp_min(0.05)
        scales = gram.diagonal().clamp_min(1e-8).diag()
        residual = cross - gram @ prior
        matrices = {ridge: (prior + torch.linalg.solve(gram + ridge * scales, residual)).float() for ridge in RIDGES}
        scores = {ridge: self._sampled_score(validation_states, matrices[ridge]) for ridge in RIDGES}
        ridge = min(RIDGES, key=scores.__getitem__)
        return Student(
            stage=stage,
            training_states=training_states,
            validation_states=validation_states,
            inverse_gram=torch.linalg.inv(gram + max(ridge, GRAM_DAMPING) * scales).float(),
            matrix=matrices[ridge].clone(),
            best_matrix=matrices[ridge],
            best_kl=scores[ridge].kl,
            history=[scores[ridge].history_entry(stage, 0, STEP_SIZE) | {"ridge": ridge}],
        )

    def _regression_moments(self, states: Float[Tensor, "tokens d"]) -> tuple[Tensor, Tensor]:
        """The means of `x x'` and of `x z'`, where `z` is the standardised final state. One product gives both."""
        width = states.shape[1]
        sums = torch.zeros(width + 1, 2 * width + 1, dtype=torch.float64, device=self.device)
        blocks = torch.arange(len(states)).split(BLOCK_ROWS)
        for h, final in read_minibatches([states, self._final_states], blocks, self.device):
            x = features(h)
            sums += multiply(x.T, torch.cat([x, self.readout.standardise(final)], 1))
        gram, cross = (sums / len(states)).split([width + 1, width], dim=1)
        return gram, cross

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
        matrices = torch.stack([student.matrix for student in students])
        translated = multiply(x, matrices, sample.dtype)
        kl, state_gradients = kl_and_gradient(self.readout, translated, teacher, sample)
        x_transposed = rearrange(x, "stages tokens features -> stages features tokens")
        gradients = multiply(x_transposed, state_gradients, sample.dtype) / h.shape[1]
        for student, gradient, loss in zip(students, gradients, kl.mean(1), strict=True):
            direction = multiply(multiply(student.inverse_gram, gradient), self._inverse_fisher)
            squared_length = (direction * gradient).sum().clamp_min(1e-20)
            scale = (loss.clamp_min(0) / squared_length).sqrt()
            student.matrix -= self._step_size(student, step - 1) * scale * direction

    def _step_size(self, student: Student, steps_done: int) -> float:
        return STEP_SIZE * (1 - steps_done / self.steps) / 2**student.failed_validations

    def _validate(self, student: Student, step: int) -> None:
        """Keep an improvement. Otherwise go back to the best so far, with half the step size."""
        score = self._sampled_score(student.validation_states, student.matrix)
        student.history.append(score.history_entry(student.stage, step, self._step_size(student, step)))
        if score.kl < student.best_kl:
            student.best_matrix = student.matrix.clone()
            student.best_kl = score.kl
            student.best_step = step
        else:
            student.matrix = student.best_matrix.clone()
            student.failed_validations += 1

    def _finish(self, student: Student) -> StageResult:
        """Rewrite `A` as `h + h W' + b`, at the size of the final state, and score exactly what is saved."""
        h = student.validation_states
        weight = student.best_matrix[:-1].T
        bias = student.best_matrix[-1]
        scale = self._final_size / (h @ weight.T + bias).norm(dim=1).median().clamp_min(1e-12)
        translator = Translator(scale * weight - torch.eye(len(bias), device=self.device), scale * bias)
        logit_lens = self.validation.score(h)
        tuned = self.validation.score(translator(h))
        helps = tuned.kl < logit_lens.kl
        summary = stage_summary(
            student.stage,
            logit_lens=logit_lens,
            best=tuned if helps else logit_lens,
            best_step=student.best_step if helps else 0,
            steps=student.history[-1]["step"],
        )
        return StageResult(translator.to("cpu") if helps else None, summary, student.history)

    def _sampled_score(self, h: Float[Tensor, "validation d"], matrix: Float[Tensor, "d+1 d"]) -> ValidationScore:
        z = self.readout.standardise(multiply(features(h), matrix))
        return ValidationScore.of(z, self._validation_teacher, self._validation_sample)

    @cached_property
    def _final_states(self) -> Tensor:
        return hold_stage(self.training, self.training.final_stage)

    @cached_property
    def _final_size(self) -> Tensor:
        return self.validation.states(self.training.final_stage).norm(dim=1).median()

    @cached_property
    def _geometry(self) -> Geometry:
        z = self.readout.standardise(self._final_states[:GEOMETRY_TOKENS].to(self.device))
        return Geometry.of(z, for_training(self.validation.vocabulary))

    @cached_property
    def _inverse_fisher(self) -> Tensor:
        return self._geometry.inverse_fisher(FISHER_DAMPING)

    @cached_property
    def _validation_sample(self) -> Vocabulary:
        """One fixed, wide sample of the vocabulary, in float32, so that a stage's scores can be compared."""
        sample = next(self._geometry.samples(VALIDATION_VOCABULARY, self.seed))
        return replace(sample, dtype=torch.float32, fused=False)

    @cached_property
    def _validation_teacher(self) -> Teacher:
        return Teacher.of(self.validation.teacher.z, self._validation_sample, statistics=True)


def features(h: Float[Tensor, "... d"]) -> Float[Tensor, "... d+1"]:
    """`[h, 1] / rms(h)`."""
    rms = h.norm(dim=-1, keepdim=True) / math.sqrt(h.shape[-1])
    return torch.cat([h, torch.ones_like(rms)], -1).div_(rms.clamp_min(1e-4))
