"""LoRA adapters and quantised weights give what peft and transformers themselves give."""

import shutil
import warnings

import peft
import pytest
import torch
import transformers

import actcache
from actcache import ActcacheError
from tests.checkpoints import altered, edit_json
from tests.cli.test_commands import run
from tests.conftest import sentences
from tests.extraction.test_replies import records_for
from tests.plain import Plain, relative_error
from tests.test_ranks import write_data


def save_adapter(base, folder, **options):
    """Returns peft's own model, with the adapter as it was saved."""
    plain = Plain(base)
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(plain.model, config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder, save_embedding_layers=False)
    plain.model = peft.PeftModel.from_pretrained(Plain(base).model, folder).eval()
    return plain


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"use_dora": True, "target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
        ("gemma2", {"target_modules": ["o_proj", "lm_head"]}),
        ("gpt2", {"target_modules": ["c_proj"], "fan_in_fan_out": True}),
        ("qwen2_5_vl", {"target_modules": ["q_proj", "o_proj", "qkv"]}),
        ("idefics3", {}),
    ],
)
def test_an_adapter_equals_pefts_own_forward_pass(family, options, tiny, loaded, images, tmp_path):
    plain = save_adapter(tiny(family), tmp_path / "adapter", **options)
    records = records_for(family, images)
    cache = actcache.extract(tmp_path / "adapter", records, tmp_path / "cache", sites="stage,head")
    plain.assert_matches(cache, records)
    assert relative_error(cache.states(-1), loaded(family).capture(records).states(-1)) > 0.01
    assert cache.info()["settings"]["adapter"]["rank"] == 2
    plain.assert_matches(actcache.load_model(tiny(family), adapter=tmp_path / "adapter").capture(records), records)


def test_an_adapter_is_part_of_a_caches_provenance(tiny, tmp_path):
    adapter, data = tmp_path / "adapter", write_data(tmp_path / "data.jsonl", sentences(3))
    plain = save_adapter(tiny("llama"), adapter)
    assert run("extract", adapter, data, "-o", tmp_path / "cache").exit_code == 0
    assert "LoRA of rank 2, alpha 3" in run("info", tmp_path / "cache").output
    assert "another adapter" in run("extract", tiny("llama"), data, "-o", tmp_path / "cache").output
    beside = altered(tiny("llama"), shutil.copytree(adapter, tmp_path / "beside"))
    plain.assert_matches(actcache.load_model(beside).capture(sentences(3)), sentences(3))
    before = actcache.load_model(adapter).identity
    edit_json(adapter / "adapter_config.json", lora_alpha=9)
    assert not actcache.load_model(adapter).identity.matches(before)
    assert "another adapter" in run("extract", adapter, data, "-o", tmp_path / "cache").output


def test_an_adapter_that_does_not_fit_is_refused(tiny, tmp_path):
    save_adapter(tiny("idefics3"), tmp_path, target_modules=["q_proj"])
    with pytest.raises(ActcacheError, match="do not fit the model"):
        actcache.load_model(tiny("llama"), adapter=tmp_path)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/checkpoints/gone")
    with pytest.raises(ActcacheError, match="which is not here; name the base model"):
        actcache.load_model(tmp_path)
    edit_json(tmp_path / "adapter_config.json", peft_type="PREFIX_TUNING")
    with pytest.raises(ActcacheError, match="only a plain LoRA"):
        actcache.load_model(tmp_path)


@pytest.fixture(scope="module")
def wide_llama(tiny, tmp_path_factory):
    """bitsandbytes works in blocks of 64."""
    folder = altered(tiny("llama"), tmp_path_factory.mktemp("wide"))
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder, hidden_size=128, intermediate_size=128, head_dim=64)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_weights(bits, wide_llama, tmp_path):
    plain, records = Plain(wide_llama), sentences(6)
    exact = actcache.load_model(wide_llama).capture(records)
    config = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} if bits == 4 else {"load_in_8bit": True}
    options = {
        "quantization_config": transformers.BitsAndBytesConfig(**config),
        "dtype": torch.float32,
        "device_map": "cpu",
    }
    transformers.AutoModelForCausalLM.from_pretrained(wide_llama, **options).save_pretrained(tmp_path / "saved")
    plain.tokenizer.save_pretrained(tmp_path / "saved")
    plain.model = transformers.AutoModelForCausalLM.from_pretrained(wide_llama, **options)
    expected = torch.cat([plain.run(plain.inputs(record))[0][-1] for record in records])
    for name, given in ((wide_llama, bits), (tmp_path / "saved", None)):
        cache = actcache.load_model(name, bits=given, device="cpu").capture(records, sites="stage,head")
        assert relative_error(cache.states(-1), expected) < relative_error(exact.states(-1), expected) / 2
        assert f"bitsandbytes, {bits} bits" in cache.info()["settings"]["quantisation"]
    with pytest.raises(ActcacheError, match="already quantised"):
        actcache.load_model(tmp_path / "saved", bits=4)


def test_a_quantisation_that_cannot_run_here_is_refused(tiny, tmp_path):
    folder = altered(tiny("llama"), tmp_path, quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(ActcacheError, match=r"quantisation \(gptq, 4 bits, as saved\) may need"):
        actcache.load_model(folder)
    edit_json(folder / "config.json", quantization_config={"quant_method": "unheard-of"})
    with pytest.raises(ActcacheError, match="unheard-of"):
        actcache.load_model(folder)


def test_the_processors_settings_are_recorded_as_they_are_used(loaded, tiny, images, monkeypatch):
    record = {"image": images[3], "prompt": "Why?"}
    tiled = loaded("internvl").capture(record, positions="all")
    whole = loaded("internvl").capture(record, positions="all", processor={"crop_to_patches": False})
    assert len(tiled) > len(whole)
    assert [each.info()["settings"]["image processor"]["crop_to_patches"] for each in (tiled, whole)] == [True, False]
    warned = []
    with monkeypatch.context() as patched:
        patched.setattr(warnings, "warn", lambda message, *_, **__: warned.append(str(message)))
        small = loaded("qwen2_5_vl").capture(record, processor={"max_pixels": 56 * 56})
    assert not [message for message in warned if "max_pixels" in message]
    assert small.info()["settings"]["image processor"]["size"]["longest_edge"] == 56 * 56
    Plain(tiny("qwen2_5_vl"), max_pixels=56 * 56).assert_matches(small, [record])


@pytest.mark.usefixtures("either_mask")
def test_qwen3_5_with_images(loaded, tiny, images):
    records = records_for("qwen3_vl", images)
    Plain(tiny("qwen3_5_vl")).assert_matches(loaded("qwen3_5_vl").capture(records), records)
