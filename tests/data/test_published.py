"""Datasets in the shapes that their owners publish give what a hand-made JSONL gives."""

import base64
import csv
import gzip
import json
import shutil
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import datasets
import fsspec
import pytest
import torch

import actcache
from actcache import ActcacheError
from actcache.data.items import REFERS_TO_OTHERS
from tests.cli.test_commands import run
from tests.conftest import questions_in
from tests.test_ranks import write_data

QUESTIONS = ["Which is north?", "How many?", "What is it?", "Why so?"]
OPTIONS = [["Ohio", "Utah", "None"], ["2", "1", "0", "3"], ["B", "A"], ["it's hot", 'a "b"', "c"]]
CORRECT = [2, 0, 1, 1]
HINTS = ["Look up.", None, None, None]
PICTURES = [0, 1, 0, 2]


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def as_base64(path):
    return base64.b64encode(Path(path).read_bytes()).decode()


def embedded(path):
    return path and {"bytes": Path(path).read_bytes(), "path": None}


def assert_same_cache(ours, theirs):
    assert ours.tokens.drop_columns("example_id") == theirs.tokens.drop_columns("example_id")
    assert ours.choices.drop_columns("example_id") == theirs.choices.drop_columns("example_id")
    assert torch.allclose(ours.states(3), theirs.states(3), atol=1e-4)


def by_hand(paths, hints=HINTS):
    records = []
    for question, options, correct, hint, path in zip(QUESTIONS, OPTIONS, CORRECT, hints, paths, strict=True):
        labels = list("ABCD"[: len(options)])
        lines = [question, *map("{}. {}".format, labels, options), "Respond with only the option label.", "Answer:"]
        prompt = "\n".join([f"Hint: {hint}", *lines] if hint else lines)
        records.append(
            {"image": path, "prompt": prompt, "labels": labels, "option_contents": options, "correct_index": correct}
        )
    return records


def mmbench(folder, paths):
    """Its first row points ahead to the third for its image."""
    with (folder / "MMBench_DEV_EN.tsv").open("w", newline="") as file:
        writer = csv.writer(file, delimiter="\t")
        writer.writerow(["index", "question", "hint", "A", "B", "C", "D", "answer", "category", "image"])
        for n, options in enumerate(OPTIONS):
            cells = [*options, "", ""][:4]
            writer.writerow(
                [
                    241 + n,
                    QUESTIONS[n],
                    HINTS[n],
                    *cells,
                    "ABCD"[CORRECT[n]],
                    "xy"[n % 2],
                    as_base64(paths[n]) if n else 243,
                ]
            )
    return folder / "MMBench_DEV_EN.tsv", by_hand(paths)


def parquet(folder, columns, **features):
    dataset = datasets.Dataset.from_dict(columns | {"question": QUESTIONS, "category": [0, 1, 0, 1]})
    for name, feature in (features | {"category": datasets.ClassLabel(names=["x", "y"])}).items():
        dataset = dataset.cast_column(name, feature)
    dataset.to_parquet(folder / "validation-00000-of-00001.parquet")
    return folder / "validation-00000-of-00001.parquet"


def science_qa(folder, paths):
    paths = [*paths[:3], None]
    columns = {
        "image": list(map(embedded, paths)),
        "choices": OPTIONS,
        "answer": CORRECT,
        "hint": [h or "" for h in HINTS],
    }
    return parquet(folder, columns, image=datasets.Image()), by_hand(paths)


def a_okvqa(folder, paths):
    columns = {
        "image": list(map(embedded, paths)),
        "choices": OPTIONS,
        "correct_choice_idx": CORRECT,
        "question_id": list("wxyz"),
    }
    return parquet(folder, columns, image=datasets.Image()), by_hand(paths, [None] * 4)


