"""From passages and from running text to a template lens, and its diagnostic."""

import json
import random

import numpy as np
import pytest
import torch

import actcache
from actcache import ActcacheError
from actcache.lenses import evaluate, fit_template, load
from actcache.lenses.held_out import held_out
from actcache.lenses.template import diagnostic
from actcache.lenses.template.next_words import next_words
from tests.cli.test_commands import run, run_without
from tests.conftest import sentences
from tests.lenses.template.test_moments import close, naive_templates
from tests.plain import Plain

ANIMALS = ["ant", "bee", "cow", "eel", "fox", "gnu", "hen", "ibis", "jay", "kiwi", "lynx", "mole", "newt", "owl"]


def passages(words=ANIMALS, fewest=12, **columns):
    """Each ends in its word's initial, which gives it away to a lens."""
    return [
        {"w": word, "s": word.title(), "t": f"{record['text']} {word[0] * 2}", **columns}
        for word in words
        for record in sentences(fewest + len(word) ** 2, seed=word)
    ]


@pytest.fixture(scope="module")
def cache(loaded, tmp_path_factory):
    return actcache.extract(loaded("llama"), passages(), tmp_path_factory.mktemp("passages"), stages=[1, 3])


def test_a_passage_keeps_its_end_and_its_last_state_alone(loaded, tiny):
    records = [{"W": "x", "T": "one two three \n"}, {"w": "y", "t": "abcdefghijklmnopqrstuvwxyz"}]
    cache, plain = loaded("llama").capture(records, window=20, stages=[2]), Plain(tiny("llama"))
    assert cache.stages == [2]
    for state, text in zip(cache.states(2), ["one two three", "hijklmnopqrstuvwxyz"], strict=True):
        assert torch.allclose(state, plain.run(plain.inputs({"text": text}))[0][2, -1], atol=1e-4)
    assert loaded("llama").capture([{"w": "x", "t": "a" * 3000}]).tokens["position"].to_pylist() == [1023]
    for data, options, message in [
        ([*records, {"text": "a"}], {}, "caches of their own"),
        ([{"w": "x", "t": " "}], {}, "needs a word"),
        (records, {"prefill": "a"}, "no `prefill`"),
    ]:
        with pytest.raises(ActcacheError, match=message):
            loaded("llama").capture(data, **options)


@pytest.mark.parametrize("options", [{"ridge": 0.1}, {"ridge": 0.1, "hold_out": True}, {}])
def test_a_fit_equals_the_formula_on_what_it_has_seen(options, cache, tmp_path):
    fit_template(cache, tmp_path, **options)
    lens = load(tmp_path)
    seen = cache.select(group=lens.seen.groups)
    assert (len(seen) == len(cache)) == (options == {"ridge": 0.1})
    words, h = [ANIMALS.index(word) for word in seen.examples["w"].to_pylist()], seen.states(3)
    expected = torch.tensor(naive_templates(h, words, lens.templates(3).ridge.item())).float()
    mean = torch.stack([h[torch.tensor(words) == word].mean(0) for word in range(14)]).mean(0)
    assert close(lens(h, 3), torch.cosine_similarity((h - mean)[:, None], expected, dim=-1), 1e-4)
    assert close(lens(h, 3, raw=True), h @ expected.T, 1e-4)
    assert close(lens.direction("Cow", 3), expected[2] / expected[2].norm(), 1e-5)
    assert lens.top(h[0], 3, k=99).tokens[0] == lens.words[lens(h[0], 3).argmax()]
    row = lens.table(3).to_pylist()[2]
    assert (row["word"], row["passages"], row["tokens"]) == ("cow", words.count(2), 4)
    assert row["norm"] == pytest.approx(expected[2].norm().item())


def test_words_are_added_and_the_ridge_changed_without_the_old_cache(cache, tmp_path):
    fit_template(cache.select(w=ANIMALS[:9]), tmp_path / "some", ridge=2)
    assert run("fit", "template", cache.folder, "--from", tmp_path / "some", "-o", tmp_path / "all").exit_code == 0
    assert (
        run("fit", "template", "--from", tmp_path / "all", "--shrinkage", "oas", "-o", tmp_path / "oas").exit_code == 0
    )
    for name, options in [("all", {"ridge": 2}), ("oas", {"shrinkage": "oas"})]:
        assert close(load(tmp_path / name).templates(1).vectors, fit_template(cache, **options).templates(1).vectors)
    with pytest.raises(ActcacheError, match="is an input"):
        fit_template(None, tmp_path / "all", base=tmp_path / "all", ridge=1, overwrite=True)
    with pytest.raises(ActcacheError, match="too few new words"):
        fit_template(cache, base=tmp_path / "all")


