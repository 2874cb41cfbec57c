import json
from pathlib import Path

import pytest

import actcache
from actcache import ActcacheError


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    return actcache.data.make_shapes(tmp_path_factory.mktemp("shapes"), 40)


def members(variants, folder, contrast, **options):
    count = actcache.data.make_pairs(variants, folder / "pairs.jsonl", contrast=contrast, **options)
    rows = [json.loads(line) for line in (folder / "pairs.jsonl").read_text().splitlines()]
    assert len({row["id"] for row in rows}) == count > 0
    assert all(Path(folder, row[member]["image"]).is_file() for row in rows for member in ("recipient", "donor"))
    return [(row["recipient"], row["donor"]) for row in rows]


@pytest.mark.parametrize(
    ("contrast", "same", "different"),
    [
        ("position", ["image", "question", "semantic_answer"], ["correct_symbol"]),
        ("content", ["question", "correct_symbol"], ["image", "semantic_answer"]),
        ("content-and-position", ["question"], ["image", "semantic_answer", "correct_symbol"]),
        ("random", [], ["image", "correct_symbol"]),
    ],
)
def test_each_contrast_changes_what_it_names(contrast, same, different, variants, tmp_path):
    for recipient, donor in members(variants, tmp_path, contrast):
        assert recipient["label_scheme"] == donor["label_scheme"] == "letters"
        assert all(recipient[name] == donor[name] for name in same)
        assert all(recipient[name] != donor[name] for name in different)
        if contrast == "content-and-position":
            for ours, theirs in ((recipient, donor), (donor, recipient)):
                assert ours["option_contents"].index(theirs["semantic_answer"]) != theirs["correct_index"]


def test_every_variant_of_an_alphabet_is_a_recipient_once(variants, tmp_path):
    pairs = members(variants, tmp_path, "position", alphabet="numbers")
    assert len({recipient["variant_id"] for recipient, _ in pairs}) == len(pairs) == 160
    assert pairs[0][0]["labels"] == list("1234")


def test_what_has_no_pairs_is_refused(tmp_path):
    items = [{"question": "Why?", "options": ["a", "b"], "answer": "a"}]
    with pytest.raises(ActcacheError, match="run `actcache data variants`"):
        actcache.data.make_pairs(items, tmp_path / "pairs.jsonl")
    actcache.data.make_variants(items, tmp_path / "variants.jsonl")
    with pytest.raises(ActcacheError, match="needs two items with one `question`"):
        actcache.data.make_pairs(tmp_path / "variants.jsonl", tmp_path / "pairs.jsonl", contrast="content")
    assert actcache.data.make_pairs(tmp_path / "variants.jsonl", tmp_path / "pairs.jsonl") == 1
