"""The fused loss and its gradient against plain autograd in float64."""

from dataclasses import replace
from itertools import islice

import pytest
import torch
from torch.nn import functional

from actcache.lenses.tuned import vocabulary as tiling
from actcache.lenses.tuned.divergence import Teacher, divergence, kl_and_gradient
from actcache.lenses.tuned.geometry import Geometry
from actcache.lenses.tuned.vocabulary import Vocabulary
from actcache.store.readout import Readout

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def ragged_tiles(monkeypatch):
    monkeypatch.setitem(tiling.TILES, "cpu", (16, 37))
    torch.manual_seed(0)


def random_readout(centred=False, softcap=0.0, size=200, width=12):
    weight = torch.randn(size, width) + 2  # As in GPT-2, the rows share a large mean.
    gain, shift = 1 + 0.3 * torch.randn(width), 0.3 * torch.randn(width)
    return Readout(weight, torch.randn(size), gain, shift, centred, 1e-2, softcap, None)


def plain_log_probabilities(readout, h):
    h = h - h.mean(-1, keepdim=True) if readout.centred else h
    normed = h / (h.square().mean(-1, keepdim=True) + readout.eps).sqrt() * readout.gain + readout.shift
    logits = normed @ readout.weight.to(h.dtype).T + readout.bias
    return (readout.softcap * torch.tanh(logits / readout.softcap) if readout.softcap else logits).log_softmax(-1)


def plain_kl(readout, y, final):
    ours, theirs = (plain_log_probabilities(readout, h) for h in (y, final))
    return functional.kl_div(ours, theirs, log_target=True, reduction="none").sum(-1)


@pytest.mark.parametrize("softcap", [0.0, 5.0])
@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 5e-3), (torch.bfloat16, 4e-2)])
def test_loss_and_gradient_equal_autograd(centred, softcap, dtype, tolerance):
    readout = random_readout(centred, softcap)
    vocabulary = replace(Vocabulary.of(readout, CPU), dtype=dtype)
    y, final = 3 * torch.randn(3, 50, 12) + 1, torch.randn(50, 12)
    kl, gradient = kl_and_gradient(readout, y, Teacher.of(readout.standardise(final), vocabulary), vocabulary)
    exact = y.double().requires_grad_()
    expected = plain_kl(readout, exact, final.double())
    expected.sum().backward()
    assert (kl - expected).norm() < tolerance * expected.norm()
    assert (gradient - exact.grad).norm() < tolerance * exact.grad.norm()


@pytest.mark.parametrize("softcap", [0.0, 50.0])
def test_the_likeliest_token_and_the_entropy(softcap):
    readout, h = random_readout(softcap=softcap), torch.randn(2, 50, 12)
    found = Vocabulary.of(readout, CPU).softmax(readout.standardise(h), statistics=True)
    assert torch.equal(found.top, readout(h).argmax(-1))
    assert torch.allclose(found.entropy, torch.distributions.Categorical(logits=readout(h)).entropy(), atol=1e-5)


def test_the_fisher_is_the_curvature_of_the_kl():
    readout = random_readout()
    z, vocabulary = readout.standardise(torch.randn(40, 12)), Vocabulary.of(readout, CPU)
    rows, bias = (vocabulary.weight * vocabulary.gain).double(), vocabulary.bias
    hessian = torch.func.hessian(lambda step: ((z + step) @ rows.T + bias).logsumexp(1).mean())(rows[0] * 0)
    assert torch.allclose(Geometry.of(z, vocabulary).fisher.double(), hessian, atol=1e-4)


@pytest.mark.parametrize("softcap", [0.0, 5.0])
def test_a_sampled_vocabulary_is_unbiased_and_exact_at_the_optimum(softcap):
    readout = random_readout(softcap=softcap, size=2000, width=3)
    z, vocabulary = readout.standardise(torch.randn(16, 3)), Vocabulary.of(readout, CPU)
    samples = list(islice(Geometry.of(z, vocabulary).samples(300, 0), 40))
    assert sum(map(len, samples)) / 40 == pytest.approx(300, rel=0.05)
    ratios = torch.stack([(sample.softmax(z).logsumexp - vocabulary.softmax(z).logsumexp).exp() for sample in samples])
    assert torch.allclose(ratios.mean(0), torch.ones(16), atol=0.08)
    result = divergence(z[None], Teacher.of(z, samples[0]), samples[0], gradient=True)
    assert max(result.kl.abs().max(), result.gradient.abs().max()) < 1e-5