def test_ceiling_phrases_change_nothing_and_are_scored_on_request(cache, loaded):
    both = loaded("llama").capture(passages(["big zebra"], ceiling=True) + passages(), stages=[3])
    lens, plain, h = fit_template(both, ridge=1), fit_template(cache, ridge=1), both.states(3)[:5]
    assert (lens.words, lens.ceiling_words) == (ANIMALS, ["big zebra"])
    assert close(lens(h, 3), plain(h, 3), 1e-4)
    assert lens.top(h, 3).tokens == plain.top(h, 3).tokens
    assert close(
        lens(h, 3, ceiling=True)[:, -1],
        torch.cosine_similarity(h - lens.templates(3).mean, lens.direction("big zebra", 3)[None]),
        1e-4,
    )


def test_running_text_is_labelled_under_the_passage_rules(loaded):
    cache = loaded("llama").capture(["Go on the Café's roof, THE roof  tops,of x1 and roof's end. Last"], stages=[1])
    labels = next_words(cache)
    found = [
        (cache.tokenizer.decode([cache.tokens["token_id"][at].as_py()]), labels.words[word])
        for at, word in enumerate(labels.of_row)
        if word >= 0
    ]
    assert found == [("e", "café's"), ("s", "roof"), ("1", "and"), ("d", "roof's"), ("s", "end")]
    assert next_words(cache.take(slice(22, None))).words == ["and", "end", "roof's"]


def test_a_lens_from_running_text_needs_no_model_library(text_cache, tmp_path):
    cache, banned = text_cache().folder.path, ["transformers", "nnsight"]
    assert "14 words" in run_without(banned, "fit", "template", cache, "-o", tmp_path / "lens").stdout
    assert "The next of 14 words" in run_without(banned, "eval", tmp_path / "lens", cache, "-o", tmp_path).stdout


def test_the_diagnostic_equals_a_naive_count(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(diagnostic, "BLOCK_ROWS", 7)
    lens = fit_template(cache)
    evaluate(lens, cache, tmp_path)
    metrics, held = json.loads((tmp_path / "metrics.json").read_text()), cache.select(group=lens.seen.test_groups)
    h, words = held.states(3), np.array([ANIMALS.index(word) for word in held.examples["w"].to_pylist()])
    centred = h - lens.templates(3).mean
    methods = {
        "": lens(h, 3),
        "unwhitened_": torch.cosine_similarity(centred[:, None], lens.moments(3).differences.float(), dim=-1),
        "logit_lens_": cache.readout(h)[:, [cache.tokenizer.token_to_id("Ġ")] * 14],
    }
    for prefix, scores in methods.items():
        rank = np.array(
            [
                row.argsort(descending=True, stable=True).tolist().index(word) + 1
                for row, word in zip(scores, words, strict=True)
            ]
        )
        for name, values in {"top1": rank == 1, "top10": rank <= 10, "mrr": 1 / rank}.items():
            assert metrics["stages"][1][prefix + name] == pytest.approx(
                np.mean([values[words == word].mean() for word in set(words)])
            )
    assert metrics["stages"][0]["top1"] > 0.8
    assert list(metrics["by_token_count"]) == ["4+"]


def test_a_word_that_tops_every_readout_is_listed(loaded):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghij", k=6)) for _ in range(120)]
    lens = fit_template(
        loaded("llama").capture(
            [{"w": w, "t": f"{n} {w[:2]}"} for w in words for n in "xy"] + [{"w": "hub", "t": "Z"}], stages=[1]
        ),
        ridge=1,
    )
    result = evaluate(
        lens, loaded("llama").capture([{"w": word, "t": f"{n} Z"} for n, word in enumerate(words)], stages=[1])
    )
    assert {row["word"]: row["share"] for row in result.fixtures}["hub"] == pytest.approx(1)


def test_a_lens_from_mined_passages_has_seen_their_documents(loaded, tmp_path):
    model, corpus = loaded("llama"), sentences(60, longest=30)
    actcache.words.mine(corpus, ["cat", "dog", "table"], tmp_path / "mined.jsonl", per_word=10)
    mined = actcache.extract(model, tmp_path / "mined.jsonl", tmp_path / "mined")
    lens, texts = fit_template(mined), model.capture(corpus)
    assert held_out(lens.seen, mined).cache.groups == [
        group for group in mined.groups if group in lens.seen.test_groups
    ]
    left = held_out(lens.seen, texts).cache.examples["text"].to_pylist()
    fitted = mined.take(mined.in_groups(lens.seen.groups)).examples["t"].to_pylist()
    assert left and not any(passage in text for passage in fitted for text in left)
