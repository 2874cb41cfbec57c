"""Replies equal transformers' greedy `generate`, and their states a plain forward pass."""

import json
from collections import Counter

import pytest
import torch

import actcache
from actcache import ActcacheError
from actcache.extraction import replies
from actcache.store import writer
from actcache.tracing import decoding
from actcache.tracing.sampling import Sampling
from tests.checkpoints import QUESTION, altered, edit_json
from tests.cli.test_commands import run
from tests.conftest import sentences
from tests.extraction.test_resume import assert_same
from tests.families import TEXT_FAMILIES, UNLISTED_FAMILIES, VISION_FAMILIES
from tests.plain import Plain, relative_error
from tests.test_ranks import finish, torchrun, write_data

QUESTIONS = ["What is it?", "What is it made of, and why?", "What colour?"]


def records_for(family, images):
    if family in VISION_FAMILIES:
        asked = [(0, 0), (0, 1), (0, 2), (2, 0), (2, 1), (3, 1)]
        return [{"image": images[image], "prompt": QUESTIONS[question]} for image, question in asked]
    return [{"text": "Once upon a time. " + question} for question in QUESTIONS] + sentences(4)


def reply_ids(cache):
    made = cache.select(generated=True).tokens.to_pylist()
    return [
        [row["token_id"] for row in made if row["example_id"] == name]
        for name in cache.examples["example_id"].to_pylist()
    ]


@torch.no_grad()
def assert_equals_generate(cache, plain, records, steps):
    """The states are those of `generate`'s own passes; with one step more, it computes the last token's too."""
    for number, (record, ids) in enumerate(zip(records, reply_ids(cache), strict=True)):
        inputs = plain.inputs(record)
        length = inputs["input_ids"].shape[1]
        assert ids == plain.model.generate(**inputs, max_new_tokens=steps, do_sample=False)[0, length:].tolist()
        view = cache.select(example_id=str(number))
        assert view.examples["reply"][0].as_py() == plain.tokenizer.decode(ids, skip_special_tokens=True)
        placeholders = [getattr(plain.model.config, f"{kind}_token_id", None) for kind in ("image", "video")]
        ids = ids[: next((place for place, token in enumerate(ids) if token in placeholders), None)]
        added = torch.tensor([ids], dtype=torch.long)
        inputs = dict(inputs) | {"input_ids": torch.cat([inputs["input_ids"], added], 1)}
        for name in inputs.keys() & {"attention_mask", "token_type_ids", "mm_token_type_ids"}:
            is_one = name == "attention_mask" or plain.model.config.model_type == "paligemma"
            inputs[name] = torch.cat([inputs[name], torch.full_like(added, is_one)], 1)
        states, _ = plain.run(inputs)
        view = view.select(position=range(length + len(ids)))
        stored = torch.stack([view.states(stage) for stage in cache.stages])
        assert relative_error(stored, states[:, view.tokens["position"].to_pylist()]) < 1e-4


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, *VISION_FAMILIES, *UNLISTED_FAMILIES])
def test_every_family(family, loaded, tiny, images, capsys):
    records = records_for(family, images)
    cache = loaded(family).capture(records, generate=15)
    assert_equals_generate(cache, Plain(tiny(family)), records, 15)
    if family not in ("bloom", "mamba", "qwen3_5"):
        assert "one at a time" not in capsys.readouterr().err
        assert any(shape.shares for shape in loaded(family).learnt["checked replies"]) or family == "paligemma2"


@pytest.fixture(scope="module")
def stopping(tiny, tmp_path_factory):
    """A model that ends its replies at many of its tokens, and whose settings ask for a penalty."""
    folder = altered(tiny("llama"), tmp_path_factory.mktemp("stopping"))
    edit_json(folder / "generation_config.json", eos_token_id=list(range(1, 320, 9)), repetition_penalty=5.0)
    return folder


