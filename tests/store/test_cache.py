import json
import shutil

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from torch.utils.data import DataLoader

import actcache
from actcache import ActcacheError
from actcache.store import arrays, batches
from tests.conftest import sentences


@pytest.fixture
def chunked(loaded, tmp_path, monkeypatch):
    """Many chunks, and a shuffle buffer that holds only a few."""
    monkeypatch.setattr(arrays, "CHUNK_ROWS", 50)
    monkeypatch.setattr(batches, "BUFFER_BYTES", 20_000)
    return actcache.extract(loaded("llama"), sentences(120), tmp_path)


def test_states_do_not_depend_on_chunks_or_compression(text_cache, chunked, loaded):
    compressed = actcache.extract(loaded("llama"), sentences(120), "memory://compressed", compress=True)
    assert torch.equal(chunked.states(2), text_cache().states(2))
    assert torch.equal(compressed.states(2), text_cache().states(2))
    rows = np.random.default_rng(0).integers(0, len(chunked), 500)
    assert torch.equal(chunked.take(rows).states(2), chunked.states(2)[rows])


@pytest.mark.parametrize("size", [7, 400, 10**6])
def test_batches_are_a_seeded_shuffle_of_every_row(size, chunked):
    view = chunked.select(role="user")
    found = list(view.batches(2, size, seed=1))
    rows, states = (torch.cat(column) for column in zip(*found, strict=True))
    assert all(len(batch) == size for batch, _ in found[:-1])
    assert sorted(rows.tolist()) == list(range(len(view)))
    assert (rows.diff() == 1).float().mean() < 0.05
    assert torch.equal(states, view.states(2)[rows])
    again, other = (torch.cat([batch for batch, _ in view.batches(2, size, seed)]) for seed in (1, 2))
    assert torch.equal(rows, again)
    assert not torch.equal(rows, other)


def test_workers_share_the_batches_out(chunked):
    loader = DataLoader(chunked.batches(2, 64), batch_size=None, num_workers=2)
    assert sorted(torch.cat([rows for rows, _ in loader]).tolist()) == list(range(len(chunked)))


def test_select(text_cache):
    cache = text_cache()
    view = cache.select(topic=["a", "c"], role="user").select(n=["0", "1", "2"])
    assert view.examples["example_id"].to_pylist() == ["0", "2"]
    wanted = [row["example_id"] in ("0", "2") and row["role"] == "user" for row in cache.tokens.to_pylist()]
    assert torch.equal(view.states(1), cache.states(1)[wanted])
    assert len(cache.select(last="true")) == len(cache.select(last=True)) == 120


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"topik": "a"}, "no column `topik`"),
        ({"topic": ["a", "z"]}, "has topic=z; it has a, b, c"),
        ({"topic": "a", "n": 1}, "no row .* has topic=a and n=1"),
        ({"n": "one"}, "cannot compare"),
    ],
)
def test_a_selection_that_is_probably_a_typo_is_refused(where, message, text_cache):
    with pytest.raises(ActcacheError, match=message):
        text_cache().select(**where)


def test_dataset_columns_of_any_shape_are_kept(loaded, tmp_path):
    records = [{"text": "a", "mixed": 1, "position": 2, "deep": {"x": [1]}}, {"text": "b", "mixed": "two"}]
    cache = actcache.extract(loaded("llama"), records, tmp_path)
    assert cache.examples["mixed"].to_pylist() == ["1", "two"]
    assert cache.examples["deep"].to_pylist() == [{"x": [1]}, None]
    assert len(cache.select(**{"examples.position": 2}).examples) == 1
    with pytest.raises(ActcacheError, match="both tokens and examples have `position`"):
        cache.select(position=2)


def test_a_later_format_is_refused(text_cache, tmp_path):
    shutil.copytree(text_cache().folder.path, tmp_path, dirs_exist_ok=True)
    group = json.loads((tmp_path / "zarr.json").read_text())
    group["attributes"]["actcache"]["format_version"] = 99
    (tmp_path / "zarr.json").write_text(json.dumps(group))
    with pytest.raises(ActcacheError, match=r"format version 99.*upgrade"):
        actcache.open(tmp_path)


@pytest.mark.parametrize("rows", [[20, 3], [5, 5, 1, 5], []])
def test_every_table_follows_the_view(rows, text_cache):
    view = text_cache().select(last=True).take(rows)
    assert view.examples["n"].to_pylist() == rows
    assert view.choices["example_id"].to_pylist() == view.tokens["example_id"].to_pylist()


def test_many_values_are_selected_in_one_pass(text_cache, monkeypatch):
    cache, calls, equal = text_cache(), [], pc.equal
    monkeypatch.setattr(pc, "equal", lambda *arguments: calls.append(1) or equal(*arguments))
    assert cache.select(example_id=list(map(str, range(100)))).examples["n"].to_pylist() == list(range(100))
    assert len(calls) < 100
