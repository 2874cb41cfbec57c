"""Copies, cards, and caches from strangers."""

import pytest
import torch

import actcache
from actcache import ActcacheError
from actcache.runtime.hashes import digest
from actcache.store import chunks, copying
from actcache.store.header import read_group, write_group
from actcache.store.parts import to_parquet
from tests.conftest import sentences


@pytest.fixture
def source(loaded, tmp_path):
    for count in (10, 20, 30):
        cache = actcache.extract(loaded("llama"), sentences(count), tmp_path / "source", compress=count == 20)
    return cache


def test_a_copy_resumes_and_fits_the_same_lens(source, tmp_path, monkeypatch):
    commit, commits = copying.commit_part, []

    def failing(*arguments):
        commits.append(arguments[0].name)
        if len(commits) == 2:
            raise OSError("the link is down")
        commit(*arguments)

    monkeypatch.setattr(copying, "commit_part", failing)
    monkeypatch.setattr(copying, "WRITE_THREADS", 0)
    with pytest.raises(OSError, match="link"):
        actcache.copy(source.folder.path, tmp_path / "copy", stages="1,3")
    assert actcache.open(tmp_path / "copy").info()["missing"]
    copy = actcache.copy(source.folder.path, tmp_path / "copy", stages="1,3")
    assert (len(commits), copy.stages, copy.tokens) == (4, [1, 3, 4], source.tokens)
    assert torch.equal(
        *(actcache.lenses.fit_tuned(cache, stages=[3]).translators[3].weight for cache in (source, copy))
    )


def test_a_copy_replaces_nothing_and_passes_on_no_damage(source, loaded, tmp_path):
    actcache.extract(loaded("llama"), sentences(3, seed=5), tmp_path / "other")
    with pytest.raises(ActcacheError, match="holds examples"):
        actcache.copy(source.folder.path, tmp_path / "other")
    actcache.copy(source.folder.path, tmp_path / "other", overwrite=True)
    for name in ("other", "source"):
        next((tmp_path / name).glob("parts/*/stage/c.1.0.0")).write_bytes(b"torn" * 9)
        with pytest.raises(ActcacheError, match="fails its checksum"):
            actcache.copy(source.folder.path, tmp_path / ("other" if name == "other" else "new"))


def test_a_card_is_written_but_never_over_the_users_own(source, tmp_path):
    assert "unembedding" in (tmp_path / "source/README.md").read_text()
    (tmp_path / "README.md").write_text("mine")
    for folder in (tmp_path, tmp_path / "lens"):
        actcache.lenses.logit_lens(source).save(folder)
    assert (tmp_path / "README.md").read_text() == "mine"
    assert "# A logit lens" in (tmp_path / "lens/README.md").read_text()


def forge(folder, **changes):
    """With a checksum that matches, as a stranger could."""
    write_group(folder, read_group(folder)[0] | changes, version=2)


@pytest.mark.parametrize(
    "changes",
    [
        {"rows": 10**9},
        {"rows": 60_000},
        {"chunk_rows": 10**9},
        {"rows": "9"},
        {"files": {"../../../secret": "0"}},
        {"run": 1},
    ],
)
def test_a_part_cannot_declare_what_it_does_not_have(changes, source):
    forge(source.contents.parts[0].folder, **changes)
    with pytest.raises(ActcacheError, match="declares"):
        actcache.open(source.folder.path)


@pytest.mark.parametrize("changes", [{"width": 10**9}, {"layers": 10**12}, {"layers": 2}])
def test_a_header_cannot_declare_any_size(changes, source):
    forge(source.folder, model=read_group(source.folder)[0]["model"] | changes)
    with pytest.raises(ActcacheError, match=r"limits|declares"):
        actcache.open(source.folder.path)


def test_a_table_or_a_chunk_cannot_expand_without_bound(source):
    part = next(part for part in source.contents.parts if part.compressed)
    part.folder.write("stage/c.0.0.0", chunks.Chunk((1 << 11, 1 << 11), "float32").encoded(compress=True))
    with pytest.raises(ActcacheError, match="checksum"):
        source.states(0)
    table = part.table("examples.parquet")
    content = to_parquet(table.set_column(3, "rows", [[10**10] * len(table)]))
    part.folder.write("examples.parquet", content)
    forge(part.folder, files=part.files | {"examples.parquet": digest(content)})
    with pytest.raises(ActcacheError, match="not the table"):
        actcache.open(source.folder.path)


def test_a_selection_is_not_copied_as_the_whole(source, tmp_path):
    with pytest.raises(ActcacheError, match="selection"):
        actcache.copy(source.select(example_id="0"), tmp_path / "copy")