def test_replies_that_end_early(stopping):
    records = sentences(30) + records_for("llama", None)
    cache = actcache.load_model(stopping).capture(records, generate=12)
    plain = Plain(stopping)
    plain.model.generation_config.repetition_penalty = 1.0
    assert_equals_generate(cache, plain, records, 12)
    finished = cache.examples["finished"].to_pylist()
    assert finished == [ids[-1] % 9 == 1 for ids in reply_ids(cache)]
    assert len(set(map(len, reply_ids(cache)))) > 4 and set(finished) == {True, False}
    assert cache.select(last=True).tokens["generated"].to_pylist() == [True] * len(records)


def test_a_reply_stops_at_the_models_limit(loaded, capsys):
    near = loaded("gpt2").capture(["x" * 1022, *(letter * 1012 for letter in "abcdefg")], generate=8, batch_tokens=4096)
    assert list(map(len, reply_ids(near))) == [2] + [8] * 7 and "one at a time" not in capsys.readouterr().err
    cache = loaded("gpt2").capture(["x" * 1020, "a cat"], generate=9, positions="generated")
    assert list(map(len, reply_ids(cache))) == [4, 9] and len(cache) == 13


def test_a_sample_depends_on_the_seed_and_not_on_the_batches(loaded, monkeypatch):
    model = loaded("gemma2")
    records = [{"id": str(n), "text": "Once upon a time" + "!" * (n % 3)} for n in range(9)]
    options = {"generate": 8, "temperature": 1.0, "top_p": 0.9}
    drawn = reply_ids(model.capture(records, **options))
    assert len(set(map(tuple, drawn))) == 9
    assert reply_ids(model.capture(records[::-2], batch_tokens=20, **options)) == drawn[::-2]
    assert reply_ids(model.capture(records, seed=1, **options)) != drawn
    monkeypatch.setattr(replies.Replier, "_decode_checked", lambda *_: [])
    assert reply_ids(model.capture(records, **options)) == drawn


