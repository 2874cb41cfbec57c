"""At a real model's vocabulary, nothing holds an array of tokens x vocabulary."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from actcache.lenses import evaluate, fit_tuned, logit_lens, show
from actcache.lenses.tuned.geometry import Geometry
from actcache.lenses.tuned.vocabulary import Vocabulary
from benchmarks.synthetic import random_readout, write_cache

VOCABULARY = 152_000
POSITIONS = 1000
WIDTH = 8
WHOLE_BYTES = 4 * POSITIONS * VOCABULARY


class Allocations(TorchDispatchMode):
    """Of the tensors that torch makes within the block: the most bytes, and the most buffers, alive at once."""

    def __init__(self):
        super().__init__()
        self.alive = weakref.WeakSet()
        self.largest = self.peak_bytes = self.peak_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.alive.update(leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        sizes = [storage.nbytes() for storage in self.alive]
        self.largest = max([self.largest, *sizes])
        self.peak_bytes = max(self.peak_bytes, sum(sizes))
        self.peak_count = max(self.peak_count, len(sizes))
        return result


def synthetic_cache(folder, example_tokens):
    torch.manual_seed(0)

    def states(count):
        return [torch.randn(count, WIDTH), torch.randn(count, WIDTH)]

    return write_cache(folder, random_readout(VOCABULARY, WIDTH), 1, POSITIONS, states, example_tokens)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """One example of 1,000 positions."""
    return synthetic_cache(tmp_path_factory.mktemp("wide"), POSITIONS)


def test_top_works_in_blocks_and_equals_the_whole(cache):
    lens, h = logit_lens(cache), cache.states(0)
    with Allocations() as made:
        top = lens.top(h, 0, k=3)
    assert 0 < made.peak_bytes < WHOLE_BYTES / 3
    rows = [0, 109, 110, 999]  # The first block has 110.
    expected = lens(h[rows], 0).softmax(1).topk(3)
    assert torch.equal(top.ids[rows], expected.indices)
    assert torch.allclose(top.scores[rows], expected.values, atol=1e-5)


def test_show_works_in_blocks_and_equals_the_whole(cache):
    with Allocations() as made:
        (reading,) = show("logit", cache, stages=[0]).readings
    assert 0 < made.largest < WHOLE_BYTES / 8
    assert made.peak_bytes < WHOLE_BYTES
    rows = [0, 109, 110, 999]
    ours, final = (torch.distributions.Categorical(logits=cache.readout(cache.states(at)[rows])) for at in (0, 1))
    expected = torch.distributions.kl_divergence(final, ours)
    assert torch.allclose(torch.tensor(reading.measures["kl"][0, rows]), expected, atol=1e-3)


def test_the_geometry_keeps_nothing_from_each_tile(cache):
    """A small tensor kept from each of 198 tiles would pin the freed tiles between them in the heap."""
    vocabulary = Vocabulary.of(cache.readout, torch.device("cpu"))
    z = cache.readout.standardise(cache.states(1))
    with Allocations() as made:
        geometry = Geometry.of(z, vocabulary)
    assert 0 < made.peak_bytes < WHOLE_BYTES / 20
    assert made.peak_count < 40
    assert geometry.frequencies.sum().item() == pytest.approx(1, abs=1e-3)


def test_a_fit_and_an_evaluation_work_in_tiles(tmp_path):
    cache = synthetic_cache(tmp_path, 50)
    with Allocations() as made:
        scores = evaluate(fit_tuned(cache, steps=2), cache)
    assert scores.tokens == 100
    assert 0 < made.largest < 4 * scores.tokens * VOCABULARY / 2
