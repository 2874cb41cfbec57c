"""Every family gives the states and logits of a plain forward pass, and does so on the fast path."""

import random
from itertools import groupby

import pytest
import torch

import actcache
from actcache.tracing import features
from tests.conftest import checked_shapes, sentences
from tests.families import TEXT_FAMILIES, UNLISTED_FAMILIES, VISION_FAMILIES
from tests.plain import Plain, relative_error

QUESTIONS = ["What colour is it? A. red", "What colour is it? A. blue or green", "What colour is it?", "Why"]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " user "},
    {"role": "assistant", "content": "a"},
    {"role": "user", "content": "And then?"},
]


def text_records(chat):
    records = sentences(8) + [{"text": f"One long shared opening, then {text}"} for text in QUESTIONS]
    records += [{"prompt": question} for question in QUESTIONS] + [{"text": "x"}, {"text": "x"}]
    return records + ([{"messages": CHAT}, {"messages": CHAT[:3]}] if chat else [])


def image_records(images, family):
    records = [{"image": image, "prompt": question} for image in images[:3] for question in QUESTIONS]
    records += [{"images": pair, "prompt": q} for pair in (images[2:], images[:1:-1]) for q in QUESTIONS[:2]]
    records += [{"image": images[3], "prompt": "Alone"}, {"text": "raw text"}]
    if family != "paligemma2":
        records += [{"prompt": question} for question in QUESTIONS]
        for opening in ("Before it, ", "Before that, "):  # One image, at two depths of one tree.
            content = [{"type": "text", "text": opening}, {"type": "image", "image": images[0]}]
            records.append({"messages": [{"role": "user", "content": [*content, {"type": "text", "text": "?"}]}]})
    random.Random(0).shuffle(records)
    return records


def text_by_role(cache):
    pairs = zip(cache.tokens["role"].to_pylist(), cache.tokens["token_id"].to_pylist(), strict=True)
    return [
        (role, cache.tokenizer.decode([token for _, token in run], skip_special_tokens=False))
        for role, run in groupby(pairs, lambda pair: pair[0])
    ]


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_vision_family_equals_plain_forward(family, either_mask, tiny, loaded, images, tmp_path):
    records, model = image_records(images, family), loaded(family)
    cache = actcache.extract(model, records, tmp_path, positions="all")
    Plain(tiny(family)).assert_matches(cache, records)
    assert all(checked_shapes(model).values())
    assert any(shape.shares and shape.images for shape in checked_shapes(model)) == (family != "paligemma2")
    assert cache.causal == (family != "paligemma2")


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_the_tower_takes_several_images_at_once_as_on_a_gpu(family, tiny, loaded, images, monkeypatch, capsys):
    monkeypatch.setitem(features.BATCH_VALUES, "cpu", features.BATCH_VALUES["cuda"])
    model, sizes, run_tower = loaded(family), [], features.ImageFeatures._run_tower
    monkeypatch.setattr(
        features.ImageFeatures, "_run_tower", lambda store, batch: sizes.append(len(batch)) or run_tower(store, batch)
    )
    records = image_records(images, family)
    Plain(tiny(family)).assert_matches(model.capture(records), records)
    assert max(sizes) > 1
    assert "one at a time" not in capsys.readouterr().err


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_text_family_equals_plain_forward(family, either_mask, tiny, loaded, tmp_path):
    plain, model = Plain(tiny(family)), loaded(family)
    records = text_records(chat=plain.processor.chat_template)
    plain.assert_matches(actcache.extract(model, records, tmp_path), records)
    assert all(checked_shapes(model).values())
    assert {shape.shares for shape in checked_shapes(model)} == {True, False}


@pytest.mark.parametrize("family", UNLISTED_FAMILIES)
def test_unlisted_family_equals_plain_forward(family, either_mask, tiny, loaded, tmp_path):
    records = text_records(chat=False)
    Plain(tiny(family)).assert_matches(actcache.extract(loaded(family), records, tmp_path), records)


