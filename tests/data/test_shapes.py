import json
from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageColor

import actcache
from actcache.data.shapes import COLOURS, CORNERS, EDGE, NUMBERS


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_answers_are_true_of_the_pixels(tmp_path):
    actcache.data.make_shapes(tmp_path, 16)
    items = lines(tmp_path / "items.jsonl")
    assert Counter(item["question_family"] for item in items) == {"colour": 4, "shape": 4, "count": 4, "position": 4}
    for item in items:
        pixels = np.asarray(Image.open(tmp_path / item["image"]))
        seen = {}
        for corner, (x, y) in CORNERS.items():
            quarter = pixels[(y - 1) * EDGE // 4 :, (x - 1) * EDGE // 4 :][: EDGE // 2, : EDGE // 2]
            seen |= {c: corner for c in COLOURS if (quarter == ImageColor.getrgb(COLOURS[c])).all(-1).sum() > 500}
        things = [thing.split(" ", 2) for thing in item["objects"]]
        assert seen == {colour: corner for colour, _, corner in things}
        truth = dict(zip(("colour", "shape", "position"), things[0], strict=True)) | {"count": NUMBERS[len(seen) - 1]}
        assert item["answer"] == truth[item["question_family"]]


def test_variants_put_the_answer_at_every_position_under_every_alphabet(tmp_path):
    variants = lines(actcache.data.make_shapes(tmp_path, 2))
    assert len({(v["scene_id"], v["label_scheme"], v["correct_index"]) for v in variants}) == len(variants) == 24
    assert all(f"\n{v['correct_symbol']}. {v['semantic_answer']}\n" in v["prompt"] for v in variants)


def test_variants_written_elsewhere_still_find_their_images(tmp_path):
    actcache.data.make_shapes(tmp_path / "a", 1)
    assert actcache.data.make_variants(tmp_path / "a/items.jsonl", tmp_path / "b/c/out.jsonl") == 12
    first = lines(tmp_path / "b/c/out.jsonl")[0]
    assert (tmp_path / "b/c" / first["image"]).is_file()
    assert first["prompt"].endswith("\nRespond with only the option label.\nAnswer:")


def test_seeded_and_never_overwritten(tmp_path):
    settings = {"a": (2, 0), "b": (3, 0), "c": (2, 1)}
    a, b, c = (lines(actcache.data.make_shapes(tmp_path / name, n, seed=seed)) for name, (n, seed) in settings.items())
    assert a == b[:24]
    assert [v["objects"] for v in a] != [v["objects"] for v in c]
    with pytest.raises(actcache.ActcacheError, match="overwrite=True"):
        actcache.data.make_shapes(tmp_path / "a", 2)


def test_items_with_an_empty_list_of_images_keep_their_variants_together(tmp_path):
    (tmp_path / "items.jsonl").write_text(json.dumps({"question": "?", "options": [1, 2], "answer": 2, "images": []}))
    actcache.data.make_variants(tmp_path / "items.jsonl", tmp_path / "out.jsonl")
    assert {json.loads(line)["group"] for line in (tmp_path / "out.jsonl").read_text().splitlines()} == {"0"}
    with pytest.raises(actcache.ActcacheError, match="not a URL"):
        actcache.data.make_variants(tmp_path / "items.jsonl", "memory://out.jsonl")