def mmmu(folder, paths):
    columns = {"id": list("wxyz"), "options": list(map(str, OPTIONS)), "answer": ["ABCD"[n] for n in CORRECT]}
    columns |= {"image_1": list(map(embedded, paths)), "image_2": [None] * 4}
    return parquet(folder, columns, image_1=datasets.Image(), image_2=datasets.Image()), by_hand(paths, [None] * 4)


@pytest.mark.parametrize("publish", [mmbench, science_qa, a_okvqa, mmmu])
def test_a_benchmark_reaches_evals_table(publish, images, loaded, tiny, tmp_path):
    path, records = publish(tmp_path, [images[n] for n in PICTURES])
    model = loaded("idefics3")
    expected = model.capture(records, prefill="")
    assert_same_cache(model.capture(path, prefill=""), expected)
    assert actcache.data.make_variants(path, tmp_path / "once.jsonl", as_published=True) == 4
    assert_same_cache(model.capture(tmp_path / "once.jsonl", prefill=""), expected)

    assert "Wrote 36 variants" in run("data", "variants", path, "-o", tmp_path / "out/variants.jsonl").output
    assert run("extract", tiny("idefics3"), tmp_path / "out/variants.jsonl", "-o", tmp_path / "cache").exit_code == 0
    assert run("eval", "logit", tmp_path / "cache", "-o", tmp_path / "eval", "--where", "category=y").exit_code == 0
    rows = rows_of(tmp_path / "eval/lens_behavior_logit.jsonl")
    assert len({row["variant_id"] for row in rows}) == 21
    assert {row.get("category_name", row["category"]) for row in rows} == {"y"}
    assert "iVBOR" not in str(model.capture(path, prefill="").examples.to_pylist())

    queries = questions_in(path, tmp_path)
    assert [(list(query.question.names), query.label) for query in queries] == list(zip(OPTIONS, CORRECT, strict=True))
    assert [len(query.state.images) for query in queries] == [bool(record["image"]) for record in records]


def chat(*parts):
    """A user's turn, of texts and paths."""
    items = [
        {"type": "image", "image": str(part)} if isinstance(part, Path) else {"type": "text", "text": part}
        for part in parts
    ]
    return {"role": "user", "content": items}


def test_marks_place_images(images, loaded):
    one, two, three = map(Path, images[:3])
    reply = {"role": "assistant", "content": "A cat."}
    system = {"role": "system", "content": "Be brief."}

    def sharegpt(*texts):
        return [{"from": ["human", "gpt"][n % 2], "value": text} for n, text in enumerate(texts)]

    def url(path):
        return f"data:image/png;base64,{as_base64(path)}"

    openai = [
        {"type": "text", "text": "What?"},
        {"type": "image_url", "image_url": {"url": url(one), "detail": "auto"}},
    ]
    cases = [
        ({"id": "x", "image": one, "conversations": sharegpt("<image>\nWhat?", "A cat.")}, [chat(one, "What?"), reply]),
        ({"id": "x", "image": two, "conversations": sharegpt("What?\n<image>", "A cat.")}, [chat("What?", two), reply]),
        ({"conversations": sharegpt("Why?"), "system": "Be brief."}, [system, chat("Why?")]),
        (
            {
                "images": [one, two],
                "messages": [{"role": "user", "content": "Who?<image>"}, reply, chat("And<image>too")],
            },
            [chat("Who?", one), reply, chat("And", two, "too")],
        ),
        ({"image": one, "messages": [chat("<image> or <image>?")]}, [chat(one, "<image> or <image>?")]),
        ({"image": one, "prompt": "<image>\nWhat?"}, [chat(one, "What?")]),
        ({"image": one, "prompt": "What?\n<image>\n"}, [chat("What?", one)]),
        ({"image": one, "prompt": "Is <image> a tag?"}, [chat(one, "Is <image> a tag?")]),
        ({"prompt": "<image>\nWhat?"}, [chat("<image>\nWhat?")]),
        ({"messages": [{"role": "user", "content": openai}]}, [chat("What?", one)]),
        ({"image": url(two), "prompt": "What?"}, [chat(two, "What?")]),
        (
            {"prompt": "Is <image 2> like <image 1>? See <image 2>", "image_1": one, "image_2": two, "image_3": three},
            [chat("Is ", two, " like ", one, "? See <image 2>")],
        ),
    ]
    model = loaded("idefics3")
    expected = [{"messages": messages} for _, messages in cases]
    assert_same_cache(model.capture([record for record, _ in cases]), model.capture(expected))
    tokens = model.capture([cases[n][0] for n in (4, 7, 8)]).table()["token"].to_pylist()
    assert "".join(tokens).count("<image>") == 4


