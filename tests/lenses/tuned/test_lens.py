"""Using, saving and evaluating a lens."""

import json

import pytest
import torch

import actcache
from actcache import ActcacheError
from actcache.lenses import evaluate, fit_tuned, load, logit_lens
from actcache.lenses.held_out import split_cache
from actcache.lenses.tuned import evaluation
from tests.conftest import sentences
from tests.lenses.tuned.test_divergence import plain_kl
from tests.plain import unseen_rows


@pytest.fixture(scope="module")
def lens(text_cache):
    return fit_tuned(text_cache(), stages="1,3")


def test_a_saved_lens_decodes_by_the_published_formula(lens, loaded, tmp_path):
    lens.save(tmp_path)
    again, h, model = load(tmp_path), torch.randn(2, 5, 32), loaded("llama").module
    weight, bias = again.translators[3]
    expected = model.lm_head(model.model.norm(h + h @ weight.T + bias))
    assert torch.allclose(again(h, stage=3), expected, atol=1e-4)
    top = again.top(h, stage=3, k=2)
    assert torch.equal(top.ids, expected.topk(2).indices)
    assert top.tokens[1][4][0] == lens.tokenizer.decode([top.ids[1, 4, 0].item()], skip_special_tokens=False)
    with pytest.raises(ActcacheError, match="overwrite=True"):
        lens.save(tmp_path)
    with pytest.raises(ActcacheError, match="stage 2 does not exist: this lens has stages 1,3"):
        again(h, stage=2)


@pytest.mark.parametrize("name", ["translators.safetensors", "readout.safetensors", "lens.json"])
def test_a_damaged_lens_is_refused(name, lens, tmp_path):
    lens.save(tmp_path)
    content = bytearray((tmp_path / name).read_bytes())
    content[-20] ^= 1
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ActcacheError, match=f"{name} is missing or damaged"):
        load(tmp_path)


def test_the_logit_lens_is_the_readout(text_cache):
    cache = text_cache()
    assert torch.equal(logit_lens(cache)(cache.states(2), 2), cache.readout(cache.states(2)))


def test_a_direction_is_the_gradient_of_the_words_centred_logit(lens):
    h = torch.randn(32, requires_grad=True)
    logits = lens.translate(h, 3) * lens.readout.gain @ lens.readout.weight.T
    (space,) = lens.tokenizer.encode(" ", add_special_tokens=False).ids  # The one word that is one byte.
    (logits[space] - logits.mean()).backward()
    assert torch.allclose(lens.direction("", 3), h.grad / h.grad.norm(), atol=1e-5)
    with pytest.raises(ActcacheError, match="template lens"):
        lens.direction("blue", 3)


def test_another_models_cache_is_an_error(lens, tiny, text_cache, tmp_path):
    other = actcache.extract(tiny("llama", 1), sentences(5), tmp_path)
    with pytest.raises(ActcacheError, match="this lens is for"):
        evaluate(lens, other)
    assert evaluate(lens, text_cache("llama", "bfloat16")).tokens == evaluate(lens, text_cache()).tokens


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_metrics_equal_a_naive_computation(family, text_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "BLOCK_BYTES", 10_000)
    cache = text_cache(family)
    lens = fit_tuned(cache, stages="0,2")
    evaluate(lens, cache, tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    unseen = unseen_rows(cache, lens.seen.groups)
    assert (metrics["groups"], metrics["groups_left_out"]) == (12, 108)
    metrics |= metrics["roles"]
    subsets = {"stages": unseen, "last_position": unseen.select(last=True), "user": unseen.select(role="user")}
    for key, view in subsets.items():
        assert [row["stage"] for row in metrics[key]] == [0, 2]
        for row in metrics[key]:
            h, final = view.states(row["stage"]), view.states(4)
            for prefix, y in (("", lens.translate(h, row["stage"])), ("logit_lens_", h)):
                kl = plain_kl(cache.readout, y.double(), final.double()).mean()
                agree = cache.readout(y).argmax(1) == cache.readout(final).argmax(1)
                assert row[prefix + "kl"] == pytest.approx(kl.item(), abs=1e-5)
                assert row[prefix + "top1"] == pytest.approx(agree.double().mean().item())
            following = torch.tensor(view.tokens["next_token_id"].fill_null(-100).to_pylist())
            for prefix, y in (("", lens.translate(h, row["stage"])), ("logit_lens_", h), ("model_", final)):
                logits = cache.readout(y)
                entropy = torch.distributions.Categorical(logits=logits).entropy().mean().item()
                surprise = torch.nn.functional.cross_entropy(logits, following).item()
                assert row[prefix + "entropy"] == pytest.approx(entropy, abs=1e-5)
                assert row[prefix + "cross_entropy"] == (None if key == "last_position" else pytest.approx(surprise))
    assert (tmp_path / "lens.png").read_bytes().startswith(b"\x89PNG")


def test_evaluating_on_seen_groups_alone_is_refused(lens, text_cache):
    with pytest.raises(ActcacheError, match="fitted on every one"):
        evaluate(lens, text_cache().select(group=lens.seen.groups))


def test_seen_texts_are_left_out_under_any_group_name(lens, text_cache, loaded, tmp_path):
    regrouped = [record | {"group": f"new {number}"} for number, record in enumerate(sentences(120))]
    result = evaluate(lens, actcache.extract(loaded("llama"), regrouped, tmp_path))
    assert result.tokens == evaluate(lens, text_cache()).tokens
    assert result.groups_left_out == 108


def test_examples_that_share_any_image_stay_on_one_side(loaded, images, tmp_path):
    records = [{"prompt": "Why?", "images": shown} for shown in (images[:2], images[1::-1], images[2:3], images[3:])]
    cache = actcache.extract(loaded("idefics3"), records, tmp_path)
    pair = set(cache.examples["group"].to_pylist()[:2])
    assert len(pair) == 2
    assert all(pair in map(set, split_cache(cache, seed)) for seed in range(5))


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 3)])
def test_the_readout_is_the_same_with_and_without_autograd(shape, text_cache):
    readout, h = text_cache("gemma2").readout, torch.randn(*shape, 32)
    with torch.no_grad():
        fast = readout(h)
    torch.testing.assert_close(fast, readout(h), atol=1e-4, rtol=1e-4)
