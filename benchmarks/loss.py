"""One exact loss-and-gradient step, beside plain autograd as the tuned-lens package does it."""

import tempfile

import torch

import actcache
from actcache.lenses.tuned.divergence import Teacher
from actcache.lenses.tuned.sgd import backward
from actcache.lenses.tuned.translators import Translator
from actcache.lenses.tuned.vocabulary import Vocabulary
from actcache.runtime.devices import choose_device
from benchmarks.harness import SMOLLM, compare, passages, race

TOKENS = 1024
STAGE = 15


def plain_step(readout, layer, h, final, labels=None):
    """Leave the gradient on `layer`. Given `labels`, the teacher costs nothing."""
    layer.zero_grad()
    labels = readout(final).log_softmax(-1) if labels is None else labels
    predictions = readout(h + layer(h)).log_softmax(-1)
    torch.sum(labels.exp() * (labels - predictions), dim=-1).mean().backward()


def batch(cache, stage):
    rows, device = cache.take(slice(TOKENS)), choose_device()
    h, final = (rows.states(at).to(device).float() for at in (stage, cache.final_stage))
    return torch.nn.Linear(h.shape[1], h.shape[1], device=device), h, final


def autograd_step(cache, stage):
    arguments = batch(cache, stage)
    return lambda: plain_step(cache.readout, *arguments)


def loss():
    with tempfile.TemporaryDirectory() as folder:
        cache = actcache.extract(SMOLLM, passages(12, lambda _: 100), folder, stages=[STAGE])
        readout, (layer, h, final) = cache.readout, batch(cache, STAGE)
    translator = Translator(layer.weight.detach().clone(), layer.bias.detach().clone())
    vocabulary = Vocabulary.of(readout, h.device)
    teacher, labels = Teacher.of(readout.standardise(final), vocabulary), readout(final).log_softmax(-1)
    ours, theirs, given = race(
        5,
        lambda: backward(translator, h, teacher, readout, vocabulary),
        lambda: plain_step(readout, layer, h, final),
        lambda: plain_step(readout, layer, h, final, labels),
    )
    torch.testing.assert_close(translator.weight.grad, layer.weight.grad, rtol=1e-3, atol=1e-3)
    compare(f"loss and gradient, {TOKENS} tokens", ours, "autograd", theirs)
    compare("the same", ours, "autograd with its teacher free", given)
