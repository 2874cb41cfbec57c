import json

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import actcache
from actcache import ActcacheError
from actcache.lenses import evaluate, fit_tuned
from actcache.lenses.tuned import fast
from actcache.runtime import scratch
from tests.conftest import sentences, split_groups
from tests.lenses.tuned.test_divergence import plain_kl
from tests.plain import text_prefixes, unseen_rows

SEED = 20261027


def same_translators(first, second):
    pairs = zip(first.translators.values(), second.translators.values(), strict=True)
    return all(torch.equal(a.weight, b.weight) and torch.equal(a.bias, b.bias) for a, b in pairs)


@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", "float32"), ("llama", "bfloat16"), ("gpt2", "float32"), ("gemma2", "float32")]
)
def test_the_lens_beats_the_logit_lens_and_its_own_start(family, dtype, text_cache, monkeypatch):
    monkeypatch.setattr(fast, "TRAINING_VOCABULARY", 100)
    cache = text_cache(family, dtype)
    lens = fit_tuned(cache)
    assert all(row["kl"] < 0.9 * row["logit_lens_kl"] for row in evaluate(lens, cache).stages)
    first = [entry["val_kl"] for entry in lens.history if entry["stage"] == 0]
    assert min(first[1:]) < first[0]


@pytest.mark.parametrize("records", [["a", "bc", "de", "f", "gh"], ["same one", "same two", "same six"] * 20])
def test_a_tiny_or_repetitive_cache_never_gives_a_worse_lens(records, loaded, tmp_path):
    lens = fit_tuned(actcache.extract(loaded("gpt2"), records, tmp_path))
    assert all(0 <= row["tuned_val_kl"] <= row["logit_lens_val_kl"] for row in lens.fit["stages"])
    assert all(lens(torch.randn(3, 32), stage).isfinite().all() for stage in lens.stages)


def test_steps_that_only_do_harm_stop_early_and_are_undone(text_cache, monkeypatch):
    monkeypatch.setattr(fast, "STEP_SIZE", 1e3)
    (summary,) = fit_tuned(text_cache(), stages=[3], steps=200).fit["stages"]
    assert (summary["best_step"], summary["steps"]) == (0, 75)
    assert summary["tuned_val_kl"] < summary["logit_lens_val_kl"]


def test_the_seed_alone_decides_the_lens(text_cache, tmp_path, monkeypatch):
    lens = fit_tuned(text_cache(), stages="1,2")
    assert not same_translators(lens, fit_tuned(text_cache(), stages="1,2", seed=1))
    monkeypatch.setattr(scratch, "ARRAY_MEMORY_BYTES", 0)
    monkeypatch.setattr(fast, "DEVICE_BYTES", 0)
    assert same_translators(lens, fit_tuned(text_cache(), stages="1,2"))


def test_an_interrupted_fit_goes_on_from_its_finished_stages(text_cache, tmp_path, monkeypatch):
    whole, fit, fitted = fit_tuned(text_cache()), fast.FastRecipe.fit, []

    def interrupted(recipe, stages, advance):
        fitted.extend(stages)
        if len(fitted) == 3:
            raise KeyboardInterrupt
        return fit(recipe, stages, advance)

    monkeypatch.setattr(fast, "DEVICE_BYTES", 0)
    monkeypatch.setattr(fast.FastRecipe, "fit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit_tuned(text_cache(), tmp_path)
    fit_tuned(text_cache(), tmp_path)
    assert fitted == [0, 1, 2, 2, 3]
    resumed = actcache.lenses.load(tmp_path)
    assert same_translators(resumed, whole)
    assert resumed.history == whole.history
    assert [row["tuned_val_kl"] for row in resumed.fit["stages"]] == [
        row["tuned_val_kl"] for row in whole.fit["stages"]
    ]


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_sgd_follows_a_plain_transcription_step_for_step(family, text_cache, monkeypatch):
    cache, steps, size = text_cache(family), 30, 200
    prefixes, firsts = text_prefixes(cache), {}
    for row in cache.select(group=split_groups(cache.groups, SEED).training).rows:
        firsts.setdefault(prefixes[row], row)
    rows = cache.take(list(firsts.values()))
    h, final = rows.states(1), rows.states(4)
    layer = torch.nn.Linear(32, 32)
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    optimiser = torch.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-3, nesterov=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 - step / steps)
    generator = torch.Generator().manual_seed(SEED * 1000 + 1)
    order = torch.cat([torch.randperm(len(h), generator=generator) for _ in range(4)])
    expected, seen = [], []
    for batch in order[: steps * size].split(size):
        optimiser.zero_grad()
        plain_kl(cache.readout, h[batch] + layer(h[batch]), final[batch]).mean().backward()
        torch.nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        expected.append(layer.weight.detach().clone())

    def note(optimiser, *_):
        seen.append(optimiser.param_groups[0]["params"][0].clone())

    with register_optimizer_step_post_hook(note):
        lens = fit_tuned(cache, recipe="sgd", stages=[1], steps=steps, tokens_per_step=size)
    assert torch.allclose(torch.stack(seen), torch.stack(expected), atol=1e-4)
    assert torch.equal(lens.translators[1].weight, seen[lens.fit["stages"][0]["best_step"] - 1])


def test_test_groups_never_reach_the_fit(text_cache, loaded, tmp_path):
    records = [record | {"group": number // 4} for number, record in enumerate(sentences(120))]
    test = split_groups([str(record["group"]) for record in records], SEED).test
    swapped = [
        record | {"text": record["text"][::-1]} if str(record["group"]) in test else record for record in records
    ]
    caches = [
        actcache.extract(loaded("llama"), data, tmp_path / name, batch_tokens=1)
        for name, data in (("a", records), ("b", swapped))
    ]
    first, second = (fit_tuned(cache, stages=[2]) for cache in caches)
    assert same_translators(first, second)
    assert evaluate(first, caches[0]).tokens == len(unseen_rows(caches[0], sorted(set(caches[0].groups) - set(test))))
    assert evaluate("logit", caches[0]).tokens == len(caches[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"stages": "7"}, "stage 7 does not exist"), ({"stages": [4]}, "needs no lens"), ({"steps": 0}, "at least 1")],
)
def test_bad_options(options, message, text_cache):
    with pytest.raises(ActcacheError, match=message):
        fit_tuned(text_cache(), **options)


def test_too_few_groups(text_cache):
    with pytest.raises(ActcacheError, match="at least 3 groups"):
        fit_tuned(text_cache().select(n=[0, 1]))


def test_the_history_goes_to_files_and_to_wandb(text_cache, tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "DIR": tmp_path, "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    lens = fit_tuned(text_cache(), tmp_path / "lens", stages=[2], wandb=True)
    assert [json.loads(line) for line in (tmp_path / "lens/history.jsonl").read_text().splitlines()] == lens.history
    assert (tmp_path / "lens/history.png").read_bytes().startswith(b"\x89PNG")
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"stage 2/val_kl" in log.read_bytes()
