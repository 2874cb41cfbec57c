"""Heads that actcache 0.1.0 saved, and trainings that it left unfinished."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from actcache import ActcacheError
from actcache.heads import calibrate, evaluate, load, train
from actcache.heads.fitted import Training
from actcache.heads.loop import Run
from actcache.heads.settings import TrainSettings
from actcache.runtime.hashes import digest, digest_json
from tests.conftest import questions_in
from tests.heads.conftest import NOUL
from tests.heads.test_training import QUICK, same_weights

FIXTURES = Path(__file__).parent.parent / "fixtures/v1"
LOADING = {"backbone": FIXTURES / "backbone", "dtype": "float32"}


def texts(start, stop, **more):
    """The stored head was made from the texts 0 to 59, and kept six of them for testing."""
    return [{"state_text": f"text {n}", "question": NOUL, "label": n % 2} | more for n in range(start, stop)]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIXTURES / "head", tmp_path / "head")


@pytest.mark.parametrize("regrouped", [{}, {"group": "a new name"}])
def test_evaluation_leaves_out_what_it_was_trained_on(regrouped, stored, tmp_path):
    result = evaluate(stored, texts(0, 70, **regrouped), tmp_path / "report", **LOADING)
    assert (result["questions"], result["questions_left_out"]) == (6 + 10, 54)
    assert contents(stored) == contents(FIXTURES / "head")


def test_it_is_calibrated_twice_and_forgets_nothing(stored):
    first = calibrate(stored, texts(0, 100), **LOADING)
    assert (first["questions"], first["questions_left_out"]) == (6 + 40, 54)
    second = calibrate(stored, texts(100, 140), overwrite=True, **LOADING)
    assert load(stored, **LOADING).training.temperatures == second["temperatures"]
    assert second["temperatures"]["noul"] != 1
    assert evaluate(stored, texts(0, 147), **LOADING)["questions"] == 7
    assert contents(FIXTURES / "head").items() <= contents(stored).items()


def test_saved_again_it_has_format_2_and_still_knows_its_data(stored, tmp_path):
    load(stored, **LOADING).save(tmp_path / "again")
    assert json.loads((tmp_path / "again/head.json").read_text())["format_version"] == 2
    assert evaluate(tmp_path / "again", texts(0, 60), **LOADING) == evaluate(stored, texts(0, 60), **LOADING)


def test_a_question_about_nothing_is_known_under_any_group(tmp_path):
    fields = {"temperatures": {}, "summary": {}, "calibrated_on": [], "test_groups": ["tested"]}
    training = Training.from_json(fields | {"seen": ["trained", digest(b"Is it?")]}, version=1)
    records = [{"state": {}, "question": NOUL, "label": 1, "group": group} for group in ("trained", "new", "tested")]
    assert [query.group for query in training.unseen(questions_in(records, tmp_path))] == ["tested"]


@pytest.fixture
def interrupt(tiny, tmp_path, monkeypatch):
    """Leaves in `tmp_path / "out"` what 0.1.0 left when it was stopped in the third step."""

    def leave_unfinished(records, **options):
        step = Run._step
        runs = []

        def stopping(run, number, pairs):
            runs.append(run)
            if number == 3:
                raise KeyboardInterrupt
            return step(run, number, pairs)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Run, "_step", stopping)
            train(tiny("llama"), records, tmp_path / "new", **QUICK, **options)
        head = runs[0].head
        source = {"id": head.source["id"], "revision": None, "weights": head.source["unordered_weights"]}
        settings = asdict(TrainSettings(steps=4, batch=4, validate_every=2))
        del settings["split_by_group"]
        data = [["", q.state.text, q.question, q.group, q.target] for q in questions_in(records, tmp_path)]
        job = digest_json([source, {}, asdict(head.settings), settings, [data]])
        (tmp_path / "out/unfinished").mkdir(parents=True)
        (checkpoint,) = (tmp_path / "new").rglob("checkpoint.safetensors")
        checkpoint.rename(tmp_path / f"out/unfinished/{job}.safetensors")
        return tmp_path / "out"

    return leave_unfinished


def steps_taken(monkeypatch):
    taken = []
    step = Run._step
    monkeypatch.setattr(Run, "_step", lambda run, number, pairs: taken.append(number) or step(run, number, pairs))
    return taken


@pytest.mark.parametrize("notes", [[], ["notes.txt"]])
def test_an_unfinished_training_goes_on(notes, interrupt, tiny, monkeypatch):
    out = interrupt(texts(0, 20))
    for name in notes:
        (out / "unfinished" / name).write_text("mine")
    whole = train(tiny("llama"), texts(0, 20), **QUICK)
    taken = steps_taken(monkeypatch)
    assert same_weights(train(tiny("llama"), texts(0, 20), out, **QUICK), whole)
    assert taken == [3, 4]
    assert [path.name for path in out.glob("unfinished/*")] == notes


def test_one_with_other_options_is_refused_and_never_removed(interrupt, tiny):
    out = interrupt(texts(0, 20))
    before = contents(out)
    with pytest.raises(ActcacheError, match=r"0\.1\.0 began with other data or options.*overwrite=True"):
        train(tiny("llama"), texts(0, 20), out, seed=1, **QUICK)
    assert contents(out) == before
    assert len(train(tiny("llama"), texts(0, 20), out, seed=1, overwrite=True, **QUICK).history) == 4
    assert before.items() < contents(out).items()


def test_one_that_had_a_text_on_two_sides_goes_on_only_if_that_is_asked_for(interrupt, tiny, monkeypatch):
    records = [
        {"state_text": f"text {n % 10}", "question": NOUL | {"instructions": f"{n}?"}, "label": 1, "group": n}
        for n in range(20)
    ]
    out = interrupt(records, split_by_group=True)
    with pytest.raises(ActcacheError, match="on another split, which split_by_group=True may give again"):
        train(tiny("llama"), records, out, **QUICK)
    taken = steps_taken(monkeypatch)
    train(tiny("llama"), records, out, split_by_group=True, **QUICK)
    assert taken == [3, 4]