def test_compressed_files_and_zips(images, loaded, tmp_path):
    model = loaded("idefics3")
    expected = model.capture([{"image": image, "prompt": "What?"} for image in images[:2]])
    records = [{"image": f"pictures/{n}.png", "prompt": "What?"} for n in range(2)]
    lines = write_data(tmp_path / "plain.jsonl", records).read_bytes()
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("set/train.jsonl", lines)
        archive.writestr("__MACOSX/set/._train.jsonl", b"\0")
        for n in range(2):
            archive.write(images[n], f"set/pictures/{n}.png")
    assert_same_cache(model.capture(tmp_path / "all.zip"), expected)
    table = b"image,prompt\npictures/0.png,What?\npictures/1.png,What?\n"
    for name, content in {
        "a.jsonl.gz": lines,
        "b.jsonl.zst": lines,
        "c.json.zst": json.dumps(records).encode(),
        "d.csv.gz": table,
    }.items():
        with fsspec.open(tmp_path / name, "wb", compression="infer") as file:
            file.write(content)
        assert_same_cache(model.capture(tmp_path / name, image_root=tmp_path / "all.zip/set"), expected)
    (tmp_path / "torn.jsonl.gz").write_bytes(gzip.compress(lines)[:-12])
    with pytest.raises(ActcacheError, match=r"cannot unpack .*torn"):
        model.capture(tmp_path / "torn.jsonl.gz", image_root=tmp_path / "all.zip/set")
    chained = [
        {"image": {"bytes": None, "path": f"zip://set/pictures/{n}.png::{tmp_path}/all.zip"}, "prompt": "What?"}
        for n in range(2)
    ]
    assert_same_cache(model.capture(chained), expected)


def test_a_folder_of_images_and_class_names(images, loaded, tmp_path):
    model = loaded("idefics3")
    for name, image in zip(["cat/a.png", "cat/b.PNG", "dog/a.png"], images, strict=False):
        (tmp_path / "pets" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, tmp_path / "pets" / name)
    (tmp_path / "pets/README.md").write_text("Pets.")
    expected = model.capture([{"image": image, "prompt": "What?"} for image in images[:3]])
    dataset = datasets.Dataset.from_dict({"image": images[:3], "label": [1, 1, 0]}).cast_column(
        "image", datasets.Image()
    )
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["dog", "cat"]))
    dataset.save_to_disk(tmp_path / "saved")
    for data in (
        tmp_path / "pets",
        Path(shutil.make_archive(tmp_path / "pets", "zip", tmp_path / "pets")),
        dataset,
        tmp_path / "saved",
    ):
        cache = model.capture(data, prompt="What?")
        assert_same_cache(cache, expected)
        assert len(cache.select(label="cat", last=True)) == 2
    assert len(cache.select(label="1", last=True)) == len(cache.select(label=1, last=True)) == 2
    with pytest.raises(ActcacheError, match="nothing to ask of it; pass `prompt`"):
        model.capture(tmp_path / "pets")
    with pytest.raises(ActcacheError, match="has its own `prompt`"):
        model.capture({"image": images[0], "prompt": "Why?"}, prompt="What?")


