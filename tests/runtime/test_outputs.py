"""No command touches what it does not own, and an old result stays until the new one is whole."""

import errno
import itertools
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch

import actcache
from actcache import ActcacheError
from actcache.lenses import fit_template, fit_tuned
from actcache.runtime.folders import Folder
from tests.cli.test_commands import run
from tests.conftest import sentences

NOUL = {"type": "noul", "instructions": "Is it?"}
# Each command, with IN for the folder of inputs and OUT for the output's.
COMMANDS = [
    "extract MODEL IN/texts.jsonl -o OUT",
    "copy IN/cache OUT",
    "fit tuned IN/cache -o OUT --stages 2 --steps 1",
    "fit template IN/cache -o OUT --stages 2",
    "eval IN/lens IN/cache -o OUT",
    "export IN/lens --format vlm-mcqa -o OUT",
    "show IN/lens IN/cache -o OUT/page.html",
    "laya train MODEL IN/questions.jsonl -o OUT --steps 1",
    "laya eval IN/head IN/questions.jsonl -o OUT",
    "data shapes OUT --scenes 1",
    "data variants IN/items.jsonl -o OUT/variants.jsonl",
    "words vocab -o OUT --top 5",
    "words mine IN/texts.jsonl IN/words.txt -o OUT/passages.jsonl --per-word 2",
]


class Killed(BaseException):
    """Skips every clean-up that catches Exception, as a kill does."""


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def inputs(tiny, text_cache, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    files = {
        "texts": sentences(30, longest=40),
        "questions": [{"state_text": str(n), "question": NOUL, "label": n % 2} for n in range(5)],
        "items": [{"question": "Why?", "options": ["a", "b"], "answer": "a"}],
    }
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "words.txt").write_text("cat\ndog")
    fit_tuned(actcache.copy(text_cache().folder.path, folder / "cache"), folder / "lens", stages=[2])
    actcache.heads.train(tiny("llama"), folder / "questions.jsonl", folder / "head", steps=1)
    return folder


@pytest.mark.parametrize("command", COMMANDS)
def test_no_command_changes_a_file_that_it_does_not_own(command, inputs, tiny, tmp_path):
    def attempt(out):
        places = {"MODEL": tiny("llama"), "IN": inputs, "OUT": out}
        words = (word.partition("/") for word in command.split())
        return run(*(f"{places.get(first, first)}{slash}{rest}" for first, slash, rest in words), "--overwrite")

    before, rng = contents(inputs), random.Random(command)
    assert attempt(tmp_path / "clean").exit_code == 0
    own = [name for name in contents(tmp_path / "clean") if name.parts[0] not in ("parts", ".actcache")]
    strays = [Path(name) for name in ("notes.txt", "unfinished/draft.txt", "parts/mine/a.txt")]
    for number, name in enumerate(rng.sample(own, min(len(own), 4))):
        out, mine = tmp_path / str(number), [name, *rng.sample(strays, rng.randint(0, 3))]
        for each in mine:
            (out / each).parent.mkdir(parents=True, exist_ok=True)
            (out / each).write_text(rng.choice(["mine", '{"files": ["notes.txt"]}']))
        written = contents(out)
        assert attempt(out).exit_code == (name.name != "README.md") or command.startswith(("extract", "copy"))
        assert written.items() <= contents(out).items()
    for each in strays:
        (tmp_path / "clean" / each).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "clean" / each).write_text("mine")
    assert attempt(tmp_path / "clean").exit_code == 0
    assert [contents(tmp_path / "clean").get(each) for each in strays] == [b"mine"] * 3
    assert contents(inputs) == before


@pytest.mark.parametrize(
    "command",
    [
        "eval lens cache -o lens",
        "eval lens cache -o cache",
        "data variants items.jsonl -o items.jsonl",
        "words mine texts.jsonl words.txt -o texts.jsonl --per-word 2",
        "laya eval head questions.jsonl -o head",
    ],
)
def test_an_input_is_never_an_output(command, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "copy"))
    assert "is an input" in run(*command.split(), "--overwrite").stderr
    assert contents(tmp_path / "copy") == contents(inputs)


def test_a_cache_named_unfinished_survives_a_fit_beside_it(inputs, tmp_path):
    fit_tuned(shutil.copytree(inputs / "cache", tmp_path / "unfinished"), tmp_path, stages=[2])
    assert contents(tmp_path / "unfinished") == contents(inputs / "cache")


@pytest.mark.parametrize("failure", [Killed(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize("kind", ["tuned", "template", "cache"])
def test_an_interrupted_overwrite_leaves_the_old_result_or_the_new(
    kind, failure, text_cache, loaded, tmp_path, monkeypatch
):
    def write(out, seed):
        if kind == "cache":
            return actcache.extract(loaded("llama"), sentences(3, seed), out, stages=[2], overwrite=True)
        fit = fit_tuned if kind == "tuned" else fit_template
        return fit(text_cache(), out, stages=[2], seed=seed, overwrite=True)

    def read(out):
        if kind == "cache":
            return actcache.open(out).states(2).tolist()
        return actcache.lenses.load(out)(torch.ones(32), 2).tolist()

    monkeypatch.setattr("actcache.lenses.tuned.lens.history_files", lambda *_: {"history.jsonl": b""})  # It is slow.
    old, new = (write(tmp_path / name, seed) and read(tmp_path / name) for name, seed in (("old", 1), ("new", 2)))
    outcomes, replace = [], os.replace
    for allowed in itertools.count():
        out, budget = shutil.copytree(tmp_path / "old", tmp_path / str(allowed)), iter(range(allowed))

        def failing(*arguments, budget=budget):
            if next(budget, None) is None:
                raise failure
            replace(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", failing)
            try:
                write(out, 2)
                break
            except (type(failure), ActcacheError):
                pass
        outcomes.append([old, new].index(read(out)))
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}
    assert not (out / ".actcache").exists()


def test_an_interrupted_template_fit_goes_on(text_cache, tmp_path, monkeypatch):
    write, written = Folder.write, []

    def interrupted(folder, name, *rest, **options):
        if name.startswith("templates-"):
            written.append(name[10])
            if len(written) == 3:
                raise KeyboardInterrupt
        write(folder, name, *rest, **options)

    monkeypatch.setattr(Folder, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit_template(text_cache(), tmp_path)
    lens = fit_template(text_cache(), tmp_path)
    assert "".join(written) == "012234"
    assert torch.equal(lens.templates(1).vectors, fit_template(text_cache()).templates(1).vectors)


def test_the_hub_is_never_written_to_file_by_file(text_cache, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ActcacheError, match="hf upload"):
        actcache.copy(text_cache().folder.path, "hf://datasets/me/it")
