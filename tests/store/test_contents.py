"""However examples fall into parts and chunks, and however often, a reader sees each once and in the data's order."""

import numpy as np
import pytest

import actcache
from actcache.runtime.folders import Folder
from actcache.runtime.identity import ModelIdentity
from actcache.store import arrays, contents, writer
from actcache.store.header import Header
from actcache.store.manifest import Manifest
from actcache.store.output import begin

SHARED = 3


def owner(number, position):
    return -1 if position < SHARED else number


def entry(number, size):
    """Each state is its own address: stage, example, position."""
    at = np.arange(size)
    tokens = {"position": at, "last": at == size - 1, "causal": at >= 0, "trainable": at >= 0}
    tokens |= dict.fromkeys(("token_id", "role", "next_token_id"), 0 * at)
    tokens |= {
        "generated": at < 0,
        "image": 0 * at - 1,
        "box": np.full((size, 4), np.nan),
        "prefix": np.where(at < SHARED, at, 100 * (number + 1) + at),
    }
    row = dict.fromkeys(("example_id", "digest", "group"), str(number)) | {"subjects": [], "columns": "{}"}
    states = np.array([[[stage, owner(number, position), position] for position in at] for stage in (0, 1)], np.float32)
    return writer.StoredExample(row, tokens, states, at, {})


@pytest.mark.parametrize("seed", range(20))
def test_rows_are_found_wherever_they_are_stored(seed, tmp_path, monkeypatch):
    rng, folder = np.random.default_rng(seed), Folder.at(tmp_path)
    sizes = rng.integers(1, 12, 25).tolist()
    listed = rng.permutation(len(sizes))[: rng.integers(1, len(sizes))].tolist()  # The others are strays.
    header = Header(ModelIdentity("made up", None, "0", 1, 3), [0, 1], "float32", {}, "", "", {})
    begin(folder, header, Manifest.of((str(number), str(number), None) for number in listed), None, "")
    stored = rng.permutation([*range(len(sizes)), *rng.integers(0, len(sizes), 8)])
    for some in np.array_split(stored, rng.integers(1, 9)):
        monkeypatch.setattr(arrays, "CHUNK_ROWS", int(rng.integers(1, 40)))
        commit = writer.write_part(
            folder, header, [entry(number, sizes[number]) for number in some], bool(rng.integers(2))
        )
        commit()

    monkeypatch.undo()
    monkeypatch.setattr(contents, "MOST_ROWS_IN_A_READ", 9)
    cache = actcache.open(tmp_path)
    expected = np.array([[1, owner(n, position), position, n] for n in listed for position in range(sizes[n])])
    rows = rng.integers(0, len(expected), 60)
    for view, wanted in ((cache, expected), (cache.take(rows), expected[rows])):
        assert np.array_equal(view.states(1), wanted[:, :3])
        assert list(map(int, view.tokens["example_id"].to_pylist())) == wanted[:, 3].tolist()
        assert view.tokens["position"].to_pylist() == wanted[:, 2].tolist()
        assert sorted(np.concatenate(view.blocks(7))) == list(range(len(wanted)))
