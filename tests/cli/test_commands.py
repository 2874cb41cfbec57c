import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

import actcache
from actcache.cli import main


def run(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def run_without(modules, *words):
    """In a process where importing any of the modules fails."""
    program = f"import sys; sys.modules.update(dict.fromkeys({modules})); from actcache.cli import main; main()"
    return subprocess.run([sys.executable, "-c", program, *map(str, words)], capture_output=True, text=True)


def test_the_demo_chains_the_commands_and_repeats_no_finished_step(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["actcache.cli.demo"], "MODEL", tiny("idefics3"))
    for repeats in (0, 3):
        result = run("demo", tmp_path, "--scenes", 4)
        assert result.exit_code == 0
        commands = [line.split()[2] for line in result.stdout.splitlines() if line.startswith("$ actcache")]
        assert (commands, result.stdout.count("done already")) == (["data", "extract", "fit", "eval"], repeats)
    stages = json.loads((tmp_path / "eval/metrics.json").read_text())["stages"]
    assert [row["kl"] < row["logit_lens_kl"] for row in stages] == [True] * 4
    assert "48 in 4 groups" in run("info", tmp_path / "cache").stdout
    assert "is sound" in run("verify", tmp_path / "cache").stdout


def test_fit_and_eval_need_neither_transformers_nor_nnsight(text_cache, tmp_path):
    cache, banned = text_cache().folder.path, ["transformers", "nnsight"]
    fit = run_without(banned, "fit", "tuned", cache, "-o", tmp_path / "lens", "--where", "topic=a,b")
    assert fit.returncode == 0, fit.stderr
    score = run_without(banned, "eval", tmp_path / "lens", cache, "-o", tmp_path, "--where", "topic=c")
    assert "of 40 groups, leaving out" in score.stdout, score.stderr


def test_help_info_and_bad_data_need_no_torch(text_cache, tmp_path):
    assert "Example" in run_without(["torch", "numpy", "pyarrow"], "--help").stdout
    assert json.loads(run_without(["torch"], "info", text_cache().folder.path, "--json").stdout)["examples"] == 120
    (tmp_path / "a.jsonl").write_text("{")
    result = run_without(["torch"], "extract", "any/model", tmp_path / "a.jsonl", "-o", tmp_path / "cache")
    assert "a.jsonl, line 1: it is not valid JSON" in result.stderr


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ('{"prompt": "a", "image": "gone.png"}', [], "a.jsonl, line 1: image"),
        ('{"text": "a"}\nnonsense', [], "a.jsonl, line 2: it is not valid JSON"),
        ("", [], "a.jsonl is empty"),
        ('{"text": "a"}', ["--stages", "5"], "stage 5 does not exist"),
        ('{"text": "a"}', ["unknown"], "cannot load model"),
    ],
)
def test_bad_input_gets_one_line(content, options, message, tiny, tmp_path):
    (tmp_path / "a.jsonl").write_text(content)
    model, options = (tmp_path / "no/model", []) if options == ["unknown"] else (tiny("llama"), options)
    result = run("extract", model, tmp_path / "a.jsonl", "-o", tmp_path / "cache", *options)
    (line,) = [line for line in result.stderr.splitlines() if line]
    assert (result.exit_code, message in line) == (1, True)


def test_a_dry_run_shows_users_text_as_text(tiny, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "[/b]\x1b"}))
    shown = run("extract", tiny("llama"), tmp_path / "a.jsonl", "--dry-run").stdout
    assert r"'[' '/' 'b' ']' '\x1b'" in shown
    assert "on disk" in shown


def test_eval_reports_the_last_position_apart_where_attention_is_not_causal(loaded, images, text_cache, tmp_path):
    actcache.extract(loaded("paligemma2"), [{"image": images[0], "prompt": "Why?"}], tmp_path / "cache")
    assert "not causal" in run("info", tmp_path / "cache").stdout
    assert "The last position alone" in run("eval", "logit", tmp_path / "cache", "-o", tmp_path / "a").stdout
    assert "last position" not in run("eval", "logit", text_cache().folder.path, "-o", tmp_path / "b").stdout
    assert "--overwrite" in run("eval", "logit", tmp_path / "cache", "-o", tmp_path / "a").stderr
