"""One exact loss-and-gradient step, beside plain autograd as the tuned-lens package does it."""

import tempfile

import torch

import actcache
from actcache.lenses.divergence import Teacher
from actcache.lenses.sgd import backward
from actcache.lenses.tuned import Translator
from actcache.lenses.vocabulary import Vocabulary
from benchmarks.harness import SMOLLM, compare, passages, race

TOKENS = 1024
STAGE = 15


def loss():
    model = actcache.load_model(SMOLLM, dtype="float32")
    with tempfile.TemporaryDirectory() as folder:
        cache = actcache.extract(model, passages(12, lambda _: 100), folder, stages=[STAGE])
        h, final = (cache.states(stage)[:TOKENS].to(model.device) for stage in cache.stages)
    norm, head = model.module.model.norm, model.module.lm_head
    layer = torch.nn.Linear(h.shape[1], h.shape[1], device=model.device)
    translator = Translator(layer.weight.detach().clone(), layer.bias.detach().clone())
    vocabulary = Vocabulary.of(model.readout, model.device)
    teacher = Teacher.of(model.readout.standardise(final), vocabulary)
    labels = head(norm(final)).log_softmax(-1)

    def autograd(labels):
        layer.zero_grad()
        predictions = head(norm(h + layer(h))).log_softmax(-1)
        torch.sum(labels.exp() * (labels - predictions), dim=-1).mean().backward()

    ours, theirs, given = race(
        5,
        lambda: backward(translator, h, teacher, model.readout, vocabulary),
        lambda: autograd(head(norm(final)).log_softmax(-1)),
        lambda: autograd(labels),
    )
    torch.testing.assert_close(translator.weight.grad, layer.weight.grad, rtol=1e-3, atol=1e-3)
    compare(f"loss and gradient, {TOKENS} tokens", ours, "autograd", theirs)
    compare("the same", ours, "autograd with its teacher free", given)
