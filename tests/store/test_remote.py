"""Caches, lenses and heads on a real S3 server, and on a stand-in for the Hub, both on loopback."""

import json
import logging
import os
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager

import flask
import pytest
import s3fs
import torch
from moto.server import create_backend_app
from werkzeug.serving import make_server

import actcache
from actcache import ActcacheError
from actcache.runtime.scratch import ByteStore
from actcache.store import arrays
from tests.cli.test_commands import run
from tests.conftest import sentences
from tests.heads.conftest import QUESTIONS
from tests.heads.test_training import QUICK, write_colours
from tests.test_ranks import dying, finish, torchrun, two_nodes, write_data

SECRET = "not-a-real-secret-0123456789"


@contextmanager
def serving(app):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()


class Bucket:
    """moto, with a count of downloads, and with every `flaky`-th request answered by a 5xx."""

    def __init__(self):
        self.app, self.downloads, self.requests, self.flaky = create_backend_app("s3"), Counter(), 0, None

    def __call__(self, environ, start_response):
        self.requests += 1
        if self.flaky and self.requests % self.flaky == 0:
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(("500 Internal Server Error", "503 Slow Down")[self.requests // self.flaky % 2], [])
            return [b""]
        self.downloads[environ["PATH_INFO"]] += environ["REQUEST_METHOD"] == "GET"
        return self.app(environ, start_response)


@pytest.fixture(scope="module")
def bucket():
    with serving(bucket := Bucket()) as url, pytest.MonkeyPatch.context() as patch:
        settings = {
            "ENDPOINT_URL": url,
            "ACCESS_KEY_ID": "test",
            "SECRET_ACCESS_KEY": SECRET,
            "EC2_METADATA_DISABLED": "true",
        }
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        patch.setenv("NO_PROXY", "127.0.0.1")
        s3fs.S3FileSystem(skip_instance_cache=True).mkdir("bucket")
        yield bucket


def test_two_nodes_extract_to_s3_and_resume_after_a_kill(bucket, tiny, loaded, tmp_path):
    data = write_data(tmp_path / "data.jsonl", sentences(24))
    command = ["extract", tiny("llama"), data, "-o", "s3://bucket/nodes", "--dtype", "float32", "--stages", 2]
    finish(torchrun("--no-python", sys.executable, "-c", dying(2), *command, "--batch-tokens", 1), succeeds=False)
    assert actcache.open("s3://bucket/nodes").info()["missing"]
    launches = [torchrun("-m", "actcache", *command, nodes=node, each=1) for node in two_nodes()]
    assert SECRET not in "".join(map(finish, launches))
    cache = actcache.open("s3://bucket/nodes")
    assert actcache.verify("s3://bucket/nodes")[1:] == ([], 0)
    assert torch.allclose(cache.states(2), loaded("llama").capture(sentences(24)).states(2), atol=1e-4)


def test_fits_fetch_each_chunk_once_and_survive_5xx(bucket, loaded, monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_ROWS", 1024)
    monkeypatch.setattr(bucket, "flaky", 40)
    cache = actcache.extract(loaded("llama"), sentences(120), "s3://bucket/cache", stages=[1])
    lens = actcache.lenses.fit_tuned("s3://bucket/cache", "s3://bucket/tuned")
    actcache.lenses.fit_template("s3://bucket/cache", "s3://bucket/words")
    scores = [
        actcache.lenses.evaluate(f"s3://bucket/{name}", cache, f"s3://bucket/eval-{name}")
        for name in ("tuned", "words")
    ]
    assert scores[0].stages == actcache.lenses.evaluate(lens, cache).stages
    fetched = [count for path, count in bucket.downloads.items() if "/cache/" in path and "/stage/c." in path]
    assert (len(fetched) >= 6, set(fetched), bucket.requests > 80) == (True, {1}, True)
    fs = cache.folder.fs
    assert not [path for path in fs.find("bucket") if SECRET.encode() in fs.cat_file(path) or ".actcache" in path]


def test_a_head_lives_on_s3(bucket, tiny, tmp_path):
    head = actcache.heads.train(tiny("idefics3"), write_colours(tmp_path, 10), "s3://bucket/head", **QUICK)
    again = actcache.heads.load("s3://bucket/head", dtype="float32")
    assert again.predict("a", QUESTIONS)["answers"] == head.predict("a", QUESTIONS)["answers"]


def test_copy_moves_only_the_stages_asked_for(bucket, text_cache, tmp_path):
    actcache.copy(text_cache().folder.path, "s3://bucket/whole")
    bucket.downloads.clear()
    assert "unembedding" in run("copy", "s3://bucket/whole", tmp_path, "--stages", 2).stdout
    assert {path.split("/c.")[1][0] for path, count in bucket.downloads.items() if count and "/c." in path} == {
        "2",
        "4",
    }
    assert torch.equal(actcache.open(tmp_path).states(2), text_cache().states(2))


@pytest.mark.usefixtures("bucket")
def test_errors_are_one_line_and_hold_no_credential():
    for url in (
        f"s3://key:{SECRET}/x@bucket/a",
        f"s3://bucket/a?X-Amz-Signature={SECRET}",
        "s3://no-such-bucket/a",
        "s3://bad name/a",
    ):
        result = run("info", url)
        assert (result.exit_code, result.stderr.count("\n"), SECRET in result.stderr) == (1, 1, False)


def test_the_byte_store_never_returns_what_was_overwritten():
    ring, generator = ByteStore(file_bytes=100), torch.Generator().manual_seed(0)
    contents = {
        str(n): bytes([n]) * size for n, size in enumerate(torch.randint(1, 60, (200,), generator=generator).tolist())
    }
    for key, content in contents.items():
        ring.put(key, content)
        assert ring.get(key) == content
        assert all(ring.get(other) in (None, expected) for other, expected in contents.items())


def test_a_cache_and_a_lens_open_by_hf_url(text_cache, tmp_path):
    actcache.lenses.fit_tuned(
        actcache.copy(text_cache().folder.path, tmp_path / "cache"), tmp_path / "lens", stages=[2]
    )
    hub = flask.Flask("hub")

    def entry(path):
        kind = "directory" if path.is_dir() else "file"
        return {"type": kind, "path": path.relative_to(tmp_path).as_posix(), "size": path.stat().st_size, "oid": "0"}

    @hub.get("/api/datasets/me/it/tree/main", defaults={"path": ""})
    @hub.get("/api/datasets/me/it/tree/main/<path:path>")
    def tree(path):
        missing = "", 404, {"X-Error-Code": "EntryNotFound"}
        return list(map(entry, (tmp_path / path).iterdir())) if (tmp_path / path).is_dir() else missing

    @hub.post("/api/datasets/me/it/paths-info/main")
    def paths():
        return [entry(tmp_path / path) for path in flask.request.form.getlist("paths") if (tmp_path / path).exists()]

    hub.add_url_rule("/api/datasets/me/it", "info", lambda: {"id": "me/it"})
    hub.add_url_rule(
        "/datasets/me/it/resolve/main/<path:path>", "file", lambda path: flask.send_from_directory(tmp_path, path)
    )
    with serving(hub) as url:
        command = ["eval", "hf://datasets/me/it/lens", "hf://datasets/me/it/cache", "-o", tmp_path / "eval"]
        environment = os.environ | {"HF_ENDPOINT": url, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "NO_PROXY": "127.0.0.1"}
        subprocess.run([sys.executable, "-m", "actcache", *command], env=environment, check=True)
    expected = actcache.lenses.evaluate(tmp_path / "lens", tmp_path / "cache").stages
    assert json.loads((tmp_path / "eval/metrics.json").read_text())["stages"] == [
        pytest.approx(row) for row in expected
    ]
    with pytest.raises(ActcacheError, match="same folder"):
        actcache.copy(tmp_path / "cache", tmp_path / "cache", overwrite=True)
