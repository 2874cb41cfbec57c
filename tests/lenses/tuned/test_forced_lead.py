"""Labels that all begin with one token are only as likely as that token."""

from math import prod

import pytest

import actcache
from actcache.extraction import filling
from actcache.lenses import evaluate
from tests.checkpoints import QUESTION, altered

LETTERS = [QUESTION | {"prompt": f"{number} {QUESTION['prompt']}", "label_scheme": "spaced"} for number in range(3)]


@pytest.fixture(scope="module")
def evasive(tiny, loaded, tmp_path_factory):
    """After a colon it says "~", never a space. After a space, which its labels begin with, it says "A" or "B"."""
    tokenizer = loaded("llama").tokenizer

    def change(weights):
        for name in weights:
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                weights[name] *= 0.01
        weights["model.norm.weight"].fill_(1)
        embeddings, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"].zero_()
        for pair in (":~", "(~", " A", " B"):
            before, after = (tokenizer.encode(each, add_special_tokens=False)[0] for each in pair)
            head[after] += 5 * embeddings[before] / embeddings[before].norm()

    return actcache.load_model(altered(tiny("llama"), tmp_path_factory.mktemp("evasive"), change))


def test_no_accuracy_after_a_lead_that_the_model_would_not_say(evasive):
    cache = evasive.capture(LETTERS, prefill="")
    for view in (cache, cache.select(last=True), evasive.capture(LETTERS, prefill="", positions="last")):
        behavior = evaluate("logit", view).behavior
        assert behavior.rows["logit"][-1]["label_mass_full"] > 0.99
        assert behavior.unanswered["spaced"]["label_mass"] < 1e-4
        assert behavior.unanswered["spaced"]["token"] == "~"
        assert not [row for row in behavior.summary if row["metric"] == "accuracy"]
        assert set(behavior.milestones.values()) == {None}


@pytest.mark.parametrize("positions", ["text", "last"])
def test_a_space_that_the_user_wrote_is_not_a_lead(positions, evasive):
    behavior = evaluate("logit", evasive.capture(LETTERS, prefill=" ", positions=positions)).behavior
    assert (behavior.unanswered, behavior.unchecked) == ({}, [])
    assert {row["lead_probability"] for row in behavior.rows["logit"]} == {1}


@pytest.mark.parametrize(
    ("content", "labels", "prefill", "length"),
    [
        ({"prompt": "Why?"}, ["A", "B"], "", 1),
        ({"prompt": "Why?"}, ["10", "11"], " So:", 2),
        ({"prompt": "Why?"}, ["A", "B"], " (", 0),
        ({"prompt": "Why?"}, ["①", "②"], " é", 3),
        ({"text": "Why? A or B:"}, ["A", "B"], "", 1),
        ({"text": "Why? A or B: "}, ["A", "B"], "", 0),
        ({"text": "Why?"}, ["10", "11"], " So:", 2),
    ],
)
def test_the_leads_probability_equals_a_naive_product(content, labels, prefill, length, loaded):
    cache = loaded("llama").capture([content | {"labels": labels, "correct_index": 0}], prefill=prefill)
    probabilities = cache.readout(cache.states(-1)).softmax(1)
    ids = cache.tokens["token_id"].to_pylist()
    expected = prod(probabilities[-back - 1, ids[-back]].item() for back in range(1, length + 1))
    last = loaded("llama").capture(
        [content | {"labels": labels, "correct_index": 0}], prefill=prefill, positions="last"
    )
    for each in (cache, last):
        row = evaluate("logit", each).behavior.rows["logit"][-1]
        assert row["lead_probability"] == pytest.approx(expected, rel=1e-3)


def test_last_positions_of_format_1_go_by_the_other_alphabets(evasive, monkeypatch):
    score_leads = filling.score_leads
    monkeypatch.setattr(filling, "score_leads", lambda *given: [(each, {}) for each, _ in score_leads(*given)])
    raw = {"labels": ["A", "B"], "correct_index": 0}
    spaced = raw | {"text": "Which:", "label_scheme": "spaced"}
    bare = raw | {"text": "Which (", "label_scheme": "bare"}
    both = evaluate("logit", evasive.capture([spaced, bare], prefill="", positions="last")).behavior
    assert both.unanswered["spaced"] == {"label_mass": None, "token": "~"}
    alone = evaluate("logit", evasive.capture([spaced], prefill="", positions="last")).behavior
    assert alone.unchecked == ["spaced"]
    assert "cannot tell whether the model would say it" in alone.describe()[-1]
