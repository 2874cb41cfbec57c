"""Token layouts, budgets and the published schema."""

import hashlib
import json
import random

import numpy as np
import pytest
import torch

from actcache import ActcacheError
from actcache.data.images import ImageFinder
from actcache.heads import load
from actcache.heads.backbones import load_backbone
from actcache.heads.datasets import Query
from actcache.heads.questions import Question, State
from actcache.heads.sequences import Sequences, option_orders
from actcache.heads.settings import HeadSettings
from actcache.tracing.features import ImageFeatures
from actcache.tracing.settings import ModelSettings
from tests.heads.conftest import CHOICE, NOUL, QUESTIONS, SCORE


def text_of(head, ids):
    return "".join(head.sequences.encoder.tokenizer.spell(list(ids)))


@pytest.mark.real
def test_the_golden_ids(images, tmp_path):
    encoder = load_backbone("HuggingFaceTB/SmolVLM-256M-Instruct", ModelSettings(), None).checkpoint.encoder
    sequences = Sequences(encoder, HeadSettings(), masked=False)
    state = State.parse({"image": images[0], "images": images[2:3], "context": "a note"}, ImageFinder(tmp_path))
    question = Question.parse({"type": "choice", "instructions": "What color?", "criteria": ["red", "blue"]})
    rest = [39428, 9001, 1799, 476, 81, 4109, 23597, 198, 17207, 1962, 42, 1812, 2380, 47, 49279, 198, 9519, 9531, 42]
    rest += [20667, 42, 198, 29, 2382, 198, 29, 4461, 198]
    for count in (2, 0, 1):
        row = sequences.lay_out(encoder.process_images(list(state.images[:count])), state.text, question).row([0, 1])
        assert row.ids.tolist() == [1, 11126, 42, *[49189, 49152, *[49190] * 64, 49189] * count, *rest]
    assert (row.markers.tolist(), row.starts[[0, -1]].tolist()) == ([94, 97], [92, 98])


def test_both_layouts_and_that_special_tokens_stay_text(heads):
    question = Question.parse({"type": "score", "instructions": "<end>?", "criteria": ["[MASK]", "a\nb"]})
    causal, masked = (
        heads(name).sequences.lay_out(None, "<image>", question).row([1, 0]) for name in ("idefics3", "modernvbert")
    )
    opening = "<bos><turn>user\n<image>\nscore question: <end>?<end><turn>assistant: Options:\n"
    assert text_of(heads(), causal.ids) == opening + "- level 1: a b\n- level 0: [MASK]\n"
    assert (causal.ids > 258).sum() == 3
    assert causal.markers.tolist() == [len(causal.ids) - 1, len(causal.ids) - 19]
    whole = "[CLS]User: score question: <end>?[SEP][MASK] level 1: a\nb[MASK] level 0: [MASK][SEP]<image>[SEP]"
    assert text_of(heads("modernvbert"), masked.ids) == whole
    assert (masked.ids > 258).sum() == 6
    assert text_of(heads("modernvbert"), masked.ids[masked.markers]) == "[MASK][MASK]"


