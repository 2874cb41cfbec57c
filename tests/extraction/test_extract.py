import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import actcache
from actcache import ActcacheError
from actcache.runtime.folders import Folder
from actcache.tracing.checkpoint import Checkpoint
from tests.conftest import sentences
from tests.plain import Plain


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(Checkpoint, "load_weights", lambda _: pytest.fail("the weights were loaded"))


def test_positions_and_stages(loaded, images, tmp_path):
    records, model = [{"image": images[0], "prompt": "Why?"}], loaded("qwen2_5_vl")
    rules = ("all", "text", "after-image", "last")
    every, text, after, last = (actcache.extract(model, records, tmp_path / r, positions=r, stages="1") for r in rules)
    assert every.stages == [1, 4]
    assert len(every) > len(text) > len(after) > len(last) == 1
    assert after.tokens == every.tokens[-len(after) :]
    assert after.tokens["role"][0].as_py() == "user"
    assert torch.equal(last.states(1), every.states(1)[-1:])
    assert every.thumbnails("0")[0].size == (64, 64)


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("qwen2_5_vl", {"max_pixels": 3136}),
        ("internvl", {"max_patches": 1}),
    ],
)
def test_processor_settings_take_effect(family, setting, loaded, images, tmp_path):
    records, model = [{"image": images[3], "prompt": "a"}], loaded(family)
    usual = actcache.extract(model, records, tmp_path / "a", positions="all")
    assert len(actcache.extract(model, records, tmp_path / "b", positions="all", processor=setting)) < len(usual)


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": "2,9"}, "stage 9 does not exist: .* has stages 0-4"),
        ({"processor": {"do_image_spliting": False}}, "has no setting 'do_image_spliting'"),
        ({"positions": "first"}, "choose from text"),
        ({"device": "cuda:99"}, "cannot use device cuda:99"),
        ({"revision": "abc"}, "has no revisions"),
    ],
)
def test_bad_options_are_refused_before_the_weights_load(options, message, tiny, tmp_path):
    with pytest.raises(ActcacheError, match=message):
        actcache.extract(tiny("idefics3"), ["text"], tmp_path / "cache", **options)
    assert not (tmp_path / "cache").exists()


@pytest.mark.usefixtures("no_weights")
def test_a_small_disk_is_refused_early(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Folder, "free_bytes", lambda _: 100_000)
    with pytest.raises(ActcacheError, match=r"needs about .* and its disk has 100\.0 kB free"):
        actcache.extract(tiny("llama"), sentences(50), tmp_path)


@pytest.mark.parametrize(("family", "count"), [("llama", 1500), ("qwen2_5_vl", 150)])
def test_a_dry_run_sizes_the_cache_without_weights(family, count, tiny, loaded, images, tmp_path, request):
    records = [{"prompt": r["text"] * (12 if n % 97 == 0 else 1)} for n, r in enumerate(sentences(count))]
    if family != "llama":
        records = [record | {"image": images[n % 4]} for n, record in enumerate(records)]
    cache = actcache.extract(loaded(family), records, tmp_path, positions="all")
    request.getfixturevalue("no_weights")
    preview = actcache.preview(tiny(family), records, positions="all", dtype="float32")
    assert preview.tokens == pytest.approx(len(cache), rel=0.05)
    assert preview.bytes == pytest.approx(sum(p.stat().st_size for p in tmp_path.rglob("*") if p.is_file()), rel=0.1)
    roles = cache.select(example_id=preview.example_id).tokens["role"].to_pylist()
    assert [role for _, role, _ in preview.example] == roles


def test_a_long_text_is_refused_or_cut_on_request_and_loses_nothing(loaded, tmp_path):
    text = "A café <eos> 🙂 sentence. " * 60 + "x" * 200
    with pytest.raises(ActcacheError, match=r"row 1: it is 1,941 tokens and the model's limit is 1,024"):
        actcache.extract(loaded("llama"), [text], tmp_path / "whole")
    (tmp_path / "book.txt").write_text(text, encoding="utf-8")
    for data, window in (([text], 50), (tmp_path / "book.txt", None)):
        cache = actcache.extract(loaded("llama"), data, tmp_path / str(window), window=window)
        assert cache.tokenizer.decode(cache.select(role="user").tokens["token_id"].to_pylist()) == text
        assert max(cache.tokens["position"].to_pylist()) < (window or 256)
        assert len(cache.groups) == 1


