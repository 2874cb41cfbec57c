"""The published recipe of VLM-MCQA (github.com/DivyG007/vlm-mcqa), on the fused loss."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from actcache.lenses.tuned.divergence import Teacher
from actcache.lenses.tuned.lens import Translator
from actcache.lenses.tuned.precision import for_training
from actcache.lenses.tuned.settings import FitSettings
from actcache.lenses.tuned.training import (
    BLOCK_ROWS,
    Fitted,
    Validation,
    batch_rows,
    fetch,
    hold,
    summarise,
    through_norm,
)
from actcache.lenses.tuned.vocabulary import Softmax, Vocabulary
from actcache.runtime.products import multiply
from actcache.runtime.scratch import scratch_array
from actcache.store.cache import Cache
from actcache.store.readout import Readout

STEPS = 250
TOKENS_PER_STEP = 1 << 14
RATE = 0.1
MOMENTUM = 0.9
WEIGHT_DECAY = 1e-3
GRADIENT_CLIP = 1.0
VALIDATE_EVERY = 25
# The recipe, as VLM-MCQA's own files record it.
PUBLISHED_CONFIG = {
    "optimizer": "sgd_nesterov",
    "lr_scale": round(RATE / (1 - MOMENTUM), 6),
    "momentum": MOMENTUM,
    "weight_decay": WEIGHT_DECAY,
    "grad_clip": GRADIENT_CLIP,
    "eval_every": VALIDATE_EVERY,
}


class SgdRecipe:
    stages_at_once = 1
    """Each stage draws its own batches."""

    def __init__(self, training: Cache, validation: Validation, settings: FitSettings) -> None:
        self.training, self.validation, self.seed = training, validation, settings.seed
        self.steps, self.size = settings.steps or STEPS, settings.tokens_per_step or TOKENS_PER_STEP
        self.vocabulary, self.readout = for_training(validation.vocabulary), training.readout
        self.device = self.vocabulary.gain.device

    def fit(self, stages: list[int], advance: Callable[[int], None]) -> list[Fitted]:
        return [self._fit_stage(stage, advance) for stage in stages]

    def _fit_stage(self, stage: int, advance: Callable[[int], None]) -> Fitted:
        width, held_out = len(self.readout.gain), self.validation.states(stage)
        translator = Translator.zero(width).to(self.device)
        optimiser = torch.optim.SGD(translator, RATE, MOMENTUM, weight_decay=WEIGHT_DECAY, nesterov=True)
        best = logit_lens = self.validation.score(held_out)
        kept, best_step, history = None, 0, [best.entry(stage, 0, RATE)]
        rows = batch_rows(len(self.training), self.size, self.steps, self.seed * 1000 + stage)
        batches = fetch([hold(self.training, stage), *self._teacher], rows, self.device)
        for step, (h, final, logsumexp, mean) in enumerate(batches, 1):
            teacher = Teacher(self.readout.standardise(final), Softmax(logsumexp, mean))
            backward(translator, h, teacher, self.readout, self.vocabulary)
            torch.nn.utils.clip_grad_norm_(translator, GRADIENT_CLIP)
            optimiser.param_groups[0]["lr"] = RATE * (1 - (step - 1) / self.steps)
            optimiser.step()
            if step % VALIDATE_EVERY == 0 or step == self.steps:
                score = self.validation.score(translator(held_out))
                history.append(score.entry(stage, step, RATE * (1 - step / self.steps)))
                if score.kl < best.kl:
                    best, best_step = score, step
                    kept = Translator(*(part.cpu().clone() for part in translator))
            advance(1)
        return Fitted(kept, summarise(stage, logit_lens, best, best_step, self.steps), history)

    def consult_teacher(self, divide: Callable[..., Iterator[dict[str, Tensor]]]) -> None:
        """Hold every training token's final state and moments, computed once for all stages, steps and ranks."""
        final = hold(self.training, self.training.final_stage)
        shapes = (len(final),), (len(final), 0 if self.vocabulary.softcap else final.shape[1])
        logsumexp, mean = (torch.from_numpy(scratch_array(shape, "float32")) for shape in shapes)

        def moments(start: int) -> dict[str, Tensor]:
            z = self.readout.standardise(final[start : start + BLOCK_ROWS].to(self.device))
            softmax = Teacher.of(z, self.vocabulary).softmax
            return {"logsumexp": softmax.logsumexp.cpu(), "mean": softmax.mean.cpu()}

        starts = range(0, len(final), BLOCK_ROWS)
        for start, found in zip(starts, divide(moments, starts), strict=True):
            logsumexp[start : start + BLOCK_ROWS], mean[start : start + BLOCK_ROWS] = found["logsumexp"], found["mean"]
        self._teacher = [final, logsumexp, mean]


def backward(translator: Translator, h: Tensor, teacher: Teacher, readout: Readout, vocabulary: Vocabulary) -> Tensor:
    """Return the batch's mean KL, and leave its gradient on the translator."""
    # Raw states overflow float16, so these two products take 16-bit operands only as bfloat16.
    dtype = torch.bfloat16 if vocabulary.dtype == torch.bfloat16 else torch.float32
    y = multiply(h, translator.weight.T, dtype, into=h + translator.bias)
    kl, slope = through_norm(readout, y[None], teacher, vocabulary)
    translator.weight.grad = multiply(slope[0].T, h, dtype) / len(h)
    translator.bias.grad = slope[0].mean(0)
    return kl.mean()
