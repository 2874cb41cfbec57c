"""Files as people save them read as clean ones do, and bad ones are named."""

import csv
import io
import json
import tracemalloc

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from actcache import ActcacheError
from actcache.data.fields import CONTENT
from actcache.data.images import load_image
from actcache.data.index import ExampleIndex
from actcache.data.sources import open_source

RECORDS = [
    {"id": "007", "text": 'One, "two"; three', "topic": "café"},
    {"id": "b", "text": "Two\nlines", "topic": "x"},
]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(delimiter, header=("id", "text", "topic")):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *(r.values() for r in RECORDS)])
    return out.getvalue()


def read(data, columns=None, inspect=lambda example: example, **options):
    source = open_source(data, list((columns or {}).values()) or CONTENT, **options)
    with ExampleIndex(source.name, skip_bad=False) as index:
        index.scan(source, columns or {})
        return [inspect(example) for example in index.pending()]


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


SAME = {
    "clean.jsonl": JSONL,
    "windows.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "case.jsonl": JSONL.replace('"text"', '"Text"').replace('"id"', '"ID"').rstrip(),
    "array.json": "\ufeff" + json.dumps(RECORDS, indent=2),
    "lines.json": JSONL,
    "clean.csv": table(","),
    "spaced.csv": 'id, text, topic\n007, "One, ""two""; three", café\nb, "Two\nlines", x\n',
    "clean.tsv": table("\t"),
    "excel.csv": "\ufeffsep=;\r\n" + table(";").replace("\n", "\r\n") + ";;\r\n",
    "titled.csv": "My prompts, 2027\n\n" + table(",", (" ID", "TEXT ", "Topic")) + "\n",
}


@pytest.mark.parametrize("name", SAME)
def test_every_form_gives_the_same_examples(name, tmp_path):
    found = read(write(tmp_path, name, SAME[name]))
    assert [(example.id, example.texts) for example in found] == [(r["id"], [r["text"]]) for r in RECORDS]
    assert [example.digest for example in found] == [example.digest for example in read(RECORDS)]


