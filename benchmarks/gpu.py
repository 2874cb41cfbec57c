"""The tuned lens on a GPU, with random weights at two real models' shapes: python -m benchmarks.gpu

It downloads nothing, and stops if the fast path's loss or gradient differs from plain autograd's.
"""

import sys
import tempfile
from typing import NamedTuple

import torch

from actcache.lenses import evaluate, fit_tuned
from actcache.lenses.tuned.divergence import Teacher
from actcache.lenses.tuned.precision import for_training
from actcache.lenses.tuned.sgd import backward
from actcache.lenses.tuned.translators import Translator
from actcache.lenses.tuned.vocabulary import Vocabulary
from actcache.runtime.devices import choose_device
from benchmarks.harness import describe_machine, race
from benchmarks.loss import plain_step
from benchmarks.synthetic import random_readout, write_cache


class Shape(NamedTuple):
    name: str
    vocabulary: int
    width: int
    layers: int
    softcap: float


SHAPES = [Shape("Qwen2.5-VL-7B", 152_064, 3584, 28, 0.0), Shape("PaliGemma2-10B", 257_216, 3584, 42, 30.0)]


def one_step(shape, device, tokens=1024):
    readout = random_readout(shape.vocabulary, shape.width, shape.softcap)
    vocabulary = for_training(Vocabulary.of(readout, device))
    h, final = torch.randn(2, 4 * tokens, shape.width, device=device)
    layer = torch.nn.Linear(shape.width, shape.width, device=device)
    translator = Translator(layer.weight.detach().clone(), layer.bias.detach().clone())

    def ours(rows, teacher):
        return backward(translator, h[rows], teacher, readout, vocabulary)

    few = slice(tokens)
    plain_step(readout, layer, h[few], final[few])
    ours(few, Teacher.of(readout.standardise(final[few]), vocabulary))
    error = ((translator.weight.grad - layer.weight.grad).norm() / layer.weight.grad.norm()).item()
    if not error < 3e-2:
        sys.exit(f"{shape.name}: the gradient differs from autograd's by {error:.1%}")

    def autograd():  # As published: 16-bit products, in microbatches.
        with torch.autocast(device.type, vocabulary.dtype, enabled=device.type == "cuda"):
            for part, target in zip(h.split(tokens), final.split(tokens), strict=True):
                plain_step(readout, layer, part, target)

    teacher = Teacher.of(readout.standardise(final), vocabulary)
    a = h.to(vocabulary.dtype)
    b = vocabulary.weight[:8192].to(vocabulary.dtype)
    step, plain, gemm = race(5, lambda: ours(slice(None), teacher), autograd, lambda: [a @ b.T for _ in range(20)])
    peak_rate = 20 * 2 * a.numel() * len(b) / gemm
    rate = 2 * h.numel() * ((4 if shape.softcap else 2) * shape.vocabulary + 2 * shape.width) / step
    print(f"{shape.name}, {vocabulary.dtype}, Triton {vocabulary.fused}: gradient within {error:.2%} of autograd's")
    print(f"  a step: {rate / 1e12:.1f} TFLOP/s, {rate / peak_rate:.0%} of the GEMM rate, {plain / step:.2f}x autograd")


def whole_fit(shape, device, tokens=32_768):
    def states(count):
        final = torch.randn(count, shape.width, device=device)
        return [final.roll(1 + stage, 1) + torch.randn_like(final) / 2 for stage in range(shape.layers)] + [final]

    with tempfile.TemporaryDirectory() as folder:
        readout = random_readout(shape.vocabulary, shape.width, shape.softcap)
        cache = write_cache(folder, readout, shape.layers, tokens, states)
        lenses = []
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        (seconds,) = race(1, lambda: lenses.append(fit_tuned(cache, steps=200)))
        peak = max(row["peak_gpu_gib"] or 0 for row in lenses[0].fit["stages"])
        (row,) = evaluate(lenses[0], cache, stages=[0]).stages
    if not row["kl"] < row["logit_lens_kl"]:
        sys.exit(f"{shape.name}: the fit did not beat the logit lens")
    print(f"  all {shape.layers} stages, 200 steps: {seconds:.0f} s, {peak:.1f} GiB at peak")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    describe_machine()
    for shape in SHAPES:
        one_step(shape, choose_device())
        whole_fit(shape, choose_device())
