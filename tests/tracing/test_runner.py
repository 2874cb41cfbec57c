"""Speed never costs a wrong state, and a lack of memory never costs the run."""

import numpy as np
import pytest
import torch

import actcache
from actcache.tracing import packing, runner
from actcache.tracing.features import ImageFeatures
from actcache.tracing.memory import TokenBudget
from actcache.tracing.runner import Runner
from actcache.tracing.sites import Site
from tests.conftest import checked_shapes, sentences
from tests.plain import Plain

QUESTIONS = ["What is it? A. red", "What is it? B. green and blue", "What is it? C. none of these at all"]


@pytest.fixture
def records(images):
    return [{"image": image, "prompt": question} for image in images[:2] for question in QUESTIONS]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_self_check_catches_a_wrong_mask(dtype, tiny, records, tmp_path, monkeypatch, capsys):
    right = packing._tree_mask

    def merely_causal(*arguments):
        mask = right(*arguments)
        return torch.full_like(mask, torch.finfo(mask.dtype).min).triu(1)

    monkeypatch.setattr(packing, "_tree_mask", merely_causal)
    cache = actcache.extract(tiny("idefics3"), records, tmp_path, dtype=dtype)
    assert "differ from a plain forward pass" in capsys.readouterr().err
    if dtype == "float32":
        Plain(tiny("idefics3")).assert_matches(cache, records)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_long_prefix_does_not_hide_a_wrong_mask(dtype, tiny, monkeypatch, capsys):
    prefix = " ".join(record["text"] for record in sentences(60))[:1000]
    records = [{"text": prefix + ending} for ending in (" Is it red?", " Why not?", " Where, then?")]
    actcache.load_model(tiny("llama"), dtype=dtype).capture(records)
    assert "differ" not in capsys.readouterr().err
    right = packing._tree_mask

    def branches_see_only_themselves(*arguments):
        mask = right(*arguments).clone()
        mask[:, :, 1002:, :1002] = torch.finfo(mask.dtype).min
        return mask

    def branches_see_each_other(*arguments):
        mask = right(*arguments)
        return torch.full_like(mask, torch.finfo(mask.dtype).min).triu(1)

    for wrong in (branches_see_only_themselves, branches_see_each_other):
        monkeypatch.setattr(packing, "_tree_mask", wrong)
        actcache.load_model(tiny("llama"), dtype=dtype).capture(records)
        assert "differ from a plain forward pass" in capsys.readouterr().err


def test_a_shared_node_is_read_once(loaded):
    model = loaded("llama")
    encoder = model.checkpoint.encoder
    prompts = [encoder.wrap(np.array([*range(10, 300), 5 + n, 7]), None) for n in range(20)]
    (batch,) = Runner(model, [Site("stage", 2)], lambda prompt, _: prompt.positions("all"), pytest.fail).run(prompts)
    assert {traced.states.shape[1] for traced in batch} == {290 + 2 * 20}


def test_a_passing_failure_does_not_leave_a_slow_path(tiny, monkeypatch, capsys):
    model, pack, calls = actcache.load_model(tiny("llama")), runner.pack, []

    def fails_once(*arguments):
        calls.append(1)
        if len(calls) == 1:
            raise RuntimeError("a hiccup")
        return pack(*arguments)

    monkeypatch.setattr(runner, "pack", fails_once)
    model.capture(sentences(40), batch_tokens=200)
    assert "a hiccup" in capsys.readouterr().err
    assert list(checked_shapes(model).values()) and all(checked_shapes(model).values())


def test_the_budget_recovers_after_a_lack_of_memory():
    budget, sizes = TokenBudget(torch.device("cpu"), 100), []

    def attempt(items):
        for item in items:
            sizes.append(budget.tokens)
            if len(sizes) == 1:
                raise torch.OutOfMemoryError
            yield [item], item

    items = [str(number) for number in range(20)]
    assert list(budget.run(items, attempt, pytest.fail)) == items
    assert (sizes[1], sizes[-1]) == (50, 100)


def test_a_forgotten_window_is_caught_when_a_prompt_first_outgrows_it(tiny, tmp_path, monkeypatch, capsys):
    right, model = packing._tree_mask, actcache.load_model(tiny("gemma2"), dtype="float32")
    monkeypatch.setattr(packing, "_tree_mask", lambda *arguments: right(*arguments[:-1], None))
    records = [{"text": "abcdef 1"}, {"text": "abcdef 2"}]
    actcache.extract(model, records, tmp_path)
    assert "differ" not in capsys.readouterr().err
    records += [{"text": question} for question in QUESTIONS]
    Plain(tiny("gemma2")).assert_matches(actcache.extract(model, records, tmp_path), records)
    assert "differ" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["qwen2_5_vl", "paligemma2"])
def test_a_model_that_cannot_reuse_features_runs_plainly(family, tiny, records, tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFeatures, "of", lambda *_: {}["pooler_output"])
    cache = actcache.extract(tiny(family), records, tmp_path, dtype="float32")
    Plain(tiny(family)).assert_matches(cache, records)
    assert cache.causal == (family != "paligemma2")


@pytest.mark.parametrize("family", ["idefics3", "paligemma2"])
def test_the_vision_tower_runs_once_an_image(family, loaded, records, tmp_path):
    model, calls = loaded(family), []
    actcache.extract(model, records, tmp_path / "checked")
    tower = next(m for name, m in model.module.named_modules() if name.endswith(("vision_model", "vision_tower")))
    with tower.register_forward_hook(lambda *_: calls.append(1)):
        actcache.extract(model, records, tmp_path / "counted")
    assert len(calls) == 2


def with_memory_for(tokens, model):
    def check(_, args):
        if args[0].shape[:2].numel() > tokens:
            raise torch.OutOfMemoryError

    return model.module.get_decoder().layers[1].register_forward_pre_hook(check)


def test_out_of_memory_halves_the_batch(tiny, loaded, tmp_path, capsys):
    records, model = sentences(40), loaded("llama")
    with with_memory_for(150, model):
        cache = actcache.extract(model, records, tmp_path)
    assert "batches of 128 tokens" in capsys.readouterr().err
    Plain(tiny("llama")).assert_matches(cache, records)


def test_out_of_memory_while_embedding_images_is_survived_too(tiny, loaded, records, tmp_path, monkeypatch):
    decoder_inputs = Runner._decoder_inputs

    def scarce(runner, prompts):
        if len(prompts) > 2:
            raise torch.OutOfMemoryError
        return decoder_inputs(runner, prompts)

    monkeypatch.setattr(Runner, "_decoder_inputs", scarce)
    Plain(tiny("qwen3_vl")).assert_matches(actcache.extract(loaded("qwen3_vl"), records, tmp_path), records)


def test_a_prompt_that_fits_in_no_batch_is_named(loaded, tmp_path):
    model = loaded("llama")
    with with_memory_for(50, model), pytest.raises(actcache.ActcacheError, match="row 2: its 101 tokens do not fit"):
        actcache.extract(model, [{"text": "short"}, {"text": "x" * 100}], tmp_path)