def test_samples_follow_the_distribution():
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().repeat(4000, 1)
    names = list(map(str, range(4000)))
    for sampling, expected in ((Sampling(0.5), [25, 9, 2.25, 0.25]), (Sampling(1.0, top_p=0.7), [5, 3, 0, 0])):
        counts = Counter(sampling.choose(logits, names, step=3).tolist())
        assert [counts[n] / 4000 for n in range(4)] == pytest.approx(
            [each / sum(expected) for each in expected], abs=0.025
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("prefix", [20, 900])
def test_replies_that_see_each_other_are_caught(dtype, prefix, tiny, monkeypatch, capsys):
    model = actcache.load_model(tiny("llama"), dtype=dtype)
    records = ["x" * prefix + question for question in QUESTIONS]
    model.capture(records, generate=6)
    assert all(model.learnt.pop("checked replies").values())
    mask = decoding.dense_mask
    monkeypatch.setattr(decoding, "dense_mask", lambda sees, dtype: mask(torch.ones_like(sees), dtype))
    cache = model.capture(records, generate=6)
    assert "differ from a plain forward pass" in capsys.readouterr().err
    if dtype == "float32":
        assert_equals_generate(cache, Plain(tiny("llama")), [{"text": text} for text in records], 6)


def test_lack_of_memory_shrinks_the_batch(loaded, monkeypatch):
    whole, decode = loaded("llama").capture(sentences(12), generate=5), replies.Replier._decode

    def limited(replier, rows):
        if len(rows) > 3:
            raise torch.OutOfMemoryError
        return decode(replier, rows)

    monkeypatch.setattr(replies.Replier, "_decode", limited)
    assert loaded("llama").capture(sentences(12), generate=5).tokens == whole.tokens


def test_resume_and_ranks(tiny, loaded, tmp_path, monkeypatch):
    data = write_data(tmp_path / "data.jsonl", sentences(20))
    options = {"generate": 6, "temperature": 0.8, "seed": 3}
    whole = actcache.extract(loaded("llama"), data, tmp_path / "whole", **options)
    add, calls = writer.Writer.add, iter(range(2))
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(writer.Writer, "add", lambda *given: add(*given) if next(calls, None) is not None else 1 / 0)
        actcache.extract(loaded("llama"), data, tmp_path / "resumed", batch_tokens=20, **options)
    assert 0 < actcache.open(tmp_path / "resumed").info()["missing"] < 20
    assert_same(actcache.extract(loaded("llama"), data, tmp_path / "resumed", **options), whole)
    with pytest.raises(ActcacheError, match="another generate"):
        actcache.extract(loaded("llama"), data, tmp_path / "resumed", **options | {"seed": 4})
    words = ["--generate", 6, "--temperature", 0.8, "--seed", 3]
    finish(torchrun("-m", "actcache", "extract", tiny("llama"), data, "-o", tmp_path / "ranks", *words))
    assert_same(actcache.open(tmp_path / "ranks"), whole)
    assert "0.8" in run("info", tmp_path / "ranks").output


def test_a_multiple_choice_record_is_asked_as_it_is_written(loaded):
    asked = loaded("llama").capture(QUESTION | {"reply": "mine"}, generate=4)
    assert (
        asked.tokens["token_id"]
        == loaded("llama").capture({"prompt": QUESTION["prompt"]}, generate=4).tokens["token_id"]
    )
    assert not any(asked.select(generated=True).tokens["trainable"].to_pylist())
    assert asked.examples["original_reply"].to_pylist() == ["mine"]


@pytest.mark.parametrize("family", ["llama", "idefics3"])
def test_a_reply_goes_back_into_messages_exactly(family, loaded):
    model = loaded(family)
    questions = [[{"role": "user", "content": question}] for question in QUESTIONS]
    with model.generate([{"messages": each} for each in questions], max_new_tokens=7):
        pass
    chats = [
        [*each, {"role": "assistant", "content": reply}] for each, reply in zip(questions, model.replies(), strict=True)
    ]
    again = model.capture([{"messages": chat} for chat in chats])
    direct = model.capture([{"messages": each} for each in questions], generate=7)
    assert again.tokens == direct.tokens
    assert relative_error(again.states(3), direct.states(3)) < 1e-4


def templated(tiny, folder, template):
    (altered(tiny("llama"), folder) / "chat_template.jinja").write_text(template)
    return actcache.load_model(folder)


def text_of(cache):
    return "".join(cache.table()["token"].to_pylist())


def test_a_reply_as_plain_text_keeps_one_space(tiny, tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}|{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    model = templated(tiny, tmp_path, template)
    for reply in (" Yes", "Yes"):
        chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": reply}]
        assert text_of(model.capture({"messages": chat})) == "user: Why?|assistant: Yes|"


def test_template_arguments_are_applied_and_recorded(tiny, tmp_path):
    model = templated(
        tiny, tmp_path / "model", "{{ messages[0].content }}{{ '!' if enable_thinking is false else '?' }}"
    )
    data = write_data(tmp_path / "data.jsonl", [{"prompt": "Why"}])
    assert (
        run(
            "extract", tmp_path / "model", data, "-o", tmp_path / "cache", "--template", "enable_thinking=false"
        ).exit_code
        == 0
    )
    assert (text_of(actcache.open(tmp_path / "cache")), text_of(model.capture(data))) == ("Why!", "Why?")
    assert json.dumps({"enable_thinking": False}) in run("info", tmp_path / "cache").output
    assert text_of(model.capture(QUESTION, template={"enable_thinking": True})).endswith("yes? ")
    with pytest.raises(ActcacheError, match="another template arguments"):
        actcache.extract(model, data, tmp_path / "cache")
    with pytest.raises(ActcacheError, match="did you mean 'enable_thinking'"):
        model.capture(data, template={"enable_thinkin": False})


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}, {}, "nothing to"),
        ({"w": "cat", "t": "a"}, {}, "passage"),
        ("a", {"generate": True}, "most tokens"),
        ("a", {"generate": 0}, "at least 1"),
        ("a", {"seed": 1}, "temperature"),
        ("a", {"generate": None, "temperature": 1}, "no reply to sample"),
    ],
)
def test_what_cannot_be_generated_is_refused(record, options, message, loaded):
    with pytest.raises(ActcacheError, match=message):
        loaded("llama").capture(record, **{"generate": 3} | options)
