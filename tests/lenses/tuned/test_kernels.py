"""The GPU path. Without a GPU the kernels run under Triton's interpreter, and are compiled for two cards."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from actcache.lenses import evaluate, fit_tuned
from actcache.lenses.tuned import elementwise, precision
from actcache.lenses.tuned.divergence import Teacher, kl_and_gradient
from actcache.lenses.tuned.sgd import backward
from actcache.lenses.tuned.translators import Translator
from actcache.lenses.tuned.vocabulary import Vocabulary
from benchmarks import gpu
from tests.lenses.tuned.test_divergence import CPU, random_readout

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def compare_with_torch(device):
    torch.manual_seed(0)
    for softcap, sampled in [(0.0, False), (0.0, True), (5.0, False), (5.0, True)]:
        readout = random_readout(softcap=softcap)
        counts = torch.rand(200, device=device) if sampled else None
        y, final = torch.randn(2, 9, 12, device=device), torch.randn(9, 12, device=device)
        for dtype, tolerance in [(torch.float32, 2e-5), (torch.float16, 2e-3)]:
            plain = replace(Vocabulary.of(readout, device), tile_shape=(8, 75), log_counts=counts, dtype=dtype)
            expected, found = (
                kl_and_gradient(readout, y, Teacher.of(readout.standardise(final), vocabulary), vocabulary)
                for vocabulary in (plain, replace(plain, fused=True))
            )
            assert all((a - b).norm() < tolerance * b.norm() for a, b in zip(found, expected, strict=True))
        assert precision.agrees(device, torch.float16, True, softcap)


def test_the_kernels_equal_torch_under_the_interpreter():
    pytest.importorskip("triton")
    program = "from tests.lenses.tuned.test_kernels import *; compare_with_torch(CPU)"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.parametrize(("capability", "narrow"), [(75, "fp16"), (80, "bf16"), (90, "bf16")])
def test_the_kernels_compile(capability, narrow, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from actcache.lenses.tuned.kernels import absorb_row, contrast_row

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for kernel, cap in [(absorb_row, 0.0), (absorb_row, 30.0), (contrast_row, 30.0)]:
        constants = {"CAP": cap, "SAMPLED": bool(cap), "BLOCK": 8192}
        types = {"width": "i32", "weights": f"*{narrow}", "errors": f"*{narrow}"} | dict.fromkeys(
            constants, "constexpr"
        )
        source = triton.compiler.ASTSource(
            kernel, {name: types.get(name, "*fp32") for name in kernel.arg_names}, constants
        )
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options={"num_warps": 16})
        assert f"sm_{capability}" in compiled.asm["ptx"]
        assert compiled.asm["cubin"]


@pytest.mark.parametrize("fault", [lambda weights, shrink: (weights, shrink * 0 + 1), lambda *_: 1 / 0])
def test_the_first_use_check_catches_a_wrong_or_failing_kernel(fault, monkeypatch, capsys):
    class Broken:
        absorb = staticmethod(lambda *arguments: fault(*elementwise.absorb(*arguments)))

    monkeypatch.setattr(Vocabulary, "elementwise", property(lambda self: Broken if self.fused else elementwise))
    assert not precision.agrees.__wrapped__(CPU, torch.bfloat16, True, 0.0)
    assert "the Triton kernels" in capsys.readouterr().err
    assert precision.agrees.__wrapped__(CPU, torch.bfloat16, False, 0.0)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="torch has no CUDA operators")
@pytest.mark.skipif(torch.__version__ < "2.14", reason="slicing a fake CUDA tensor asks for a driver in torch 2.9")
@pytest.mark.parametrize("softcap", [0.0, 5.0])
def test_a_step_on_cuda_never_waits_for_a_value(softcap):
    """Fake tensors have a device and a dtype and no values, so reading one on the host raises."""
    readout = random_readout(softcap=softcap)
    with FakeTensorMode(), torch.device("cuda"):
        vocabulary = Vocabulary(
            torch.ones(200, 12), torch.ones(12), torch.ones(200), softcap, (16, 64), dtype=torch.bfloat16
        )
        translator, h = Translator.zero(12), torch.ones(40, 12)
        loss = backward(translator, h, Teacher.of(h, vocabulary), readout, vocabulary)
    assert (loss.device.type, translator.weight.grad.dtype) == ("cuda", torch.float32)


@pytest.mark.parametrize("softcap", [0.0, 30.0])
def test_the_gpu_benchmark_runs_at_a_small_size(softcap, capsys):
    shape, device = gpu.Shape("small", 300, 16, 2, softcap), gpu.choose_device()
    gpu.one_step(shape, device, tokens=32)
    gpu.whole_fit(shape, device, tokens=1024)
    assert "all 2 stages" in capsys.readouterr().out


@needs_gpu
def test_the_kernels_equal_torch_on_a_gpu():
    compare_with_torch(torch.device("cuda"))


@needs_gpu
@pytest.mark.parametrize("recipe", ["fast", "sgd"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_a_gpu_fits_as_well_as_a_cpu(family, recipe, text_cache):
    cache = text_cache(family)
    lenses = (fit_tuned(cache, recipe=recipe, tokens_per_step=512, device=device) for device in ("cpu", "cuda"))
    on_cpu, on_gpu = ([row["kl"] for row in evaluate(lens, cache).stages] for lens in lenses)
    assert on_gpu == pytest.approx(on_cpu, rel=0.05)
