"""A record means the same from every source, and a field is used, kept or refused."""

import csv
import json

import datasets
import numpy as np
import pytest
from PIL import Image

import actcache
from actcache import ActcacheError
from tests.cli.test_commands import run


def write_lines(path, records):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def shapes_of_record(images):
    asking = [{"type": "image", "image": images[0]}, {"type": "text", "text": "Why?"}]
    slotted = [{"type": "text", "text": "Look"}, {"type": "image"}]
    system = {"role": "system", "content": "Be brief."}
    return {
        "text": [{"id": "007", "text": "a cat"}, {"id": "8", "text": "1"}],
        "prompt": [{"prompt": "Why?", "image": images[0]}, {"prompt": "How?", "image": None}],
        "images": [{"prompt": "Why?", "images": images[:2]}, {"prompt": "How?", "images": []}],
        "mixed chat": [{"messages": [system, {"role": "user", "content": asking}]}] * 2,
        "slots": [{"messages": [system, {"role": "user", "content": slotted}], "images": images[2:3]}],
        "choices": [{"prompt": "A. x\nB. y", "labels": ["A", "B"], "correct_index": 1}],
    }


def sources(records, folder):
    dataset = datasets.Dataset.from_list(records, on_mixed_types="use_json")
    dataset.save_to_disk(folder / "saved")
    (folder / "shards").mkdir()
    dataset.to_parquet(folder / "shards/a.parquet")
    yield from (dataset, dataset.to_iterable_dataset(), iter(records), datasets.DatasetDict(train=dataset))
    yield from (folder / "saved", folder / "shards", folder / "shards/a.parquet")


@pytest.mark.parametrize("shape", shapes_of_record("abcd"))
def test_every_source_gives_what_jsonl_gives(shape, loaded, images, tmp_path):
    model, records = loaded("idefics3"), shapes_of_record(images)[shape]
    expected = actcache.extract(model, write_lines(tmp_path / "a.jsonl", records), tmp_path / "cache")
    for number, source in enumerate(sources(records, tmp_path)):
        cache = actcache.extract(model, source, tmp_path / str(number))
        assert cache.tokens == expected.tokens, source
        assert cache.states(4).equal(expected.states(4)), source


@pytest.mark.parametrize("kind", ["transform", "mode", "map", "columns"])
def test_a_dataset_gives_what_iterating_over_it_gives(kind, loaded, images):
    plain = datasets.Dataset.from_list([{"prompt": "Why?", "image": images[2]}]).cast_column("image", datasets.Image())
    dataset = {
        "transform": lambda: plain.with_transform(lambda rows: rows | {"image": [rows["image"][0].rotate(180)]}),
        "mode": lambda: plain.cast_column("image", datasets.Image(mode="L")),
        "map": lambda: plain.to_iterable_dataset().map(
            lambda row: {"image": row["image"].rotate(180)}, features=plain.features
        ),
        "columns": lambda: plain.with_format(None, columns=["prompt"]),
    }[kind]()
    model = loaded("idefics3")
    assert model.capture(dataset).states(4).equal(model.capture(list(dataset)).states(4))
    assert isinstance(plain[0]["image"], Image.Image)


def test_a_file_that_is_written_again_is_not_taken_for_the_first(loaded, tmp_path):
    def records():
        for shade in (0, 255):
            Image.fromarray(np.full((8, 8, 3), shade, np.uint8)).save(tmp_path / "frame.png")
            yield {"prompt": "Why?", "image": tmp_path / "frame.png"}

    with pytest.raises(ActcacheError, match="has changed"):
        loaded("idefics3").capture(records())


def test_every_record_of_every_file_is_read(loaded, tiny, tmp_path):
    for name, numbers in {"part-0": range(5), "part-1": range(5, 10), "test-prompts": [10]}.items():
        write_lines(tmp_path / f"data/{name}.jsonl", [{"text": f"text {number}"} for number in numbers])
    (tmp_path / "data/more.csv").write_text("id,text\n007,eleven")
    files = sorted((tmp_path / "data").iterdir())
    for number, data in enumerate([tmp_path / "data", f"{tmp_path}/data/*", files, list(map(str, files))]):
        names = actcache.extract(loaded("llama"), data, tmp_path / str(number)).examples["example_id"].to_pylist()
        assert (len(names), names[0]) == (12, "007")
    assert len(loaded("llama").capture(tmp_path / "data", split="test").examples) == 1
    assert "12 examples" in run("extract", tiny("llama"), *files, "--dry-run").stdout


