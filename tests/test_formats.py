"""What a release stored opens, whole, in every later one. The fixtures are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import actcache
from actcache.store.prefixes import derive_prefixes

FIXTURES = Path(__file__).parent / "fixtures"
VERSIONS = sorted(FIXTURES.glob("v*"))
BACKBONE = FIXTURES / "v1/backbone"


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
    head = actcache.heads.load(folder / "head", backbone=BACKBONE, dtype="float32")
    stored = json.loads((folder / "answers.json").read_text())
    answers = head.predict("a cat", stored["questions"])["answers"]
    for name, field in {"a": "probabilities", "b": "probabilities", "c": "noul"}.items():
        assert answers[name][field] == pytest.approx(stored["answers"][name][field], abs=2e-4)
    assert (len(head.history), len(head.training.test_groups)) == (6, 6)


def test_stored_sites_replies_and_int8_open():
    expected = safetensors.torch.load_file(FIXTURES / "v2/expected.safetensors")
    assert torch.equal(actcache.open(FIXTURES / "v2/cache").states(2, site="head"), expected["heads"])
    replies = actcache.open(FIXTURES / "v2/replies")
    assert actcache.verify(FIXTURES / "v2/replies") == (1, [], 0)
    assert replies.info()["nodes"] < len(replies)
    assert replies.select(generated=True).tokens["token_id"].to_pylist() == expected["reply_ids"].tolist()
    assert replies.examples["finished"].to_pylist() == [False, False]
    assert torch.allclose(replies.states(2, site="mlp"), expected["reply_updates"], atol=1e-6)
    assert torch.equal(replies.states(4), expected["reply_finals"])


def test_a_cache_of_format_1_is_copied_as_it_is_or_into_int8(tmp_path):
    old = actcache.open(FIXTURES / "v1/cache")
    for store, version, tolerance in (("exact", 1, 0), ("int8", 2, 0.05)):
        copied = actcache.copy(old, tmp_path / store, store=store)
        assert (copied.info()["format_version"], copied.tokens) == (version, old.tokens)
        assert torch.allclose(copied.states(2), old.states(2), rtol=0, atol=tolerance * old.states(2).abs().max())
        assert actcache.lenses.evaluate(FIXTURES / "v1/lens", copied).groups == 1


@pytest.fixture
def begun(tmp_path):
    """Two caches of format 1 with their data and lenses, made from the backbone that is stored beside the head."""
    return shutil.copytree(FIXTURES / "begun-in-v1", tmp_path / "begun")


def records_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("name", "added"),
    [("texts", {"id": "new", "text": "an owl"}), ("passages", {"w": "owl", "t": "it hoots, and so it is an"})],
)
def test_a_cache_of_format_1_is_resumed_and_extended(name, added, begun, tmp_path):
    records = [*records_of(begun / f"{name}.jsonl"), added]
    options = {"stages": [2], "dtype": "float32"}
    (old_part,) = actcache.open(begun / name).contents.parts
    extended = actcache.extract(BACKBONE, records, begun / name, **options)
    fresh = actcache.extract(BACKBONE, records, tmp_path / "fresh", prefill="", **options)
    assert (extended.info()["format_version"], fresh.info()["format_version"]) == (1, 2)
    assert sum(part.rows for part in extended.contents.parts) == len(fresh) > old_part.rows
    assert extended.tokens == fresh.tokens
    assert torch.allclose(extended.states(2), fresh.states(2), atol=1e-4)
    assert not actcache.verify(begun / name).problems


def test_lenses_of_format_1_read_new_caches_of_their_model_and_no_other(begun, tiny):
    model = actcache.load_model(BACKBONE)
    new = model.capture(records_of(begun / "texts.jsonl"), prefill="")
    on_old, on_new = (actcache.lenses.evaluate(begun / "lens", cache) for cache in (begun / "texts", new))
    assert on_new.groups == on_old.groups < len(new.groups)
    assert on_new.stages[0]["kl"] == pytest.approx(on_old.stages[0]["kl"], rel=1e-3)
    other = actcache.load_model(tiny("llama", seed=5)).capture("a cat")
    for name in ("lens", "template"):
        assert actcache.lenses.show(begun / name, new).tokens
        with pytest.raises(actcache.ActcacheError, match="this lens is for"):
            actcache.lenses.show(begun / name, other)


@pytest.mark.parametrize("family", ["idefics3", "paligemma2"])
def test_format_1_derives_the_prefixes_that_format_2_stores(family, loaded, images):
    records = [{"image": image, "prompt": prompt} for image in images[:2] for prompt in ("Why so?", "Why not?")]
    for positions in ("text", "last"):
        (part,) = loaded(family).capture(records, positions=positions).contents.parts
        derived = derive_prefixes(part.table("tokens.parquet"), part.table("examples.parquet"), positions)
        if positions == "text":
            assert derived.tolist() == part.prefixes().tolist()
        else:
            assert len(set(derived)) == len(records)
