"""Other tools' files, in and out."""

import hashlib
import json
import shutil

import pytest
import torch
import transformers
import tuned_lens

import actcache
from actcache import ActcacheError
from actcache.lenses import evaluate, export, fit_tuned, load
from tests.conftest import sentences

H = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def lens(text_cache):
    return fit_tuned(text_cache("gpt2"))


def test_a_vlm_mcqa_export_works_by_the_cards_formula(lens, loaded, tmp_path):
    export(lens, tmp_path, format="vlm-mcqa")
    model, file = loaded("gpt2").module, tmp_path / "translator_stage_02.pt"
    payload = torch.load(file, map_location="cpu", weights_only=True)
    weight, bias = payload["state"]["weight"], payload["state"]["bias"]
    assert torch.allclose(model.lm_head(model.transformer.ln_f(H + H @ weight.T + bias)), lens(H, 2), atol=1e-4)
    published = "stage logit_lens_val_kl logit_lens_val_top1 tuned_val_kl tuned_val_top1 best_step train_tokens"
    assert payload["summary"].keys() == {
        *published.split(),
        "val_tokens",
        "steps",
        "seconds",
        "history",
        "peak_gpu_gib",
    }
    assert payload["summary"]["history"][0].keys() == {"step", "val_kl", "val_top1", "lr"}
    listed = json.loads((tmp_path / "train_summary.json").read_text())["stages"][2]
    assert listed["sha256"] == hashlib.sha256(file.read_bytes()).hexdigest()


def test_the_tuned_lens_package_reads_our_export_and_we_read_its_own(lens, tiny, text_cache, tmp_path, caplog):
    export(lens, tmp_path / "ours", format="tuned-lens")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("gpt2"))
    theirs = tuned_lens.TunedLens.from_model_and_pretrained(model, str(tmp_path / "ours"))
    assert "does not match" not in caplog.text
    assert all(torch.allclose(theirs(H, stage), lens(H, stage), atol=1e-4) for stage in range(4))
    theirs[1].weight.data.normal_()
    theirs.config.base_model_name_or_path = "known by its hash alone"
    theirs.save(tmp_path / "theirs")
    assert torch.allclose(load(tmp_path / "theirs", readout=text_cache("gpt2"))(H, 1), theirs(H, 1), atol=1e-4)
    with pytest.raises(ActcacheError, match="is for known by its hash alone"):
        load(tmp_path / "theirs", readout=text_cache("llama"))


@pytest.mark.parametrize("kind", ["vlm-mcqa", "tuned-lens"])
def test_an_export_remembers_its_model_and_its_training_groups(kind, lens, tiny, text_cache, tmp_path):
    cache, out = text_cache("gpt2"), tmp_path / "translators"
    export(lens, out, format=kind)
    assert evaluate(out, cache).stages == evaluate(lens, cache).stages
    with pytest.raises(ActcacheError, match="is for"):
        load(out, readout=actcache.extract(tiny("gpt2", 1), sentences(3), tmp_path / "other"))
    with pytest.raises(ActcacheError, match="readout=CACHE"):
        load(out)
    with pytest.raises(ActcacheError, match="overwrite=True"):
        export(lens, out, format=kind)


def test_a_published_folder_is_checked(lens, text_cache, tmp_path):
    cache, folder = text_cache("gpt2"), tmp_path / "translators"
    export(lens, folder, format="vlm-mcqa")
    (folder / "actcache.json").unlink()
    torch.testing.assert_close(load(tmp_path, readout=cache).translators, lens.translators, rtol=0, atol=0)
    shutil.copy(folder / "translator_stage_00.pt", folder / "translator_stage_01.pt")
    with pytest.raises(ActcacheError, match="SHA-256"):
        load(tmp_path, readout=cache)
    (folder / "train_summary.json").unlink()
    for payload, message in [
        ({"state": {"weight": torch.eye(8), "bias": torch.ones(8)}}, "of width 32"),
        ({"weights": 1}, "known layout"),
        ({"state": shutil.which}, "as plain tensors"),
    ]:
        torch.save(payload, folder / "translator_stage_01.pt")
        with pytest.raises(ActcacheError, match=message):
            load(tmp_path, readout=cache)


def test_an_export_of_some_stages(lens, text_cache, tmp_path):
    some = fit_tuned(text_cache("gpt2"), stages=[1])
    with pytest.raises(ActcacheError, match="needs every stage"):
        export(some, tmp_path, format="tuned-lens")
    export(lens, tmp_path, format="vlm-mcqa")
    export(some, tmp_path, format="vlm-mcqa", overwrite=True)
    assert load(tmp_path, readout=text_cache("gpt2")).stages == [1]


@pytest.mark.parametrize("stacked", [False, True])
def test_a_jacobian_lenss_layer_is_the_stage_after(stacked, text_cache, tmp_path):
    cache, matrices = text_cache(), torch.randn(2, 32, 32).half()
    payload = {"J": matrices if stacked else {0: matrices[0], 2: matrices[1]}, "source_layers": [0, 2], "d_model": 32}
    torch.save(payload, tmp_path / "lens.pt")
    lens = load(tmp_path / "lens.pt" if stacked else tmp_path, readout=cache)
    assert (lens.name, lens.stages) == ("Jacobian lens", [1, 3])
    assert torch.allclose(lens(H, 3), cache.readout(H @ matrices[1].float().T), atol=1e-4)
