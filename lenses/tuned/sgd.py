"""The published recipe of VLM-MCQA (github.com/DivyG007/vlm-mcqa), on the fused loss."""

from collections.abc import Callable, Iterator

import torch
from einops import rearrange
from torch import Tensor

from actcache.lenses.minibatches import hold_stage, minibatch_rows, read_minibatches
from actcache.lenses.tuned.divergence import Teacher, kl_and_gradient
from actcache.lenses.tuned.precision import for_training
from actcache.lenses.tuned.results import StageResult, stage_summary
from actcache.lenses.tuned.settings import FitSettings
from actcache.lenses.tuned.translators import Translator
from actcache.lenses.tuned.validation import Validation
from actcache.lenses.tuned.vocabulary import Softmax, Vocabulary
from actcache.runtime.products import multiply
from actcache.runtime.scratch import scratch_array
from actcache.store.cache import Cache
from actcache.store.readout import Readout

STEPS = 250
TOKENS_PER_STEP = 1 << 14
LEARNING_RATE = 0.1
MOMENTUM = 0.9
WEIGHT_DECAY = 1e-3
GRADIENT_CLIP = 1.0
VALIDATE_EVERY = 25
# The teacher's statistics are computed for this many tokens at a time.
BLOCK_ROWS = 4096
# The recipe, as VLM-MCQA's own files record it.
PUBLISHED_CONFIG = {
    "optimizer": "sgd_nesterov",
    "lr_scale": round(LEARNING_RATE / (1 - MOMENTUM), 6),
    "momentum": MOMENTUM,
    "weight_decay": WEIGHT_DECAY,
    "grad_clip": GRADIENT_CLIP,
    "eval_every": VALIDATE_EVERY,
}


class SgdRecipe:
    stages_at_once = 1
    """Each stage draws its own batches."""

    def __init__(self, training: Cache, validation: Validation, settings: FitSettings) -> None:
        self.training = training
        self.validation = validation
        self.seed = settings.seed
        self.steps = settings.steps or STEPS
        self.tokens_per_step = settings.tokens_per_step or TOKENS_PER_STEP
        self.readout = training.readout
        self.vocabulary = for_training(validation.vocabulary)
        self.device = self.vocabulary.device
        self._teacher: list[Tensor] = []
        """For every training token: its final state, and its softmax's `logsumexp` and `mean`."""

    def prepare(self, map_over_ranks: Callable[..., Iterator[dict[str, Tensor]]]) -> None:
        """Compute the teacher, once for all stages, steps and ranks."""
        final = hold_stage(self.training, self.training.final_stage)
        mean_width = 0 if self.vocabulary.softcap else final.shape[1]
        logsumexp = torch.from_numpy(scratch_array((len(final),), "float32"))
        mean = torch.from_numpy(scratch_array((len(final), mean_width), "float32"))

        def softmax_of_block(start: int) -> dict[str, Tensor]:
            z = self.readout.standardise(final[start : start + BLOCK_ROWS].to(self.device))
            softmax = Teacher.of(z, self.vocabulary).softmax
            return {"logsumexp": softmax.logsumexp.cpu(), "mean": softmax.mean.cpu()}

        starts = range(0, len(final), BLOCK_ROWS)
        for start, block in zip(starts, map_over_ranks(softmax_of_block, starts), strict=True):
            logsumexp[start : start + BLOCK_ROWS] = block["logsumexp"]
            mean[start : start + BLOCK_ROWS] = block["mean"]
        self._teacher = [final, logsumexp, mean]

    def fit(self, stages: list[int], advance: Callable[[int], None]) -> list[StageResult]:
        return [self._fit_stage(stage, advance) for stage in stages]

    def _fit_stage(self, stage: int, advance: Callable[[int], None]) -> StageResult:
        translator = Translator.zero(len(self.readout.gain)).to(self.device)
        optimiser = torch.optim.SGD(
            translator, lr=LEARNING_RATE, momentum=MOMENTUM, weight_decay=WEIGHT_DECAY, nesterov=True
        )
        validation_states = self.validation.states(stage)
        logit_lens = self.validation.score(validation_states)
        history = [logit_lens.history_entry(stage, 0, LEARNING_RATE)]
        best = logit_lens
        best_step = 0
        best_translator = None

        rows = minibatch_rows(len(self.training), self.tokens_per_step, self.steps, self.seed * 1000 + stage)
        held = [hold_stage(self.training, stage), *self._teacher]
        for step, (h, final, logsumexp, mean) in enumerate(read_minibatches(held, rows, self.device), 1):
            teacher = Teacher(self.readout.standardise(final), Softmax(logsumexp, mean))
            backward(translator, h, teacher, self.readout, self.vocabulary)
            torch.nn.utils.clip_grad_norm_(translator, GRADIENT_CLIP)
            optimiser.param_groups[0]["lr"] = self._learning_rate(step - 1)
            optimiser.step()
            if step % VALIDATE_EVERY == 0 or step == self.steps:
                score = self.validation.score(translator(validation_states))
                history.append(score.history_entry(stage, step, self._learning_rate(step)))
                if score.kl < best.kl:
                    best = score
                    best_step = step
                    best_translator = Translator(translator.weight.cpu().clone(), translator.bias.cpu().clone())
            advance(1)
        summary = stage_summary(stage, logit_lens=logit_lens, best=best, best_step=best_step, steps=self.steps)
        return StageResult(best_translator, summary, history)

    def _learning_rate(self, steps_done: int) -> float:
        return LEARNING_RATE * (1 - steps_done / self.steps)


def backward(translator: Translator, h: Tensor, teacher: Teacher, readout: Readout, vocabulary: Vocabulary) -> Tensor:
    """Return the batch's mean KL, and leave its gradient on the translator."""
    # Raw states overflow float16, so these two products take 16-bit operands only as bfloat16.
    dtype = torch.bfloat16 if vocabulary.dtype == torch.bfloat16 else torch.float32
    translated = multiply(h, translator.weight.T, dtype, into=h + translator.bias)
    kl, gradients = kl_and_gradient(readout, rearrange(translated, "tokens d -> 1 tokens d"), teacher, vocabulary)
    translator.weight.grad = multiply(gradients[0].T, h, dtype) / len(h)
    translator.bias.grad = gradients[0].mean(0)
    return kl.mean()
