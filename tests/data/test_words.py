import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from actcache import ActcacheError, words
from actcache.data.words import endpoint
from tests.cli.test_commands import run
from tests.conftest import sentences


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_vocabulary_keeps_ceiling_phrases_apart(tiny, tmp_path):
    (tmp_path / "extra.txt").write_text("\ufeffEquestrian\r\n\r\nthe\r\n")
    words.make_vocabulary(
        tmp_path, top=50, extra=tmp_path / "extra.txt", ceiling=["Horse  Racing", "the"], tokenizer=tiny("gpt2")
    )
    rows = lines(tmp_path / "vocab.jsonl")
    assert [(row["w"], row["tokens"]) for row in rows[::50]] == [("the", 4), ("equestrian", 11)]
    assert words.read_words(tmp_path / "ceiling_vocab.jsonl") == {"horse racing": True}
    assert words.coverage(tmp_path, ["The Equestrian", "horse racing"]) == [
        ("the equestrian", [], True),
        ("horse racing", ["horse", "racing"], False),
    ]
    assert "2 of 2" in run("words", "coverage", tmp_path, tmp_path / "extra.txt").stdout
    with pytest.raises(ActcacheError, match="`ceiling`"):
        words.make_vocabulary(tmp_path / "other", top=5, extra=["horse racing"])


def test_mined_passages_keep_the_rules(tmp_path):
    corpus = [record["text"].replace("cat", "Cat,") for record in sentences(400, longest=20)] + [
        "1 2 3 4 5 6 7 dogs rare"
    ]
    wanted = [{"w": "cat"}, {"w": "dog"}, {"w": "rare"}, {"w": "red table", "ceiling": True}]
    written = words.mine(corpus, wanted, tmp_path / "out.jsonl", per_word=5, context=8)
    assert written == (3, 15, ["rare"])
    for row in lines(tmp_path / "out.jsonl"):
        assert any(re.search(rf"{row['t']} {row['s']}\b", text) for text in corpus)
        assert row["w"] not in row["t"].lower()
        assert 6 <= len(row["t"].split()) <= 8
        assert row.get("ceiling", False) == (row["w"] == "red table")
    assert words.check(tmp_path / "out.jsonl") == (3, 15, 5, 5, [])
    with pytest.raises(ActcacheError, match="lower `per_word`"):
        words.mine(corpus, ["rare"], tmp_path / "none.jsonl")


def test_a_mined_passage_names_its_document(tmp_path):
    corpus = [
        f"book{number} " + " ".join(f"{n} a b c d e f g book{number} cat" for n in range(9)) for number in range(3)
    ]
    words.mine(corpus, ["cat"], tmp_path / "out.jsonl", per_word=20, context=9)
    pairs = {(row["t"].split()[-1], row["document"]) for row in lines(tmp_path / "out.jsonl")}
    assert len(pairs) == len({book for book, _ in pairs}) == len({document for _, document in pairs}) == 3


def test_check_names_each_fault(tmp_path):
    rows = [
        ("cat", "cat", "The CAT's toy"),
        ("cat", "cat", "a catalogue "),
        ("cat", "dog", "b"),
        ("cat", "Cat", "b"),
        ("dog", "dog", "c"),
    ]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(dict(zip("wst", row, strict=True))) + "\n" for row in rows))
    result = run("words", "check", tmp_path / "a.jsonl")
    assert result.exit_code == 1
    assert re.findall(r"1 passages (\w+).*line (\d)", result.stdout) == [
        ("say", "1"),
        ("end", "2"),
        ("have", "3"),
        ("repeat", "4"),
    ]
    assert "'dog' has 1" in result.stdout