def test_a_url_is_fetched_only_on_request(images, loaded):
    requests = []

    class Noting(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Noting, directory=Path(images[0]).parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        model = loaded("idefics3")
        for url in (f"{address}/0.png?key=secret", f"zip://0.png::{address}/a.zip"):
            with pytest.raises(ActcacheError, match="nothing is fetched unasked") as raised:
                model.capture({"image": url, "prompt": "What?"})
            assert not requests and "secret" not in str(raised.value)
        fetched = model.capture({"image": f"{address}/0.png", "prompt": "What?"}, fetch_urls=True)
        server.shutdown()
    assert_same_cache(fetched, model.capture({"image": images[0], "prompt": "What?"}))


def test_wordings_alphabets_and_columns(tmp_path):
    items = write_data(tmp_path / "items.jsonl", [{"q": "Why {label}?", "Cands": ["x", "y"], "gold": "B", "topic": 3}])
    columns = ["--column", "question=q", "--column", "options=cands", "--column", "answer=gold"]

    def variants(*options):
        output = run("data", "variants", items, "-o", tmp_path / "out.jsonl", "--overwrite", *columns, *options).output
        return rows_of(tmp_path / "out.jsonl") if "Wrote" in output else output

    (row,) = variants("--wording", "paligemma", "--as-published")
    assert (row["prompt"], row["topic"]) == (
        "answer en Why {label}? Options: A. x B. y Respond with only the option label.",
        3,
    )
    rows = variants("--wording", r"{question}\n{options}\nWhich {label}?", "--alphabets", "numbers,WX")
    assert [row["prompt"] for row in rows[1:3]] == [
        "Why {label}?\n1. x\n2. y\nWhich number?",
        "Why {label}?\nW. y\nX. x\nWhich letter?",
    ]
    assert "must be clevr-mcq" in variants("--wording", "{question} {option}")
    assert "must be letters" in variants("--alphabets", "number")


def test_options_that_refer_to_each_other_stay_as_they_are(tmp_path, capsys):
    referring = [
        "Both A and B",
        "None of the above",
        "all of these",
        "A, B and C",
        "(A) or (C)",
        "a and b",
        "Neither",
        "only B",
    ]
    plain = ["above", "A cat and a dog", "vitamin A", "none", "below the table", "both hands", "A", "answer a call"]
    referring += ["None of the other answers", "Both are correct", "Neither one", "A, B", "Same as A", "Both 1 and 2"]
    assert [option for option in referring + plain if REFERS_TO_OTHERS.search(option)] == referring
    items = [{"question": "?", "options": ["x", "y", last], "answer": "C"} for last in ("Both A and B", "z", "y")]
    open_question = {"question": "Why?", "options": "[]", "answer": "So."}
    assert actcache.data.make_variants([*items, open_question], tmp_path / "out.jsonl", alphabets="numbers") == 5
    first = rows_of(tmp_path / "out.jsonl")[0]
    assert (first["labels"], first["option_contents"], first["correct_index"]) == (list("ABC"), items[0]["options"], 2)
    notices = capsys.readouterr().err
    assert "2 of 4 items are asked once" in notices and "1 of 4 items are left out" in notices


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"image": "iVBORw0KGgo" + "A" * 90_001 + "!"}, "line 3: its image is not valid base64"),
        ({"image": "iVBORw0KGgo" + "A" * 90_001}, "line 3: .*the embedded image"),
        ({"image": "999"}, "line 3: its image is that of the index 999"),
        ({"answer": "E"}, "line 3: the answer 'E' is neither"),
        ({"B": ""}, "line 3: its option B is empty"),
    ],
)
def test_a_bad_cell_gets_one_short_line(cells, message, images, loaded, tmp_path):
    path, _ = mmbench(tmp_path, [images[n] for n in PICTURES])
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    rows[1] |= cells
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter="\t")
        writer.writeheader()
        writer.writerows(rows)
    for read in (
        lambda: actcache.data.make_variants(path, tmp_path / "out.jsonl"),
        lambda: loaded("idefics3").capture(path),
    ):
        with pytest.raises(ActcacheError, match=f"MMBench_DEV_EN.tsv, {message}") as raised:
            read()
        assert len(str(raised.value)) < 300
    assert not (tmp_path / "out.jsonl").exists()


