"""A failing disk, a signal or one bad row loses no finished work."""

import errno
import json
import os
import shutil
import sqlite3
import tempfile
from pathlib import Path

import pytest
import torch
from fsspec.implementations.local import LocalFileSystem

import actcache
from actcache import ActcacheError
from actcache.store import writer
from tests.cli.test_commands import run
from tests.conftest import sentences


@pytest.fixture
def cache(text_cache, tmp_path):
    return shutil.copytree(text_cache().folder.path, tmp_path / "cache")


def test_a_failure_to_look_is_not_taken_for_absence(cache, monkeypatch):
    info, before = LocalFileSystem.info, sorted(cache.rglob("*"))

    def stale(fs, path, **options):
        if Path(path).match("parts/*/zarr.json"):
            raise OSError(errno.ESTALE, "Stale file handle")
        return info(fs, path, **options)

    monkeypatch.setattr(LocalFileSystem, "info", stale)
    with pytest.raises(ActcacheError, match="Stale"):
        actcache.verify(cache, repair=True)
    assert sorted(cache.rglob("*")) == before


def test_repair_sets_parts_aside_and_says_which(cache):
    (record,) = cache.glob("parts/*/zarr.json")
    record.unlink()
    assert f"parts/{record.parent.name} aside" in run("verify", cache, "--repair").stderr
    assert len(list(cache.glob("set-aside/*/parts/*/stage/c.*"))) > 1


@pytest.mark.parametrize("replaces", [False, True])
def test_an_interrupted_overwrite_goes_on(replaces, loaded, cache, monkeypatch):
    model, traced = loaded("llama"), []
    out = cache if replaces else cache.with_name("new")
    model.capture("a")  # A first capture also proves that the model is causal.

    def count(*_):
        traced.append(1)
        if len(traced) == 8:
            raise KeyboardInterrupt

    monkeypatch.setattr(writer, "MAX_PART_EXAMPLES", 1)
    with model.module.get_decoder().layers[0].register_forward_pre_hook(count):
        with pytest.raises(KeyboardInterrupt):
            actcache.extract(model, sentences(12, 5), out, overwrite=True, batch_tokens=1)
        assert not replaces or len(actcache.open(out).examples) == 120
        assert len(actcache.extract(model, sentences(12, 5), out, overwrite=True, batch_tokens=1).examples) == 12
    assert len(traced) <= 14 and len(list(out.glob("parts/*/stage"))) == 12


def test_a_part_is_on_the_disk_before_its_commit_record(loaded, tmp_path, monkeypatch):
    synced, fsync = [], os.fsync

    def noting(descriptor):
        if not list(tmp_path.glob("parts/*/zarr.json")):
            synced.append(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    actcache.extract(loaded("llama"), sentences(3), tmp_path)
    assert {path.stat().st_ino for path in tmp_path.glob("parts/*/**/*")} <= set(synced)


def test_skip_bad_records_what_the_model_cannot_take(tiny):
    model = actcache.load_model(tiny("llama"), dtype="float32")
    tokenizer = model.checkpoint.encoder.tokenizer
    model.module.get_input_embeddings().weight[tokenizer.encode("~", False).ids] = torch.inf

    def scarce(_, arguments):
        if arguments[0].shape[:2].numel() > 150:
            raise torch.OutOfMemoryError

    texts = ["one long opening, then fine", "one long opening, then ~", "x" * 200, "also fine"]
    with model.module.get_decoder().layers[1].register_forward_pre_hook(scarce):
        cache = model.capture(texts, skip_bad=True)
    assert cache.examples["text"].to_pylist() == [texts[0], texts[3]]
    assert "not finite" in cache.skipped[0] and "do not fit" in cache.skipped[1]


def test_skip_bad_records_a_token_beyond_the_embeddings(tiny, tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(shutil.copytree(tiny("llama"), tmp_path / "model"))
    tokenizer.add_tokens([f"new{number}x" for number in range(99)])
    tokenizer.save_pretrained(tmp_path / "model")
    cache = actcache.extract(tmp_path / "model", ["a cat", "a new98x"], tmp_path / "cache", skip_bad=True)
    assert (len(cache.examples), "'new98x'" in cache.skipped[0]) == (1, True)


def test_a_full_scratch_folder_is_named(loaded, monkeypatch):
    connect = sqlite3.connect

    def small(path):
        (connection := connect(path)).execute("PRAGMA max_page_count = 8")
        return connection

    monkeypatch.setattr(sqlite3, "connect", small)
    with pytest.raises(ActcacheError, match=f"{tempfile.gettempdir()}.*TMPDIR"):
        loaded("llama").capture(sentences(900), skip_bad=True)


def test_an_empty_header_has_a_remedy_that_works(loaded, cache):
    (cache / "zarr.json").write_bytes(b"")
    assert "--overwrite" in run("verify", cache, "--repair").stderr
    assert len(actcache.extract(loaded("llama"), sentences(2), cache, overwrite=True).examples) == 2


def test_a_huge_prompt_is_refused_without_being_tokenised(loaded):
    with pytest.raises(ActcacheError, match="it is over 1,024 tokens"):
        loaded("llama").capture({"prompt": "a cat " * 400_000})


def test_no_control_character_or_huge_cell_reaches_the_terminal(tiny, tmp_path):
    evil = "\x1b[2J"
    choice = {"prompt": "A. x\nB. y", "labels": ["A", "B"], "correct_index": 0, "label_scheme": evil}
    rows = [choice | {"id": evil}, {"prompt": "a", "image": evil + "QUJD" * 50_000}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "topics.txt").write_text(f"big {evil}cat")
    (tmp_path / "words.txt").write_text("cat")
    commands = [
        ["extract", tiny("llama"), tmp_path / "a.jsonl", "-o", tmp_path / "cache"],
        ["extract", tiny("llama"), tmp_path / "a.jsonl", "-o", tmp_path / "cache", "--skip-bad"],
        ["info", tmp_path / "cache"],
        ["eval", "logit", tmp_path / "cache", "-o", tmp_path / "eval"],
        ["show", "logit", tmp_path / "cache", "--last", 2, "-o", tmp_path / "a.svg"],
        ["words", "coverage", tmp_path / "words.txt", tmp_path / "topics.txt"],
    ]
    for command in commands:
        output = run(*command).output
        assert "\x1b" not in output and len(output) < 4000, command
    assert "\x1b" not in (tmp_path / "a.svg").read_text()
