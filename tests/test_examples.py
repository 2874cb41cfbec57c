"""Each example runs, on a tiny model."""

import json
import re
import runpy
from pathlib import Path

import pytest

import actcache
from tests.heads.test_training import QUICK, write_colours
from tests.lenses.template.test_lens import passages
from tests.lenses.template.test_moments import close


@pytest.fixture
def example(capsys, tmp_path, monkeypatch):
    def run(name, *arguments):
        capsys.readouterr()
        runpy.run_path(str(Path(__file__).parent.parent / f"examples/{name}.py"))["main"](*arguments)
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


def test_first_lens(example, tiny, tmp_path):
    last = example("first_lens", tiny("gpt2"), tmp_path).splitlines()[-1]
    stage, plain, tuned = re.fullmatch(r" *(\d+)  (.{20})(.*)", last).groups()
    assert (stage, plain.rstrip()) == ("4", tuned)


def test_patching(example, tiny):
    assert example("answer_patching", tiny("idefics3"), "a.png", 2).count("-logit gap from stage") == 2
    output = example("token_patching", tiny("idefics3"), "b.png", 1)
    assert re.search(r"image: .* at \[0.*last: .*4\].* (\S+) logits by hand, \1 in the sweep", output, re.S)
    assert Path("a.png").exists() and Path("b.png").exists()


def test_caption_maps(example, tiny, images, monkeypatch):
    """The tiny model's words are single letters."""
    monkeypatch.setattr(
        re, "findall", lambda pattern, *given, find=re.findall: ["x"] if pattern == "[a-z]+" else find(pattern, *given)
    )
    assert example("caption_maps", tiny("idefics3"), "maps.png", *images[:2]).count("x: at most") == 2
    assert Path("maps.png").exists()


def test_lenses_and_directions(example, tiny, text_cache):
    actcache.lenses.fit_tuned(text_cache(), "tuned")
    actcache.lenses.fit_template(text_cache(), "template")
    assert example("three_lenses", "tuned", "template", tiny("llama")).count("template lens") == 4
    assert example("steer_and_swap", "template", tiny("llama")).count("; random") == 2


def test_streamed_templates_equal_a_fit_from_a_cache(example, tiny):
    Path("passages.jsonl").write_text("\n".join(map(json.dumps, passages(fewest=30))))
    example("streamed_templates", "passages.jsonl", tiny("llama"), "lens")
    whole = actcache.lenses.fit_template(
        actcache.extract(tiny("llama"), "passages.jsonl", "cache"), shrinkage="ledoit-wolf"
    )
    assert close(actcache.lenses.load("lens").templates(3).vectors, whole.templates(3).vectors, 0.05)


def test_probe(example, loaded):
    actcache.extract(loaded("idefics3"), actcache.data.make_shapes("shapes", 4), "cache", positions="last")
    assert "stage  0: 25% on held-out scenes" in example("probe", "cache")


def test_laya_stages(example, tiny, tmp_path):
    actcache.heads.train(tiny("idefics3"), data := write_colours(tmp_path, 10), "head", **QUICK)
    assert example("laya_stages", "head", data, "a.png", 2).count(":") == 4
