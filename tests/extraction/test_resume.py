"""After any interruption, the same command ends with each example exactly once."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

import actcache
from actcache import ActcacheError
from actcache.extraction import filling
from actcache.runtime.folders import Folder
from actcache.store import writer
from actcache.tracing.runner import Runner
from tests.conftest import sentences
from tests.plain import relative_error

RECORDS = [record | {"id": f"r{number}"} for number, record in enumerate(sentences(12))]
# The command line, committing a part after every batch.
EAGER = "import actcache.store.writer as w, actcache.cli as c; w.MAX_PART_EXAMPLES = 1; c.main()"


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(writer, "MAX_PART_EXAMPLES", 1)


@pytest.fixture(scope="module")
def whole(loaded, tmp_path_factory):
    return actcache.extract(loaded("llama"), RECORDS, tmp_path_factory.mktemp("whole"))


def assert_same(cache, expected):
    assert cache.tokens == expected.tokens
    assert cache.examples == expected.examples
    assert all(relative_error(cache.states(stage), expected.states(stage)) < 1e-4 for stage in expected.stages)
    assert actcache.verify(cache.folder.path)[1:] == ([], 0)


def stored_rows(cache):
    return sum(part.rows for part in cache.contents.parts)


class Killed(BaseException):
    """Skips every clean-up that catches Exception, as a kill does."""


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("failure", [Killed(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_crash_at_every_single_write(failure, loaded, whole, tmp_path, monkeypatch):
    write, model = Folder.write, loaded("llama")
    for allowed in itertools.count():
        budget = iter(range(allowed))

        def failing(*arguments, budget=budget, **options):
            if next(budget, None) is None:
                raise failure
            write(*arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(Folder, "write", failing)
            try:
                actcache.extract(model, RECORDS, tmp_path / str(allowed), batch_tokens=256)
                break
            except (type(failure), ActcacheError):
                pass
        cache = actcache.extract(model, RECORDS, tmp_path / str(allowed), batch_tokens=100)
        assert_same(cache, whole)
        assert stored_rows(cache) == len(whole)
    assert allowed > 20


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_real_signal(stop, tiny, loaded, tmp_path, capsys):
    records, data, out = sentences(600), tmp_path / "data.jsonl", tmp_path / "cache"
    data.write_text("".join(json.dumps(record) + "\n" for record in records))
    command = ["extract", tiny("llama"), data, "-o", out, "--batch-tokens", "1", "--dtype", "float32"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", EAGER, *command],
        stderr=subprocess.PIPE,
        text=True,
        env=environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as run:
        while run.poll() is None and len(list(out.glob("parts/*/zarr.json"))) < 12:
            time.sleep(0.01)
        run.send_signal(stop)
        assert "Traceback" not in run.stderr.read()
    assert run.returncode == (-stop if stop == signal.SIGKILL else 128 + stop)
    assert stop == signal.SIGKILL or not list(tmp_path.glob("actcache-*"))
    actcache.lenses.fit_tuned(out, stages=[3], steps=1)
    assert "is unfinished" in capsys.readouterr().err
    cache = actcache.extract(loaded("llama"), data, out)
    assert_same(cache, actcache.extract(loaded("llama"), data, tmp_path / "whole"))
    assert stored_rows(cache) == len(cache)


def test_ctrl_c_keeps_every_finished_batch(loaded, tmp_path, monkeypatch):
    run = Runner.run

    def interrupted(*arguments):
        yield from itertools.islice(run(*arguments), 5)
        raise KeyboardInterrupt

    monkeypatch.setattr(Runner, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        actcache.extract(loaded("llama"), RECORDS, tmp_path, batch_tokens=1)
    assert actcache.open(tmp_path).info()["missing"] == len(RECORDS) - 5


def test_new_rows_are_appended_and_read_in_the_new_order(loaded, whole, tmp_path):
    actcache.extract(loaded("llama"), RECORDS[::-2], tmp_path)
    cache = actcache.extract(loaded("llama"), RECORDS, tmp_path)
    assert_same(cache, whole)
    assert stored_rows(cache) == len(whole)


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        ([RECORDS[0] | {"text": "other"}, *RECORDS[1:]], {}, "row 1: example 'r0' has changed"),
        ([RECORDS[0] | {"label": 1}, *RECORDS[1:]], {}, "row 1: example 'r0' has changed"),
        (RECORDS[1:], {}, "example 'r0' is gone"),
        (RECORDS, {"positions": "last"}, r"another positions \('text' there, 'last' here\)"),
        (RECORDS, {"stages": [1]}, "another stages"),
        (RECORDS, {"prefill": "So"}, "another prefill"),
        (RECORDS, {"dtype": "bfloat16"}, "another dtype"),
        (RECORDS, {"seed": 1}, "another model .* with other weights"),
    ],
)
def test_a_change_is_refused_by_name(records, options, message, tiny, whole, tmp_path):
    shutil.copytree(whole.folder.path, tmp_path, dirs_exist_ok=True)
    options = {"dtype": "float32"} | options
    model = tiny("llama", options.pop("seed", 0))
    with pytest.raises(ActcacheError, match=message):
        actcache.extract(model, records, tmp_path, **options)
    assert_same(actcache.open(tmp_path), whole)
    assert len(actcache.extract(model, records, tmp_path, overwrite=True, **options).examples) == len(records)


def test_a_changed_image_is_refused_and_a_moved_one_is_not(loaded, images, tmp_path):
    model, moved = loaded("idefics3"), shutil.copy(images[0], tmp_path / "moved.png")
    actcache.extract(model, [{"prompt": "a", "image": images[0]}], tmp_path / "cache")
    assert len(actcache.extract(model, [{"prompt": "a", "image": moved}], tmp_path / "cache").contents.parts) == 1
    shutil.copy(images[1], moved)
    with pytest.raises(ActcacheError, match="example '0' has changed"):
        actcache.extract(model, [{"prompt": "a", "image": moved}], tmp_path / "cache")


def overtaken(monkeypatch, second_run):
    """Let a second run start and finish just as the first begins to trace."""
    trace = filling._trace

    def first(*arguments):
        monkeypatch.setattr(filling, "_trace", trace)
        second_run()
        trace(*arguments)

    monkeypatch.setattr(filling, "_trace", first)


def test_two_runs_at_once_count_each_example_once(loaded, whole, tmp_path, monkeypatch):
    overtaken(monkeypatch, lambda: actcache.extract(loaded("llama"), RECORDS, tmp_path))
    cache = actcache.extract(loaded("llama"), RECORDS, tmp_path)
    assert stored_rows(cache) == 2 * len(whole)
    assert_same(cache, whole)


def test_two_runs_on_different_data_never_mix(loaded, whole, tmp_path, monkeypatch):
    overtaken(monkeypatch, lambda: actcache.extract(loaded("llama"), RECORDS, tmp_path))
    with pytest.raises(ActcacheError, match="another run"):
        actcache.extract(loaded("llama"), [record | {"text": "other"} for record in RECORDS], tmp_path)
    assert_same(actcache.open(tmp_path), whole)
    assert_same(actcache.extract(loaded("llama"), RECORDS, tmp_path), whole)