@pytest.fixture
def server(monkeypatch):
    """Answers with each of `server.script` in turn, and then properly."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            word = re.search(r'use "(.*?)"', request["messages"][0]["content"])[1]
            with lock:
                server.keys.append(self.headers["Authorization"])
                number, scripted = len(server.keys), server.script and server.script.pop(0)
            texts = [f"Request {number} said, in text {n}, this: {word.title()} and {word}." for n in range(2)]
            texts += [f"The {word} comes too early here to be the {word}", "It is not used at all in this one", 7]
            status, body = scripted or reply(f"Sure!\n```json\n{json.dumps({'passages': texts})}\n```")
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(endpoint, "FIRST_PAUSE", 0)
    lock = threading.Lock()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.keys = [], []
        server.options = {"base_url": f"http://127.0.0.1:{server.server_port}/v1", "model": "m", "per_word": 4}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def reply(content):
    return 200, json.dumps({"choices": [{"message": {"role": "assistant", "content": content}}]})


@pytest.mark.parametrize(
    "script",
    [
        [(429, "{}"), (503, "down")] * 3,
        [reply(""), reply(None)],
        [(200, "{"), (200, '{"choices": []}')],
        [reply('["torn')],
    ],
)
def test_generation_survives_bad_replies(script, server, tmp_path):
    server.script = list(script)
    assert words.generate(["cat", "dog", "emu"], tmp_path / "a.jsonl", max_requests=50, **server.options) == (3, 12, [])
    assert server.keys == ["Bearer sk-secret"] * (6 + len(script))
    assert not words.check(tmp_path / "a.jsonl").problems
    assert all(row["t"].endswith("this:") and row["s"].istitle() for row in lines(tmp_path / "a.jsonl"))


def test_generation_keeps_its_budget_and_resumes(server, tmp_path):
    arguments, server.script = (["cat", "dog", "emu"], tmp_path / "a.jsonl"), [(429, "{}")]
    assert words.generate(*arguments, max_requests=4, concurrency=1, **server.options) == (1, 4, ["dog", "emu"])
    assert len(server.keys) == 4
    with (tmp_path / "a.jsonl.journal").open("a") as journal:
        journal.write('\n["dog", {"torn')
    assert words.generate(*arguments, max_requests=99, **server.options) == (3, 12, [])
    assert len(server.keys) == 7
    with pytest.raises(ActcacheError, match="words that this list lacks"):
        words.generate(["owl"], arguments[1], max_requests=99, **server.options)
    with pytest.raises(ActcacheError, match="not another"):
        words.generate(*arguments, overwrite=True, max_requests=99, **server.options | {"model": "another"})
    assert (len(server.keys), len(lines(arguments[1]))) == (7, 12)


@pytest.mark.parametrize(("status", "requests", "message"), [(401, 1, "OPENAI_API_KEY"), (500, 8, "keeps failing")])
def test_a_failing_endpoint_stops_the_run_and_never_shows_the_key(status, requests, message, server, tmp_path):
    server.script = [(status, '{"error": "bad key sk-secret"}')] * 99
    with pytest.raises(ActcacheError, match=message) as caught:
        words.generate(["cat"], tmp_path / "a.jsonl", max_requests=99, concurrency=1, **server.options)
    assert (len(server.keys), "sk-secret" in str(caught.value)) == (requests, False)


PASSAGES = json.dumps({"passages": [f"Here are {n} more words before the cat came." for n in range(5)]})


@pytest.mark.parametrize(
    ("script", "requests"),
    [
        ([reply(f'<think>Say ["a"] or [1]?</think>{PASSAGES}')], 1),
        ([reply(PASSAGES[:-12])], 1),
        ([(200, '{"error": {"code": 502, "message": "upstream"}}')] * 4 + [reply(PASSAGES)], 5),
    ],
)
def test_each_kind_of_reply_is_read_for_what_it_is(script, requests, server, tmp_path):
    server.script = list(script)
    assert words.generate(["cat"], tmp_path / "a.jsonl", max_requests=9, **server.options) == (1, 4, [])
    assert len(server.keys) == requests


def test_a_users_file_is_never_taken_for_the_journal(server, tmp_path):
    (tmp_path / "a.jsonl.journal").write_text("Dear diary")
    with pytest.raises(ActcacheError, match="never replaced"):
        words.generate(["cat"], tmp_path / "a.jsonl", max_requests=9, overwrite=True, **server.options)
    assert ((tmp_path / "a.jsonl.journal").read_text(), server.keys) == ("Dear diary", [])


def test_a_word_that_the_filter_declines_stops_nothing_and_is_not_asked_again(server, tmp_path):
    server.script = [(400, '{"error": {"code": "content_filter", "message": "no"}}')]
    for _ in range(2):
        written = words.generate(["cat", "dog"], tmp_path / "a.jsonl", max_requests=9, concurrency=1, **server.options)
        assert (written, len(server.keys)) == ((1, 4, ["cat"]), 3)