def test_a_bad_row_stops_the_run_or_is_recorded(loaded, images, tmp_path):
    model, torn = loaded("idefics3"), tmp_path / "torn.png"
    torn.write_bytes(Path(images[0]).read_bytes()[:2000])
    records = [{"image": images[1], "prompt": f"question {n}"} for n in range(100)]
    records.append({"image": str(torn), "prompt": "a"})
    with pytest.raises(ActcacheError, match=r"row 101: cannot read image .*torn.png"):
        actcache.extract(model, records, tmp_path / "cache")
    assert len(actcache.open(tmp_path / "cache").examples) == 100
    cache = actcache.extract(model, [*records, {"nothing": 1}], tmp_path / "cache", skip_bad=True)
    assert len(cache.examples) == 100
    assert [line.split(":")[0] for line in cache.skipped] == ["the records, row 101", "the records, row 102"]
    shutil.copy(images[0], torn)
    cache = actcache.extract(model, records, tmp_path / "cache")
    assert (len(cache.examples), cache.skipped) == (101, [])


def test_a_non_finite_state_is_never_stored(tiny, tmp_path):
    model = actcache.load_model(tiny("llama"))
    model.module.get_input_embeddings().weight[model.checkpoint.encoder.tokenizer.encode("~", False).ids] = torch.inf
    with pytest.raises(ActcacheError, match="row 2: the model's state at stage 0 is not finite"):
        actcache.extract(model, ["fine", "not ~"], tmp_path)
    assert len(actcache.open(tmp_path)) == 0


def test_a_checkpoint_with_missing_weights_is_refused(tiny, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True)
    weights = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    del weights["model.norm.weight"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ActcacheError, match=r"lacks 1 of its weights, such as model\.norm\.weight"):
        actcache.load_model(tmp_path)


def test_a_tokenizer_that_truncates_is_overruled(tiny, tmp_path):
    folder = shutil.copytree(tiny("gpt2"), tmp_path / "model")
    words = json.loads((folder / "tokenizer.json").read_text())
    words["truncation"] = {"max_length": 4, "direction": "Right", "strategy": "LongestFirst", "stride": 0}
    (folder / "tokenizer.json").write_text(json.dumps(words))
    assert len(actcache.extract(folder, ["0123456789"], tmp_path / "cache")) == 10


def test_a_device_map(tiny, tmp_path):
    cache = actcache.extract(tiny("llama"), sentences(3), tmp_path, device_map="auto", dtype="float32")
    Plain(tiny("llama")).assert_matches(cache, sentences(3))


def test_a_folder_of_other_files_is_never_written_to(loaded, tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    with pytest.raises(ActcacheError, match="exists and is not a cache"):
        actcache.extract(loaded("llama"), ["a"], tmp_path, overwrite=True)
    assert (tmp_path / "tokenizer.json").read_text() == "mine"


def test_images_under_another_name_are_never_dropped_silently(loaded, images, tmp_path):
    model, records = loaded("idefics3"), [{"prompt": "Why?", "img": images[0]}]
    with pytest.raises(ActcacheError, match=r"`img` seems to hold images; pass columns=..image.: .img"):
        actcache.extract(model, records, tmp_path)
    seeing, blind = (actcache.extract(model, records, tmp_path / f"a{c}", columns={"image": c}) for c in ("img", ""))
    assert (len(seeing.thumbnails("0")), blind.thumbnails("0")) == (1, [])


def test_a_template_sees_one_date(tiny, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }} {{ messages[0].content }}")
    assert "".join(piece for piece, *_ in actcache.preview(tmp_path, [{"prompt": "a"}]).example) == "26 Jul 2024 a"


def test_a_setting_that_breaks_the_model_is_named(tiny, images, tmp_path):
    with pytest.raises(ActcacheError, match=r"row 1: the model fails on it .* `processor`"):
        actcache.extract(
            tiny("gemma3"), [{"prompt": "a", "image": images[0]}], tmp_path, processor={"do_resize": False}
        )
