"""What a release stored opens, whole, in every later one. The fixtures are never regenerated."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import actcache

VERSIONS = sorted((Path(__file__).parent / "fixtures").glob("v*"))


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_a_stored_cache_and_lens_open(folder):
    cache, lens = actcache.open(folder / "cache"), actcache.lenses.load(folder / "lens")
    expected = safetensors.torch.load_file(folder / "expected.safetensors")
    assert actcache.verify(folder / "cache") == (2, [], 0)
    assert torch.equal(cache.states(2), expected["states"])
    assert cache.tokens["token_id"].to_pylist() == expected["token_ids"].tolist()
    assert cache.examples["topic"].to_pylist() == ["x", "y", "x", "y"]
    assert cache.thumbnails("0")[0].size == (8, 8)
    assert len(cache.skipped) == 1
    last = cache.select(last=True)
    assert torch.allclose(cache.readout(last.states(4)), expected["logits"], atol=1e-4)
    assert torch.allclose(lens(last.states(2), 2), expected["lens_logits"], atol=1e-4)
    assert actcache.lenses.evaluate(lens, cache).groups == 1
    assert cache.choices["correct_index"].to_pylist() == [1, None, None, None]
    words = actcache.lenses.load(folder / "template")
    assert words.words == ["cat", "dog", "owl"]
    assert torch.allclose(words(last.states(2), 2), expected["word_scores"], atol=1e-4)
    assert torch.allclose(words.with_ridge("oas")(last.states(2), 2), expected["oas_scores"], atol=1e-4)


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_a_stored_head_opens(folder):
    head = actcache.heads.load(folder / "head", backbone=folder / "backbone", dtype="float32")
    stored = json.loads((folder / "answers.json").read_text())
    answers = head.predict("a cat", stored["questions"])["answers"]
    for name, field in {"a": "probabilities", "b": "probabilities", "c": "noul"}.items():
        assert answers[name][field] == pytest.approx(stored["answers"][name][field], abs=2e-4)
    assert (len(head.history), len(head.training.test_groups)) == (6, 6)