def test_letters_that_could_be_texts_are_refused_until_a_row_settles_it(tmp_path):
    items = [{"question": "?", "options": ["B", "A"], "answer": "A"}]
    with pytest.raises(ActcacheError, match='could be a name or a letter; pass answer="text"'):
        actcache.data.make_variants(items, tmp_path / "out.jsonl")
    for answer, correct in (("A", 0), ("x", 1)):
        settled = [*items, {"question": "?", "options": ["x", "y"], "answer": answer}]
        actcache.data.make_variants(settled, tmp_path / "out.jsonl", as_published=True, overwrite=True)
        assert rows_of(tmp_path / "out.jsonl")[0]["correct_index"] == correct
    with pytest.raises(ActcacheError, match="row 1: the answer A could be"):
        actcache.data.make_variants([*settled, settled[1] | {"answer": "B"}], tmp_path / "out.jsonl", overwrite=True)


@pytest.mark.parametrize(
    ("items", "options", "expected"),
    [
        ([{"A": "a", "B": "b", "C": "nan", "D": "", "hint": "nan", "answer": "B"}], {}, (["a", "b"], 1)),
        ([{"options": ["a", "b", None, float("nan")], "answer": 0}], {}, (["a", "b"], 0)),
        ([{"options": ["(A) cat", "(B) dog"], "answer": "B"}], {}, (["cat", "dog"], 1)),
        ([{"options": list("1234"), "answer": "1"}], {}, (list("1234"), 0)),
        ([{"options": list("1234"), "answer": "1"}, {"options": list("xyz"), "answer": "0"}], {}, (list("1234"), 1)),
        ([{"options": list("bac"), "answer": "a"}, {"options": list("xyz"), "answer": "b"}], {}, (list("bac"), 0)),
        (
            [{"choices": list("xy"), "correct_choice_idx": 0, "mine": 1}],
            {"columns": {"answer": "mine"}},
            (list("xy"), 1),
        ),
    ],
)
def test_options_and_answers_as_people_save_them(items, options, expected, tmp_path):
    items = [item | {"question": "Why?"} for item in items]
    actcache.data.make_variants(items, tmp_path / "out.jsonl", as_published=True, **options)
    first = rows_of(tmp_path / "out.jsonl")[0]
    assert (first["option_contents"], first["correct_index"]) == expected and "Hint" not in first["prompt"]


def test_what_would_be_traced_wrongly_stops_the_run(loaded, images, tmp_path):
    model = loaded("idefics3")
    with pytest.raises(ActcacheError, match="count from 1"):
        model.capture([{"question": "?", "options": list("xyz"), "answer": n} for n in (1, 2, 3)], skip_bad=True)
    coco = {"question": "?", "choices": list("xy"), "correct_choice_idx": 0, "image_id": 42}
    with pytest.raises(ActcacheError, match=r"000000000042\.jpg does not exist"):
        model.capture(coco)
    with pytest.raises(ActcacheError, match="`image_id` seems to hold images"):
        model.capture({"conversations": [{"from": "human", "value": "<image>\nWhy?"}], "image_id": 42})
    for name in ("train/test_tube/1.png", "test/train/9.png", "test/cat/train_7.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(images[0], tmp_path / name)
    assert model.capture(tmp_path, prompt="Why?", split="train").examples["label"].to_pylist() == ["test_tube"]
    (tmp_path / "classes.json").write_text('{"cat": 0}')
    with pytest.raises(ActcacheError, match=r"classes\.json.*no image to ask"):
        model.capture(tmp_path, prompt="Why?")