def test_a_model_with_another_readout_is_refused(tiny):
    with pytest.raises(actcache.ActcacheError, match="OPTForCausalLM is not supported: its head"):
        actcache.load_model(tiny("opt"))


@pytest.mark.parametrize(("family", "softcap"), [("gemma3", 0), ("paligemma2", 3), ("gemma2", 3)])
def test_softcap_follows_the_logits_not_the_config(family, softcap, loaded):
    assert loaded(family).readout.softcap == softcap


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "gemma3"])
def test_bfloat16_is_stored_as_computed(family, either_mask, loaded, images, tmp_path):
    records = [{"image": images[0], "prompt": question} for question in QUESTIONS]
    half, full = (
        actcache.extract(loaded(family, dtype), records, tmp_path / dtype) for dtype in ("bfloat16", "float32")
    )
    assert half.states(4).dtype == torch.bfloat16
    assert 0 < relative_error(half.states(4), full.states(4)) < 0.1
    assert half.header.model.weights == full.header.model.weights
    assert all(checked_shapes(loaded(family, "bfloat16")).values())


DELIMITERS = {
    "qwen2_5_vl": "<|vision_start|><|vision_end|>",
    "qwen3_vl": "<|vision_start|><|vision_end|>",
    "internvl": "<img></img>",
    "llava_onevision": "",
    "paligemma2": "",
    "idefics3": "<fake_token_around_image><row_1_col_1><fake_token_around_image><row_1_col_2>\n\n"
    "<fake_token_around_image><global-img><fake_token_around_image>",
    "gemma3": "\n\n<start_of_image><end_of_image>\n\n",
}


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_roles_and_special_tokens_in_user_text(family, loaded, images, tmp_path):
    model = loaded(family)
    said = f"user {model.checkpoint.encoder.processor.image_token}<eos> é<end>"
    records = [{"image": images[2], "prompt": said}]
    cache = actcache.extract(model, records, tmp_path / "all", positions="all", prefill=" So<bos>")
    runs = text_by_role(cache)
    assert [text for role, text in runs if role in ("user", "assistant")] == [said, " So<bos>"]
    assert len(cache.select(role="user")) == len(said.encode())
    assert "".join(text for role, text in runs if role == "delimiter") == DELIMITERS[family]
    assert set(cache.select(role="image").tokens["token_id"].to_pylist()) == {model.module.config.image_token_id}
    assert cache.tokens["token_id"].to_pylist().count(2) == (family in ("paligemma2", "idefics3", "gemma3"))
    assert cache.tokens["last"].to_pylist() == [False] * (len(cache) - 1) + [True]
    text = actcache.extract(model, records, tmp_path / "text", prefill=" So<bos>")
    assert text.tokens == cache.select(role=["template", "user", "assistant"]).tokens


def test_roles_in_a_chat(loaded, tmp_path):
    cache = actcache.extract(loaded("llama"), [{"messages": CHAT}], tmp_path)
    assert text_by_role(cache) == [
        ("template", "<bos><turn>systemBe brief.<end><turn>user".replace("system", "system\n") + "\n"),
        ("user", "user"),
        ("template", "<end><turn>assistant\n"),
        ("assistant", "a"),
        ("template", "<end><turn>user\n"),
        ("user", "And then?"),
        ("template", "<end><turn>assistant:"),
    ]


def test_paligemma_prompt_is_not_causal_and_its_reply_is(tiny, loaded, images, tmp_path):
    cache = actcache.extract(loaded("paligemma2"), [{"image": images[0], "prompt": "Why"}], tmp_path, prefill="So")
    tokens = cache.tokens.to_pydict()
    assert tokens["causal"] == [False] * 4 + [True] * 3
    assert tokens["next_token_id"] == [None] * 4 + tokens["token_id"][5:] + [None]
    plain = Plain(tiny("paligemma2"))
    inputs = plain.processor(text="<image>Why", images=images[0], suffix="So", return_tensors="pt")
    states, _ = plain.run(inputs)
    assert relative_error(cache.states(4), states[4, tokens["position"]]) < 1e-4
