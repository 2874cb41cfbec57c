"""The multiple-choice study: label ids, the position rule and the analysis."""

import csv
import json

import numpy as np
import pytest
import torch

import actcache
from actcache import ActcacheError
from actcache.lenses import evaluate, fit_tuned
from actcache.lenses.tuned.behavior import _milestones
from actcache.stats.bootstrap import group_intervals

QUESTION = {"prompt": "A cat?\nA. no\nB. yes\nSay.", "labels": ["A", "B"], "correct_index": 1}


@pytest.fixture(scope="module")
def cache(loaded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    return actcache.extract(loaded("idefics3"), actcache.data.make_shapes(folder, 8), folder / "cache", stages=[1, 3])


@pytest.fixture(autouse=True)
def any_label_mass(monkeypatch):
    """A random model gives the labels about 1%, at which nothing would be reported."""
    monkeypatch.setattr("actcache.lenses.tuned.behavior.LEAST_LABEL_MASS", 0)


def spelled(cache):
    return cache.tokenizer.decode(cache.tokens["token_id"].to_pylist(), skip_special_tokens=False)


def test_the_position_rule(loaded, images, tmp_path):
    records = [QUESTION | {"image": images[0]}, {"prompt": QUESTION["prompt"]}]
    cache = actcache.extract(loaded("idefics3"), records, tmp_path)
    study, other = (cache.select(example_id=name) for name in "01")
    assert spelled(study).endswith("assistant: ")  # The space is what " A" and " B" both begin with.
    assert spelled(study.select(trainable=True)) == "A cat? no yes\nSay.<end><turn>assistant"
    assert all(other.tokens["trainable"].to_pylist())
    assert cache.choices["label_ids"].to_pylist() == [[cache.tokenizer.token_to_id(label) for label in "AB"], None]


@pytest.mark.real
def test_label_ids_are_those_of_the_context(tmp_path):
    from actcache.data.choices import Choices
    from actcache.tracing.checkpoint import Checkpoint
    from actcache.tracing.choices import find_choice_tokens
    from actcache.tracing.settings import ModelSettings

    tokenizer = Checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct", ModelSettings()).encoder.tokenizer

    def answers(text, labels):
        found = find_choice_tokens(
            Choices(labels, 0, ["red", "blue"]), text, tokenizer.encode(text, False).ids[-1], tokenizer
        )
        return [ids and tokenizer.spell(ids) for ids in (found.lead, *found[1:-1])]

    assert answers("Answer:", ["Q", "Z"]) == [[], [" Q", " Z"], [" red", " blue"], [" A", " B"]]
    assert answers("Answer:", ["1", "2"]) == [[" "], ["1", "2"], None, None]  # No word follows a bare space.
    assert answers("assistant\n", ["A", "B"]) == [[], ["A", "B"], ["red", "blue"], None]
    with pytest.raises(ActcacheError, match="would merge"):
        answers("Answer: ", ["A", "B"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": ["10", "11", "2"]}, "cannot tell the labels"),
        ({"labels": ["1", "10"]}, "cannot tell the labels"),
        ({"labels": ["A", "A"]}, "different labels"),
        ({"correct_index": 2}, "from 0 to 1"),
        ({"correct_index": True}, "from 0 to 1"),
        ({"correct_symbol": "A"}, "counts from 0"),
        ({"option_contents": ["x"]}, "1 `option_contents`"),
    ],
)
def test_bad_choices_are_refused_by_row(change, message, loaded, tmp_path):
    with pytest.raises(ActcacheError, match=f"row 1: .*{message}"):
        actcache.extract(loaded("llama"), [QUESTION | change], tmp_path)


def test_a_fit_follows_the_rule_unless_told_not_to(cache, loaded, tmp_path):
    default, narrowed = (fit_tuned(view, stages=[1]) for view in (cache, cache.select(trainable=True)))
    assert torch.equal(default.translators[1].weight, narrowed.translators[1].weight)
    assert fit_tuned(cache, stages=[1], all_positions=True).fit["train_tokens"] > default.fit["train_tokens"]
    with pytest.raises(ActcacheError, match="all_positions=True"):
        fit_tuned(cache.select(last=True))


def test_rows_equal_a_naive_computation(cache, tmp_path):
    lens = fit_tuned(cache)
    behavior = evaluate(lens, cache, tmp_path).behavior
    assert (behavior.variants, behavior.groups) == (12, 1)
    for name in ("logit", "tuned"):
        rows = [json.loads(line) for line in (tmp_path / f"lens_behavior_{name}.jsonl").read_text().splitlines()]
        assert [row["stage"] for row in rows] == [1] * 12 + [3] * 12 + [4] * 12
        for row in rows:
            view = cache.select(example_id=row["variant_id"], last=True)
            (example,), (h,) = view.examples.to_pylist(), view.states(row["stage"])
            logits = lens(h, row["stage"]) if name == "tuned" else cache.readout(h)
            ids, right = [cache.tokenizer.token_to_id(label) for label in example["labels"]], example["correct_index"]
            wrong, p = ids[:right] + ids[right + 1 :], logits.softmax(0)
            expected = {
                "margin": logits[ids[right]] - logits[wrong].max(),
                "correct": logits[ids[right]] > logits[wrong].max(),
                "label_mass_full": p[ids].sum(),
                "correct_restricted_prob": p[ids[right]] / p[ids].sum(),
                "correct_rank_full": torch.tensor(logits.argsort(descending=True).tolist().index(ids[right]) + 1),
            }
            if row["scheme"] != "letters":
                letters = [cache.tokenizer.token_to_id(letter) for letter in "ABCD"]
                expected["requested_mass_8way"] = p[ids].sum() / p[ids + letters].sum()
            assert {key: row[key] for key in expected} == pytest.approx(
                {k: v.item() for k, v in expected.items()}, abs=1e-4
            )
    assert set(behavior.milestones.values()) == {None}  # One group gives no interval.


def test_content_margins_schemes_and_the_table(loaded, tmp_path):
    shared = QUESTION | {"option_contents": ["no", "yes"], "label_scheme": "=SUM(1)"}
    records = [shared | {"prompt": "Why" * number, "correct_index": number % 2} for number in range(1, 7)]
    cache = actcache.extract(loaded("llama"), records, tmp_path / "cache", prefill=" (")
    evaluate("logit", cache, tmp_path / "eval")
    logits = cache.readout(cache.select(last=True).states(2))
    margins = (
        logits[:, cache.tokenizer.token_to_id("y")] - logits[:, cache.tokenizer.token_to_id("n")]
    ) * torch.tensor([1, -1] * 3)
    with (tmp_path / "eval/behavior.csv").open() as file:
        (row,) = [row for row in csv.DictReader(file) if (row["metric"], row["stage"]) == ("content_margin", "2")]
    assert float(row["ci_low"]) < float(row["mean"]) == pytest.approx(margins.mean().item(), abs=1e-5)
    assert row["scheme"] == "'=SUM(1)"
    evaluate("logit", cache.select(last=False), tmp_path / "eval", overwrite=True)
    assert sorted(path.name for path in (tmp_path / "eval").iterdir()) == ["lens.png", "metrics.json"]


def test_intervals_count_groups_and_not_variants():
    values = np.random.default_rng(0).normal(size=(100, 1))
    (once,) = group_intervals(values, list(map(str, range(100))))
    (repeated,) = group_intervals(values.repeat(12, 0), list(map(str, np.arange(100).repeat(12))))
    assert repeated == pytest.approx(once)
    assert once.ci_high - once.ci_low == pytest.approx(2 * 1.96 * values.std() / 10, rel=0.1)


@pytest.mark.parametrize(("lows", "stage"), [([1, -1, 1, 1], 2), ([1, 1, 1, -1], None), ([1, 1, 1, 1], 0)])
def test_a_milestone_must_hold_to_the_end(lows, stage):
    shared = {"lens": "a", "scheme": "b", "metric": "margin", "mean": 2}
    rows = [shared | {"stage": at, "ci_low": low} for at, low in enumerate(lows)]
    assert _milestones(rows) == {"a/b/label_readable_stage": stage}
