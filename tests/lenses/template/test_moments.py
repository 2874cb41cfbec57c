"""Streamed moments and templates against NumPy and scikit-learn in float64."""

import itertools

import numpy as np
import pytest
import torch
from sklearn import covariance

from actcache import ActcacheError
from actcache.lenses import Moments
from actcache.lenses.template import moments as accumulating
from actcache.lenses.template.whitening import cosines_by_ridge, shrinkage, whiten


def naive_templates(h, words, ridge):
    h, words = np.asarray(h, float), np.asarray(words)
    means = np.array([h[words == word].mean(0) for word in range(words.max() + 1)])
    weights = 1 / np.bincount(words)[words]
    mean = np.average(h, 0, weights)
    sigma = np.cov(h.T, aweights=weights, bias=True)
    return np.linalg.solve(sigma + ridge * sigma.trace() / len(sigma) * np.eye(len(sigma)), (means - mean).T).T


def sample(counts, offset=0.0, width=9, seed=0):
    rng = np.random.default_rng(seed)
    words = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    h = (rng.standard_t(5, (len(words), width)) + rng.normal(size=(len(counts), width))[words]) @ rng.normal(
        size=(width, width)
    )
    return torch.tensor(h + offset * h.std()), torch.tensor(words)


def streamed(counts, h, words):
    moments = Moments.expecting(counts, h.shape[1])
    for block in zip(h.split(17), words.split(17), strict=True):
        moments.add(*block)
    return moments


def close(ours, theirs, tolerance=1e-6):
    return np.abs(np.asarray(ours) - np.asarray(theirs)).max() <= tolerance * np.abs(np.asarray(theirs)).max()


@pytest.mark.parametrize("offset", [0, 1e3, 1e7])
def test_templates_equal_the_formula_on_unbalanced_data(offset):
    counts = [1, 3, 40, 200, 7]
    h, words = sample(counts, offset)
    assert close(whiten(streamed(counts, h, words), 0.01).vectors, naive_templates(h, words, 0.01))


def test_a_batch_may_span_many_products_and_tiles(monkeypatch):
    monkeypatch.setattr(accumulating, "GRAM_ROWS", 50)
    monkeypatch.setitem(accumulating.TILE_VALUES, "cpu", 9 * 7)
    counts, threads = [11] * 20, torch.get_num_threads()
    (h, words), moments = sample(counts, 10), Moments.expecting(counts, 9)
    moments.add_all([(h[:130], words[:130]), (h[130:], words[130:])])
    share = covariance.ledoit_wolf(h.numpy())[1]
    assert close(whiten(moments, "ledoit-wolf").vectors, naive_templates(h, words, share / (1 - share)))
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("offset", [0, 1e3])
@pytest.mark.parametrize("each", [2, 30])
@pytest.mark.parametrize(("method", "theirs"), [("ledoit-wolf", covariance.ledoit_wolf), ("oas", covariance.oas)])
def test_shrinkage_equals_scikit_learns(method, theirs, each, offset):
    h, words = sample([each] * 4, offset)
    moments, (_, share) = streamed([each] * 4, h, words), theirs(h.numpy())
    assert shrinkage(moments.about(moments.mean), method) == pytest.approx(share, rel=1e-8)
    assert close(whiten(moments, method).vectors, naive_templates(h, words, share / (1 - share)))


@pytest.mark.parametrize("seed", range(5))
def test_moments_merged_in_any_order_agree(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 40, 6).tolist()
    h, words = sample(counts, 1e3, seed=seed)
    whole = streamed(counts, h, words)
    cuts = [0, *sorted(rng.integers(0, len(h), 2).tolist())]  # The first share is empty.
    shares = [streamed(counts, *share) for share in zip(h.tensor_split(cuts), words.tensor_split(cuts), strict=True)]
    for first, *rest in itertools.permutations(shares):
        merged = sum(rest, first).about(whole.shift)
        assert all(
            close(ours, theirs, 1e-9) for ours, theirs in zip(vars(merged).values(), vars(whole).values(), strict=True)
        )
    with pytest.raises(ActcacheError, match="same counts"):
        whole + Moments.expecting([99] * 6, 9)


def test_validation_ranks_words_as_the_lens_will():
    counts = [5, 9, 20, 3]
    h, words = sample(counts, 3)
    moments = streamed(counts, h, words)
    for ridge, scores in zip([0.01, 3], cosines_by_ridge(moments, h, [0.01, 3]), strict=True):
        assert close(scores / (h - moments.mean).norm(dim=1, keepdim=True), whiten(moments, ridge).cosines(h), 1e-4)
