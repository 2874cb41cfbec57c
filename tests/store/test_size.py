"""Shared nodes are stored once, and eight bits are enough."""

import numpy as np
import pytest
import torch

import actcache
from actcache.store.int8 import dequantise, quantise
from actcache.store.tensors import to_stored, to_tensor
from tests.conftest import sentences
from tests.plain import Plain, text_prefixes


def mean_error(ours, exact):
    return ((ours.float() - exact.float()).norm(dim=1) / exact.float().norm(dim=1)).mean().item()


def test_a_prefix_is_stored_once_though_several_trees_have_it(loaded, tiny, tmp_path):
    records = [
        {"text": "x" * 900 + f"{number:02} " + record["text"]}
        for number, record in enumerate(sentences(60, longest=20))
    ]
    cache = actcache.extract(loaded("llama"), records, tmp_path)
    assert cache.info()["nodes"] == len(set(text_prefixes(cache))) < len(cache) / 10
    stored = sum(path.stat().st_size for path in tmp_path.glob("parts/*/stage/c.*"))
    assert stored == pytest.approx(cache.info()["state_bytes"], rel=0.01)
    Plain(tiny("llama")).assert_matches(cache, records)
    assert sorted(torch.cat([rows for rows, _ in cache.batches(2)]).tolist()) == list(range(len(cache)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("length", [50, 12, 4])
def test_int8_keeps_small_channels_beside_huge_ones(dtype, length):
    generator = torch.Generator().manual_seed(0)
    spreads = torch.rand(256, generator=generator) + 0.5
    states = torch.randn(3000, 256, generator=generator) * spreads
    states[:, 5] += 3000  # A channel that is always huge, and one that is so at first tokens.
    states[::length, 9] = 20_000
    states = states.to(getattr(torch, dtype))
    codes, scales = quantise(to_stored(states))
    decoded = to_tensor(dequantise(codes, scales[:512], scales[512:], dtype))
    ordinary, small = torch.arange(3000) % length > 0, torch.arange(256) != 5
    assert mean_error(decoded[ordinary][:, small], states[ordinary][:, small]) < 0.01
    assert mean_error(decoded[~ordinary], states[~ordinary]) < 0.04
    assert codes.min() >= -127


@pytest.mark.parametrize("values", [np.ones((1, 8)), np.zeros((5, 8)), np.eye(300, 8)])
def test_int8_of_states_that_hardly_vary(values):
    codes, scales = quantise(values.astype(np.float32))
    assert np.allclose(dequantise(codes, scales[:16], scales[16:], "float32"), values, atol=1e-6)


def test_int8_from_extraction_and_from_a_copy(loaded, tmp_path):
    model = loaded("llama", "bfloat16")
    exact = model.capture(sentences(100))
    copied = actcache.copy(exact, tmp_path / "copy", store="int8")
    for small in (actcache.extract(model, sentences(100), tmp_path / "int8", store="int8"), copied):
        assert small.tokens == exact.tokens and small.states(2).dtype == torch.bfloat16
        assert torch.equal(small.states(-1), exact.states(-1))
        assert all(0 < mean_error(small.states(stage), exact.states(stage)) < 0.01 for stage in range(4))
        assert small.info()["state_bytes"] == exact.info()["state_bytes"] * (4 * 36 + 64) / (5 * 64)
    lens = actcache.lenses.fit_tuned(copied, stages=[2])
    kls = [actcache.lenses.evaluate(lens, cache).stages[0]["kl"] for cache in (copied, exact)]
    assert kls[0] == pytest.approx(kls[1], rel=0.02)
    with pytest.raises(actcache.ActcacheError, match="exact states are gone"):
        actcache.copy(copied, tmp_path / "back", store="exact")
    with pytest.raises(actcache.ActcacheError, match="another store"):
        actcache.extract(model, sentences(100), tmp_path / "int8")
