"""The model that runs is the one that the user meant."""

import os
import shutil
import sys
from functools import partial

import pytest
import torch
import transformers as hf
from PIL import Image

import actcache
from actcache import ActcacheError
from tests.checkpoints import altered, edit_json, saved_in, shuffle_columns, swap_layers, with_sentencepiece
from tests.conftest import sentences
from tests.plain import Plain, relative_error


@pytest.fixture
def bfloat16_hardware(monkeypatch):
    return lambda present: monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: present)


def test_no_kernel_comes_from_the_hub(tiny, monkeypatch):
    asked, original = [], hf.PreTrainedModel.set_use_kernels

    def note(module, use_kernels, *rest, **options):
        asked.append(use_kernels)
        original(module, use_kernels, *rest, **options)

    monkeypatch.setattr(hf.PreTrainedModel, "set_use_kernels", note)
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    actcache.load_model(tiny("llama"))
    assert asked == [False]
    monkeypatch.delenv("USE_HUB_KERNELS")
    actcache.load_model(tiny("llama"))
    assert os.environ["USE_HUB_KERNELS"] == "0"


@pytest.mark.parametrize(
    ("saved", "hardware", "expected"),
    [("float32", True, "float32"), ("float16", True, "float32"), ("bfloat16", False, "float32")],
)
def test_auto_is_never_coarser_than_the_files(saved, hardware, expected, tiny, tmp_path, bfloat16_hardware):
    bfloat16_hardware(hardware)
    folder = saved_in(getattr(torch, saved), tiny("llama"), tmp_path, dtype="bfloat16")  # The config misleads.
    assert actcache.load_model(folder, device="cpu").capture("a cat").info()["dtype"] == expected


def test_a_resumed_cache_keeps_its_dtype(tiny, tmp_path, bfloat16_hardware, capsys):
    folder = saved_in(torch.bfloat16, tiny("llama"), tmp_path / "model")
    for hardware, count in ((True, 2), (False, 4)):
        bfloat16_hardware(hardware)
        assert (
            actcache.extract(folder, sentences(count), tmp_path / "cache", device="cpu").info()["dtype"] == "bfloat16"
        )
        assert ("no fast bfloat16" in capsys.readouterr().err) == (not hardware)


def test_float16_is_stored_as_computed_and_is_the_same_model(tiny, loaded, text_cache, tmp_path):
    cache = actcache.extract(tiny("llama"), sentences(120), tmp_path, dtype="float16")
    assert actcache.open(tmp_path).states(2).dtype == torch.float16
    assert 0 < relative_error(cache.states(4), text_cache().states(4)) < 0.02
    lens = actcache.lenses.fit_tuned(cache, stages=[2])
    (row,) = actcache.lenses.evaluate(lens, text_cache()).stages
    assert row["kl"] < row["logit_lens_kl"]


@pytest.mark.parametrize("change", [swap_layers, shuffle_columns, partial(shuffle_columns, step=16)])
def test_reordered_weights_are_another_model(change, tiny, tmp_path):
    actcache.extract(tiny("llama"), sentences(2), tmp_path / "cache", dtype="float32")
    with pytest.raises(ActcacheError, match="other weights"):
        other = altered(tiny("llama"), tmp_path / "model", change)
        actcache.extract(other, sentences(4), tmp_path / "cache", dtype="float32")


def test_weights_that_are_edited_in_memory_are_another_model(tiny):
    model = actcache.load_model(tiny("llama"), dtype="float32")
    before = model.capture("a cat")
    logits = before.readout(before.states(4))
    model.module.lm_head.weight.data[5] += 1
    after = model.capture("a cat")
    with pytest.raises(ActcacheError, match="this lens is for"):
        actcache.lenses.show(actcache.lenses.logit_lens(before), after)
    assert not torch.allclose(after.readout(after.states(4)), logits)
    assert torch.equal(before.readout(before.states(4)), logits)


def test_the_checkpoints_settings_do_not_alter_greedy_decoding(tiny, tmp_path):
    def generated(folder):
        found, model = [], actcache.load_model(folder, dtype="float32")
        with model.generate("the cat", max_new_tokens=30) as tracer:
            found.append(tracer.result)
        return found[0].tolist()

    shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True)
    plain = generated(tmp_path)
    settings = {
        "repetition_penalty": 9.0,
        "num_beams": 2,
        "suppress_tokens": plain[0][-3:],
        "_from_model_config": False,
    }
    edit_json(tmp_path / "generation_config.json", **settings)
    assert generated(tmp_path) == plain


def test_gemma3_without_a_template_is_not_taken_for_paligemma(tiny, images, tmp_path):
    shutil.copytree(tiny("gemma3"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").unlink()
    model, plain = actcache.load_model(tmp_path, dtype="float32"), Plain(tmp_path)
    cache = model.capture({"image": images[0], "prompt": "Why?"}, prefill=" Because", positions="all")
    inputs = plain.processor(
        text=["<start_of_image>Why? Because"], images=[[Image.open(images[0])]], return_tensors="pt"
    )
    assert relative_error(cache.states(4), plain.run(inputs)[0][4]) < 1e-4


def test_a_template_that_only_the_tokenizer_has_is_used(tiny, loaded, images, tmp_path):
    shutil.copytree(tiny("qwen2_5_vl"), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=(tmp_path / "chat_template.jinja").read_text())
    (tmp_path / "chat_template.jinja").unlink()
    record = {"image": images[0], "prompt": "Why?"}
    assert actcache.load_model(tmp_path).capture(record).tokens == loaded("qwen2_5_vl").capture(record).tokens


def test_an_adapter_is_never_ignored(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(ActcacheError, match="pip install peft"):
        actcache.load_model(tmp_path)


@pytest.mark.parametrize("kind", ["metaspace", "prepend"])
def test_sentencepiece_tokens_keep_their_spaces_and_bytes(kind, tiny, tmp_path):
    folder = with_sentencepiece(tiny("llama"), tmp_path / "model", kind)
    spelt = [" red", " blue", "blue", "\\xc3", "\\xa9"]
    assert [text for text, *_ in actcache.preview(folder, ["red blueblueé"]).example] == spelt
    model = actcache.load_model(folder)
    cache = model.capture("red blueblueé")
    assert [token["text"] for token in actcache.lenses.show("logit", cache).tokens] == spelt
    lens = actcache.lenses.logit_lens(cache)
    for word, token in (("blue", "▁blue"), ("1", "1")):
        assert torch.equal(lens.direction(word, 2), lens.direction(cache.tokenizer.token_to_id(token), 2))
    passages = [{"w": word, "t": f"a b c {'d' * n}"} for word in ("red", "blue") for n in range(1, 6)]
    table = actcache.lenses.fit_template(model.capture(passages), ridge=1).table(2)
    assert [lens.spell(token) for token in table["first_token"].to_pylist()] == [" blue", " red"]