@pytest.mark.parametrize("family", ["idefics3", "modernvbert"])
def test_budgets_follow_the_published_steps(family, heads):
    rng, masked = random.Random(0), family == "modernvbert"
    for _ in range(200):
        most, shared, count = rng.randint(60, 600), rng.randint(20, 300), rng.randint(1, 30)
        sizes, asked, told = [rng.randint(2, 70) for _ in range(count)], rng.randint(1, 200), rng.randint(0, 300)
        question = Question(
            "choice", "i" * asked, tuple(chr(65 + at) * size for at, size in enumerate(sizes)), ("",) * count
        )
        sequences = Sequences(heads(family).sequences.encoder, HeadSettings(max_len=most, head_max_len=shared), masked)
        costs = [min(size + (1 if masked else 2), 48) + 1 for size in sizes]
        if shared - sum(costs) < 16:
            cap = max(4, (shared - 16) // count) if masked else max(4, (shared - 16) // count - 1) + 1
            costs = [min(cost, cap) for cost in costs]
        whole = asked + (18 if masked else 40)
        fixed = len(sequences.opening(None)) + min(whole, max(8, shared - sum(costs))) + sum(costs) + 2 * masked
        if fixed > most:
            with pytest.raises(ActcacheError, match="max_len"):
                sequences.lay_out(None, "s" * told, question)
            continue
        layout, room = sequences.lay_out(None, "s" * told, question), min(told, max(most - fixed - masked, 0))
        assert [len(ids) for ids in layout.options] == costs
        assert len(layout.row(range(count)).ids) == fixed + room + (masked and room > 0) <= most
        assert (layout.truncated or {}).get("state_tokens_dropped", 0) == told - room


def test_truncation_is_reported_or_refused(heads):
    question = CHOICE | {"instructions": "i" * 300, "criteria": ["z" * 50 + "2", "b", "z" * 50 + "1"]}
    report = heads().predict("s" * 900, {"q": question})["answers"]["q"]["truncated"]
    long = question["criteria"][::2]
    assert report == {
        "options": long,
        "indistinguishable": [long[::-1]],
        "instructions": True,
        "instructions_tokens_dropped": 340 - (256 - 49 - 4 - 49),
        "state_tokens_dropped": 900 - (1024 - 256 - 7),
    }
    with pytest.raises(ValueError, match=r"^question 'q' would be truncated: options .*; the state loses 139 tokens"):
        heads().predict("s" * 900, {"q": question}, strict=True)


def test_the_published_orders():
    assert option_orders(4, 4) == [(0, 1, 2, 3), (3, 2, 1, 0), (2, 0, 1, 3), (0, 1, 3, 2)]
    assert [len(option_orders(options, 9)) for options in (1, 2, 3)] == [1, 2, 6]


def test_the_schema(heads, images, tmp_path):
    head, state = heads(), {"image": np.zeros((5, 7, 3), np.uint8), "context": "é"}
    result = head.predict(state, QUESTIONS, n_permutations=3, temperature={"score": 0.1})
    choice, score, noul = result["answers"].values()
    assert [list(answer) for answer in (choice, score, noul)] == [
        ["type", "choice", "probabilities", "confidence"],
        ["type", "score", "legend", "probabilities", "confidence"],
        ["type", "noul", "confidence"],
    ]
    parsed = State.parse(state, ImageFinder(tmp_path))
    queries = [Query(parsed, Question.parse(question)) for question in QUESTIONS.values()]
    pairs = [(query, order) for query in queries for order in option_orders(len(query.question.names), 3)]
    features = ImageFeatures(head.backbone, lasting=True)
    p = (torch.stack(list(head.stream(pairs[3:6], features))).mean(0) / 0.1).softmax(0)
    rows = [head.lay_out(query, features).row(order).ids for query, order in pairs]
    assert parsed.text == '{"context": "é"}'
    assert score["score"] == pytest.approx((p @ torch.arange(4.0)).item(), abs=2e-4)
    assert score["confidence"] == pytest.approx(1 + (p @ p.log()).item() / np.log(4), abs=2e-4)
    assert score["legend"]["2"] == "a lot"
    assert result["usage"] == {"input_tokens": sum(map(len, rows)), "output_tokens": 0, "images": 1}
    spelt = b"".join(np.int64(len(ids)).tobytes() + ids.astype(np.int32).tobytes() for ids in rows)
    assert json.loads(json.dumps(result))["provenance"]["input_ids_sha256"] == hashlib.sha256(spelt).hexdigest()
    together = head.predict_batch([("text", {"q": SCORE}), (state, QUESTIONS)], 3, temperature={"score": 0.1})
    assert together[1]["answers"]["b"]["probabilities"] == pytest.approx(score["probabilities"], abs=2e-4)


def test_one_option_a_hundred_and_no_image(heads):
    many = CHOICE | {"criteria": [f"{number}" for number in range(100)]}
    one, hundred = heads().predict(None, {"one": CHOICE | {"criteria": ["it"]}, "many": many}, 2)["answers"].values()
    assert (one["probabilities"], one["confidence"]) == ({"it": 1.0}, 1.0)
    assert (len(hundred["probabilities"]), hundred["truncated"]["instructions"]) == (100, True)


@pytest.mark.parametrize(
    ("question", "message"),
    [
        (CHOICE | {"type": "pick"}, "choose from choice"),
        (CHOICE | {"criteria": ["a", "a"]}, "two options"),
        (CHOICE | {"criteria": []}, "1 to 255"),
        (CHOICE | {"criteria": list(range(256))}, "1 to 255"),
        (SCORE | {"criteria": {"a": "b"}}, "lowest first"),
        (NOUL | {"criteria": {"yes": "b"}}, "`false` and `true`"),
        ("Why?", "is an object"),
    ],
)
def test_a_bad_question_is_named(question, message, heads):
    with pytest.raises(ActcacheError, match=f"question 'q': .*{message}"):
        heads().predict("", {"q": question})


def test_a_head_shows_no_internals(heads):
    head = heads()
    assert all(hasattr(head, name) for name in dir(head))
    assert not {"tracer", "stream", "lay_out", "tuned"} & set(dir(head))
    for value in (head, head.training, head.settings):
        assert len(repr(value)) < 300 and "\n" not in repr(value)


@pytest.mark.parametrize("option", [{"dtype": "bfloat16"}, {"device": "cuda:7"}, {"backbone": "elsewhere"}])
def test_an_option_that_cannot_change_a_loaded_head_is_refused(option, heads):
    assert load(heads(), dtype="float32", device=str(heads().backbone.device)) is heads()
    with pytest.raises(ActcacheError, match=f"`{next(iter(option))}` cannot apply"):
        load(heads(), **option)