BAD = [
    ("a.jsonl", '{"text": "a"}\n\n{"text": }', r"a.jsonl, line 3: it is not valid JSON"),
    ("a.jsonl", "\n \n", r"a.jsonl is empty"),
    ("a.jsonl", "[1]", r"line 1: a record must be an object"),
    ("a.jsonl", '{"question": "a"}', r"line 1: it needs exactly one.*has `question`.*columns="),
    ("a.jsonl", '{"text": "a", "prompt": "b"}', r"line 1: it needs exactly one"),
    ("a.jsonl", '{"text": " "}', r"line 1: `text` is empty"),
    ("a.jsonl", '{"text": 3}', r"line 1: `text` must be a string"),
    ("a.jsonl", '{"text": "\\ud83d"}', r"line 1: it holds half of a surrogate"),
    ("a.jsonl", '{"prompt": "a", "image": "no.png"}', r"line 1: image .*no.png does not exist"),
    ("a.jsonl", '{"prompt": "a", "image": "a.jsonl"}', r"line 1: image .*a.jsonl is not an image"),
    ("a.jsonl", '{"id": 1, "text": "a"}\n{"id": "1", "text": "b"}', r"line 2: the id '1' is a duplicate of .*line 1"),
    ("a.jsonl", '{"messages": [{"role": "bot", "content": "a"}]}', r"line 1: each message needs"),
    ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', r"1 empty image slots for 0"),
    ("a.jsonl", b'{"text": "a"}\n{"text": "caf\xe9"}', r"line 2: it is not UTF-8"),
    ("a.json", '[{"text": "a"}, {', r"a.json, record 2: it is not valid"),
    ("a.csv", "text\nfine\none, two", r"line 3: it has a cell under no column name"),
    ("a.csv", 'text\n"never closed\nb', r"line 2: a quotation mark"),
    ("a.tsv", 'id\ttext\n1\t"a\n2\tb"', r"line 2: a quotation mark opens a cell that swallows"),
    ("a.csv", "Study, prompt, final\nid,prompt,x\n1,a,b", r"line 2: it looks like a header"),
    ("a.jsonl", '{"messages": [{"role": "user", "content": "a", "images": ["a.png"]}]}', r"`images` is not supported"),
    ("a.csv", "question,answer\na,b", r"found no header row"),
    ("a.csv", "text,Text\na,b", r"two columns are named 'text'"),
    ("a.parquet", "not parquet", r"cannot read .*a.parquet as Parquet"),
    ("a.xlsx", "", r"cannot tell the format"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD)
def test_bad_input_is_named(name, content, message, tmp_path):
    with pytest.raises(ActcacheError, match=message):
        read(write(tmp_path, name, content))


def test_a_mapped_column_displaces_its_rivals(tmp_path):
    (example,) = read(write(tmp_path, "a.csv", "Question;text\nWhy?;a note"), {"prompt": "question"})
    assert (example.texts, example.raw, example.columns["original_text"]) == (["Why?"], False, "a note")


def test_a_data_frame():
    frame = datasets.Dataset.from_list([{"text": "a", "group": "g"}, {"text": "b"}, {"text": "c"}]).to_pandas()
    found = read(frame)
    assert [example.texts for example in found] == [["a"], ["b"], ["c"]]
    assert len({example.group for example in found}) == 3


def test_groups(images):
    records = [{"prompt": "a", "image": images[0]}, {"prompt": "b", "images": images[:2]}, {"text": "a"}]
    records += [{"text": "a"}, {"text": "b"}, {"text": "c", "scene_id": 0}, {"text": "d", "group": "0"}]
    groups = [example.group for example in sorted(read(records), key=lambda example: example.id)]
    assert [groups.index(group) for group in groups] == [0, 0, 2, 2, 4, 5, 5]


def test_examples_that_share_an_image_come_together(images):
    records = [{"prompt": "a", "image": images[number]} for number in (1, 0, 1, 2, 0)]
    assert [example.id for example in read(records)] == ["0", "2", "1", "4", "3"]


def test_plain_text_documents(tmp_path):
    path = write(tmp_path, "a.txt", "One\r\ntwo\r\n\r\n \r\nThree\r\n")
    assert [example.texts for example in read(path)] == [["One\ntwo"], ["Three"]]
    write(tmp_path, "b.md", "Four")
    assert [example.id for example in read(tmp_path)] == ["a.txt", "b.md"]


@pytest.mark.parametrize("form", ["object", "saved", "parquet", "parquet folder", "image folder", "generator"])
def test_embedded_images(form, images, tmp_path):
    rows = [{"prompt": f"q{number}", "image": Image.open(images[number]).copy()} for number in range(2)]
    dataset = datasets.Dataset.from_list(rows)
    data = {"object": dataset, "generator": iter(rows), "parquet": tmp_path / "a.parquet"}.get(form, tmp_path)
    if form == "saved":
        dataset.save_to_disk(tmp_path)
    elif "parquet" in form:
        dataset.to_parquet(tmp_path / "a.parquet")
    elif form == "image folder":
        for row in rows:
            row["image"].save(tmp_path / f"{row['prompt']}.png")
        write(tmp_path, "metadata.csv", "file_name,prompt\nq0.png,q0\nq1.png,q1\n")
    found = read(data, inspect=lambda example: (example.texts[0], load_image(example.images[0]).tobytes()))
    assert found == [(row["prompt"], row["image"].tobytes()) for row in rows]


def test_a_dataset_with_several_splits_needs_one_chosen(tmp_path):
    splits = {name: datasets.Dataset.from_list([{"text": name}]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert [example.texts for example in read(tmp_path, split="test")] == [["test"]]
    with pytest.raises(ActcacheError, match="has the splits train, test"):
        read(tmp_path)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_memory_does_not_grow_with_the_file(suffix, tmp_path):
    def peak(count):
        rows, path = [{"text": f"{number} " * 100} for number in range(count)], tmp_path / f"{count}.{suffix}"
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), path)
        else:
            lines = {"jsonl": map(json.dumps, rows), "json": [json.dumps(rows)]}
            path.write_text("\n".join(lines.get(suffix, ["text", *(row["text"] for row in rows)])))
        tracemalloc.start()
        assert len(read(path, inspect=lambda example: None)) == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(4000) < peak(400) + 500_000  # The larger file holds 2 MB of text.