def test_books_stay_documents_beside_other_files_and_their_own_cache(loaded, tmp_path, capsys):
    for name in ("a.txt", "b.txt", "c.txt", "LICENSE", "desktop.ini", "cover.jpg"):
        (tmp_path / name).write_text(f"{name} begins\nand goes on\n\nto its end")
    for _ in range(2):
        cache = actcache.extract(loaded("llama"), tmp_path, tmp_path / "cache")
        assert cache.examples["example_id"].to_pylist() == ["a.txt", "b.txt", "c.txt"]
        assert "passing over LICENSE" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,question,modality\n1,Who is it?,image\n2,Why?,text\n3,Where?,image", "id, question, modality"),
        ("a.csv", "name,kind\ncat,text\ndog,image", "name, kind"),
        ("a.txt", "id\ttext\n1\ta cat\n2\ta dog", "tab-delimited"),
        ("a.txt", "My table\n\n1\ta cat\n2\ta dog", "tab-delimited"),
        ("a.txt", "id,text\n1,a cat", "like a table"),
        ("a.txt", '{"text": "a"}\n{"text": "b"}', "JSON lines"),
        ("a.txt", '[\n {\n  "text": "a"\n }\n]', "JSON list"),
    ],
)
def test_a_file_that_would_be_misread_is_named(name, content, message, loaded, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(ActcacheError, match=message):
        actcache.extract(loaded("llama"), tmp_path / name, tmp_path / "cache")


def test_a_word_list_is_not_cut_at_the_word_word(tmp_path):
    (tmp_path / "a.csv").write_text("cat\ndog\nword\nbird")
    with pytest.raises(ActcacheError, match="no header"):
        actcache.words.read_words(tmp_path / "a.csv")
    (tmp_path / "a.csv").write_text("My animals\nword\ncat")
    assert list(actcache.words.read_words(tmp_path / "a.csv")) == ["cat"]


def test_answers_are_texts_or_indices_for_a_whole_file(tmp_path):
    def answers(given, **options):
        items = [{"question": "How many?", "options": list("1234"), "answer": answer} for answer in given]
        actcache.data.make_variants(items, tmp_path / "out.jsonl", overwrite=True, **options)
        return [json.loads(line)["semantic_answer"] for line in (tmp_path / "out.jsonl").read_text().splitlines()[::12]]

    with pytest.raises(ActcacheError, match="an index or a name"):
        answers([1])
    assert (answers([1, 0]), answers([1, 4]), answers(["1"])) == (["2", "1"], ["1", "4"], ["1"])
    assert answers([1], answer="index") == ["2"]


def test_a_scores_labels_in_a_table_are_its_levels(tiny, tmp_path):
    question = json.dumps({"type": "score", "instructions": "Stars?", "criteria": list("12345")})

    def trained_on(labels):
        with (tmp_path / "a.csv").open("w", newline="") as file:
            rows = [(f"text {number}", question, label) for number, label in enumerate(labels)]
            csv.writer(file).writerows([("state_text", "question", "label"), *rows])
        return actcache.heads.train(tiny("llama"), tmp_path / "a.csv", steps=1, dtype="float32").history

    with pytest.raises(ActcacheError, match="an index or a name"):
        trained_on([1, 2, 3, 4])
    assert trained_on([1, 2, 3, 4, 5]) == trained_on([0, 1, 2, 3, 4])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Why?", "prefill": "Because"}, "`prefill` would not reach"),
        ({"prompt": "Why?", "System": "Be brief."}, "`System` would not reach"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "max_pixels": 9}]}]}, "`max_pixels`"),
        ({"messages": [{"role": "user", "content": '[{"type": "text", "text": "a"}]'}]}, "JSON source"),
        ({"text": "<bos><turn>user\nWhy?<end><turn>assistant:"}, "rendered"),
        ({"prompt": "Why?", "img": "a.png"}, "`img` seems to hold"),
    ],
)
def test_what_would_not_reach_the_model_is_refused(record, message, loaded):
    for call in (loaded("idefics3").capture, loaded("idefics3").trace):
        with pytest.raises(ActcacheError, match=message):
            call(record)


def test_such_a_column_can_be_kept_as_a_mere_column(loaded):
    cache = loaded("llama").capture({"prompt": "Why?", "system": "unix"}, columns={"system": ""})
    assert cache.examples["system"].to_pylist() == ["unix"]


def test_a_head_is_never_asked_about_a_state_that_it_does_not_see(tiny, images):
    question = {"type": "noul", "instructions": "Is it?"}
    with pytest.raises(ActcacheError, match="no `image`, `state_text` or `state`"):
        actcache.heads.train(tiny("llama"), [{"question": question, "label": 1, "group": n} for n in range(4)], steps=1)
    rows = [{"question": question, "label": 1, "image": image} for image in images]
    head = actcache.heads.train(tiny("idefics3"), rows, steps=1)
    for state in ({"img": images[0]}, {"page": {"scans": images}}, images):
        with pytest.raises(ActcacheError, match="read as text"):
            head.predict(state, {"q": question})
