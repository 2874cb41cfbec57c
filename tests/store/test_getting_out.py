"""Tables, views, pooling and streams, beside pandas."""

from itertools import islice

import numpy as np
import pyarrow.compute as pc
import pytest
import torch

import actcache
from actcache import ActcacheError
from actcache.cli.options import selected
from tests.conftest import sentences


@pytest.fixture(scope="module")
def cache(loaded, tmp_path_factory):
    records = [
        record | {"topic": [None, "a", "b"][n % 3], "position": n, "score": n / 4, "tags": ["x"] * (n % 2)}
        for n, record in enumerate(sentences(12))
    ]
    return loaded("gpt2").capture(records).save(tmp_path_factory.mktemp("saved"))


def test_a_saved_capture_is_a_cache_like_any_other(cache, loaded):
    assert actcache.verify(cache.folder.path) == (1, [], 0)
    assert torch.equal(actcache.open(cache.folder.path).states(2), loaded("gpt2").capture(sentences(12)).states(2))


def test_the_table_follows_the_view(cache):
    frame = cache.table().to_pandas()
    assert frame.groupby("example_id", sort=False).token.sum().tolist() == [record["text"] for record in sentences(12)]
    assert (frame["examples.position"] == frame.example_id.astype(int)).all()
    rows = [50, 3, 3, 200]
    assert cache.take(rows).table().to_pylist() == cache.table().take(rows).to_pylist()
    assert cache.table("topic").column_names[-2:] == ["box", "topic"]


@pytest.mark.parametrize(
    ("choose", "where", "query"),
    [
        (lambda c: c.select(**{"tokens.position": range(3, 6)}), {"tokens.position": ["3..5"]}, "3 <= position <= 5"),
        (lambda c: c.select(score=slice(1.5, None)), {"score": ["1.5.."]}, "score >= 1.5"),
        (lambda c: c.select(score=slice(0.6)), {"score": ["..0.5"]}, "score <= 0.5"),
        (lambda c: c.select(score=range(0, 9, 2)), {"score": ["0", "2"]}, "score in [0, 2]"),
        (lambda c: c.select(topic=None), {"topic": ["null"]}, "topic.isna()"),
        (lambda c: c.select(topic=[None, "a"]), {"topic": ["null", "a"]}, "topic != 'b'"),
        (lambda c: c.exclude(topic="a"), {"topic!": ["a"]}, "topic != 'a'"),
        (lambda c: c.exclude(next_token_id=None), {"next_token_id!": ["null"]}, "not last"),
        (lambda c: c.exclude(topic="a", last=True), None, "not (topic == 'a' and last)"),
        (lambda c: c.select(c.table().to_pandas().token == "a", topic="b"), None, "token == 'a' and topic == 'b'"),
        (lambda c: c.select(pc.equal(c.table()["topic"], "a")), None, "topic == 'a'"),
        (lambda c: c.exclude(torch.arange(len(c)) > 5), None, "index <= 5"),
    ],
)
def test_views(choose, where, query, cache):
    expected = cache.table().to_pandas().query(query).index.tolist()
    assert choose(cache).rows.tolist() == expected and expected
    assert where is None or selected(cache.folder.path, where).rows.tolist() == expected


def test_a_mask_that_is_not_the_views_is_refused(cache):
    frame = cache.table().to_pandas()
    for mask in ([1, 2], np.ones(3, bool), frame.sort_values("token").token == "a"):
        with pytest.raises(ActcacheError, match="mask"):
            cache.select(mask)
    with pytest.raises(ActcacheError, match="mask"):
        cache.take(mask)
    with pytest.raises(ActcacheError, match="negative bound"):
        cache.select(**{"tokens.position": slice(-3, None)})


@pytest.mark.parametrize("how", ["mean", "sum", "max", "first", "last"])
def test_pooling(how, cache):
    view = cache.take(np.random.default_rng(0).permutation(len(cache))[:150])
    states, tokens = view.states(2), view.tokens.to_pandas()
    poolings = {"first": lambda h: h[0], "last": lambda h: h[-1], "max": lambda h: h.amax(0)}
    pool = poolings.get(how, lambda h: getattr(h, how)(0))
    rows = [
        tokens[tokens.example_id == name].sort_values("position").index
        for name in view.examples["example_id"].to_pylist()
    ]
    torch.testing.assert_close(view.pool(2, how), torch.stack([pool(states[list(own)]) for own in rows]))


def test_a_stream_is_endless_and_its_batches_are_the_callers(text_cache):
    view = text_cache(dtype="bfloat16").select(last=True)
    expected = view.states(2).float().sum(0)
    stream = view.stream(2, size=50)
    assert iter(stream) is stream
    batches = []
    for batch in islice(stream, 12):
        assert (batch.shape, batch.dtype) == ((50, 32), torch.float32)
        batches.append(batch.clone())
        batch.zero_()
    passes = torch.cat(batches).split(120)
    assert all(torch.allclose(each.sum(0), expected, atol=1e-2) for each in passes)
    assert not torch.equal(passes[0], passes[1])
    assert torch.equal(next(view.stream(2, size=600)).sum(0), next(view.stream(2, size=600)).sum(0))
    assert not torch.equal(next(view.stream(2, size=50, seed=1)), batches[0])
