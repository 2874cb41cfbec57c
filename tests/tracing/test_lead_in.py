"""Multiple-choice records are read where the model answers, and no accuracy is given where it does not."""

import json

import pytest
import torch

import actcache
from tests.checkpoints import QUESTION, reciting
from tests.cli.test_commands import run

RECORDS = [QUESTION | {"prompt": f"{number} {QUESTION['prompt']}"} for number in range(6)]


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    return reciting(tiny("llama"), tmp_path_factory.mktemp("reciting"), "~=*")


def ending(cache, name="0"):
    return cache.tokenizer.decode(cache.select(example_id=name).tokens["token_id"].to_pylist()).rpartition(":")[2]


def test_the_lead_in_is_used_recorded_and_mentioned(folder, tmp_path, capsys):
    cache = actcache.extract(folder, [*RECORDS, {"prompt": "Hello"}], tmp_path)
    assert (cache.info()["settings"]["prefill"], ending(cache), ending(cache, "6")) == ("~=*", "~=*", "")
    assert "lead-in '~=*'" in capsys.readouterr().err
    (row,) = [row for row in actcache.lenses.evaluate("logit", cache).behavior.summary if row["stage"] == 4][:1]
    assert row["metric"] == "accuracy"


def test_capture_and_trace_agree_and_generation_takes_none(folder):
    model, found = actcache.load_model(folder), []
    with model.trace(RECORDS[0]):
        found.append(model.stages[4][0])
    assert torch.allclose(found[0], model.capture(RECORDS).select(example_id="0").states(4), atol=1e-5)
    assert "".join(model.batch.tokens[0]).endswith(":~=*")
    with model.generate(RECORDS[0], max_new_tokens=3) as tracer:
        found.append(tracer.result)
    assert model.replies(found[1]) == ["~=*"]


def test_a_resumed_cache_keeps_its_own_and_a_dry_run_has_not_looked(folder, tmp_path):
    actcache.extract(folder, RECORDS[:2], tmp_path / "cache", prefill="")
    assert ending(actcache.extract(folder, RECORDS, tmp_path / "cache"), "5") == " "
    (tmp_path / "a.jsonl").write_text(json.dumps(QUESTION))
    assert "has not looked" in run("extract", folder, tmp_path / "a.jsonl", "--dry-run").stdout


@pytest.mark.parametrize("text", ["~no*", "~!@#$%^&=+*"])
def test_a_lead_in_that_names_an_option_or_is_long_is_not_used(text, tiny, tmp_path):
    cache = actcache.extract(reciting(tiny("llama"), tmp_path / "model", text), RECORDS, tmp_path / "cache")
    assert cache.info()["settings"]["prefill"] == ""
    result = run("eval", "logit", tmp_path / "cache", "-o", tmp_path / "eval")
    behavior = json.loads((tmp_path / "eval/metrics.json").read_text())["behavior"]
    assert "no accuracy" in result.stdout and repr(behavior["unanswered"]["all"]["token"]) in result.stdout
    assert not any(row["metric"] == "accuracy" for row in behavior["summary"])
    assert set(behavior["milestones"].values()) == {None}


def test_thinking_is_turned_off(tiny, tmp_path):
    folder = reciting(tiny("llama"), tmp_path, "*")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").write_text(template + "{% if enable_thinking is false %}(brief){% endif %}*")
    model = actcache.load_model(folder)
    assert (ending(model.capture(RECORDS)), ending(model.capture(RECORDS, prefill=""))) == ("(brief)*", "*")
