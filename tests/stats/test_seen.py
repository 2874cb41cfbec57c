"""Nothing is on two sides of a split, and nothing that a fit has seen is scored."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import actcache
from actcache import ActcacheError
from actcache.lenses import evaluate, fit_template, fit_tuned
from tests.conftest import WORDS, sentences

NOUL = {"type": "noul", "instructions": "Is it?"}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for number in range(30):
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(folder / f"{number}.png")
    return [str(folder / f"{number}.png") for number in range(30)]


def tangled(seed, pictures):
    """Records whose groups are finer than, coarser than and across their images and texts. Each has its `things`."""
    rng = random.Random(seed)
    for number in range(40):
        shown = rng.sample(range(len(pictures)), rng.choice([0, 1, 1, 1, 1, 2]))
        text = " ".join(rng.choices(WORDS[:3], k=rng.randint(1, 3)))
        # The same picture comes as a file and as a PIL image.
        images = [rng.choice([pictures[each], Image.open(pictures[each])]) for each in shown]
        group = rng.choice([None, None, f"own {number}", f"own {number}", f"pair {number // 2}"])
        yield {"id": number, "group": group, "images": images, "things": list(map(str, shown)) or [text]}, text


@pytest.mark.parametrize("seed", range(8))
def test_no_image_text_or_prefix_of_a_lens_is_on_two_sides(seed, loaded, pictures):
    model = loaded("idefics3")
    cache = model.capture([record | {"prompt": text} for record, text in tangled(seed, pictures)], stages=[3])
    lens = fit_tuned(cache, seed=seed, steps=1)
    fitted, tested = cache.select(group=lens.seen.groups), cache.select(group=lens.seen.test_groups)
    things = [{thing for own in side.examples["things"].to_pylist() for thing in own} for side in (fitted, tested)]
    assert things[0].isdisjoint(things[1])
    # A prefix decides its state, so the rows to score are exactly those whose state the fit does not have.
    distances = torch.cdist(tested.states(4), fitted.states(4), compute_mode="donot_use_mm_for_euclid_dist")
    assert evaluate(lens, cache).tokens == (distances.amin(1) > 1e-3).sum() < len(tested)


@pytest.mark.parametrize("seed", range(4))
def test_no_image_or_text_of_a_head_is_on_two_sides(seed, tiny, pictures):
    rows = [
        {
            "id": each["id"],
            "group": each["group"],
            "question": NOUL,
            "label": 1,
            "state": {"images": each["images"]} if each["images"] else text,
        }
        for each, text in tangled(seed, pictures)
    ]
    things = [set(each["things"]) for each, _ in tangled(seed, pictures)]
    head = actcache.heads.train(tiny("idefics3"), rows, steps=1, seed=seed, dtype="float32")
    scored = []
    for row in rows:
        try:
            scored.append(actcache.heads.evaluate(head, [row | {"group": "a new name"}])["questions"] == 1)
        except ActcacheError:
            scored.append(False)
    assert actcache.heads.evaluate(head, rows)["questions"] == sum(scored) > 0
    sides = [set().union(*(own for own, flag in zip(things, scored, strict=True) if flag == side)) for side in (0, 1)]
    assert sides[0].isdisjoint(sides[1])


def test_a_templates_opening_trains_once_and_is_never_scored(loaded):
    prompts = [{"prompt": chr(65 + number) + " cat"} for number in range(30)]
    cache = loaded("llama").capture(prompts)
    lens = fit_tuned(cache, stages=[2])
    opening = cache.select(role="user").tokens["position"][0].as_py()
    own = len(cache) // 30 - opening
    assert (lens.fit["train_tokens"], lens.fit["val_tokens"]) == (opening + 24 * own, 3 * own)
    other = loaded("llama").capture([{"prompt": "zebra"}])
    assert (evaluate(lens, cache).tokens, evaluate(lens, other).tokens) == (3 * own, len(other) - opening)


@pytest.mark.parametrize("seed", range(3))
def test_mined_passages_are_scored_on_other_documents(seed, loaded, tmp_path):
    corpus = [{"text": " ".join(each["text"] for each in sentences(6, seed=number))} for number in range(20)]
    actcache.words.mine(corpus, ["cat", "dog", "table"], tmp_path / "mined.jsonl", per_word=30, context=8)
    cache = actcache.extract(loaded("llama"), tmp_path / "mined.jsonl", tmp_path / "cache")
    lens = fit_template(cache, stages=[2], seed=seed)
    fitted = set(cache.select(group=lens.seen.groups).examples["document"].to_pylist())
    others = [document for document in cache.examples["document"].to_pylist() if document not in fitted]
    assert evaluate(lens, cache).passages == len(others) > 0


def test_variants_of_an_image_in_another_column_stay_together(loaded, pictures, tmp_path):
    items = [
        {"question": f"{n}?", "options": ["a", "b"], "answer": "a", "image_path": pictures[n % 5]} for n in range(20)
    ]
    actcache.data.make_variants(items, tmp_path / "variants.jsonl")
    options = {"columns": {"image": "image_path"}, "stages": [3]}
    cache = actcache.extract(loaded("idefics3"), tmp_path / "variants.jsonl", tmp_path / "cache", **options)
    fitted = cache.select(group=fit_tuned(cache, steps=1).seen.groups)
    assert len(set(fitted.examples["image_path"].to_pylist())) == 4


def test_one_image_in_many_groups_needs_an_explicit_option(loaded, pictures, tmp_path):
    records = [{"prompt": f"{number} cat", "image": pictures[0], "group": number} for number in range(10)]
    cache = loaded("idefics3").capture(records, stages=[3])
    with pytest.raises(ActcacheError, match=r"ties them into 1.*split_by_group=True"):
        fit_tuned(cache)
    fit_tuned(cache, tmp_path, steps=1, split_by_group=True)
    assert evaluate(tmp_path, cache).groups == 1


def test_every_calibration_is_remembered(tiny, tmp_path):
    def rows(start, count=40):
        return [{"state_text": f"text {start + n}", "question": NOUL, "label": n % 2} for n in range(count)]

    actcache.heads.train(tiny("llama"), rows(0, 5), tmp_path, steps=1)
    for start in (100, 200):
        actcache.heads.calibrate(tmp_path, rows(start), overwrite=True)
    assert actcache.heads.evaluate(tmp_path, rows(100) + rows(200) + rows(300, 7))["questions"] == 7


def test_the_exact_kl_ignores_the_users_precision_settings(text_cache, monkeypatch):
    lens = fit_tuned(text_cache(), stages=[2])
    exact, settings, linear = evaluate(lens, text_cache()).stages, set(), torch.nn.functional.linear

    def noting(*arguments):
        settings.add(torch.get_float32_matmul_precision())
        return linear(*arguments)

    monkeypatch.setattr(torch.nn.functional, "linear", noting)
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast("cpu"):
            assert evaluate(lens, text_cache()).stages == exact
        assert (settings, torch.get_float32_matmul_precision()) == ({"highest"}, "high")
    finally:
        torch.set_float32_matmul_precision("highest")


def test_another_tools_translators_are_read_without_the_softcap_that_they_lacked(text_cache, tmp_path):
    cache = text_cache("gemma2")
    lens = fit_tuned(cache, stages=[2])
    actcache.lenses.export(lens, tmp_path / "translators", format="vlm-mcqa")
    (tmp_path / "translators/actcache.json").unlink()
    Path(tmp_path, "calibration").mkdir()
    (tmp_path / "calibration/calibration.json").write_text(json.dumps({"softcap": None}))
    h = cache.states(2)[:9]
    found = actcache.lenses.load(tmp_path, readout=cache)(h, 2)
    assert torch.allclose(3 * torch.tanh(found / 3), lens(h, 2), atol=1e-4)
    assert not torch.allclose(found, lens(h, 2), atol=1e-2)
