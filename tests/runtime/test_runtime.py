import os

import pytest

from actcache import ActcacheError
from actcache.runtime.folders import Folder
from actcache.runtime.stages import choose_stages, format_stages
from actcache.stats.splits import Origins, split_examples
from tests.conftest import split_groups


def test_stage_lists():
    assert choose_stages("8, 0,20-22,21", range(30), "it", 29) == [0, 8, 20, 21, 22]
    assert choose_stages("-30,-3--1", range(30), "it", 29) == [0, 27, 28, 29]
    assert format_stages([0, 8, 20, 21, 22]) == "0,8,20-22"


@pytest.mark.parametrize("spec", ["30", "0-99999999999999", "-31", "5-2", "a", "", "1,,2", [], [-31], [1.5]])
def test_bad_stage_lists(spec):
    with pytest.raises(ActcacheError, match="stage"):
        choose_stages(spec, range(30), "it", 29)


@pytest.mark.parametrize("count", [3, 4, 100])
def test_a_split_is_a_seeded_partition_with_no_empty_set(count):
    groups = [str(number) for number in range(count)]
    split = split_groups(groups, seed=1)
    assert all(split)
    assert sorted(group for share in split for group in share) == sorted(groups)
    assert split == split_groups(groups[::-1] * 2, seed=1)
    assert any(split != split_groups(groups, seed) for seed in range(2, 6))


@pytest.mark.parametrize("hard_links", [True, False])
def test_the_first_writer_wins(hard_links, tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    folder = Folder.at(tmp_path / "a [1]")
    folder.write("file", b"first", replace=False)
    with pytest.raises(FileExistsError):
        folder.write("file", b"second", replace=False)
    assert (folder.names(), folder.read("file")) == (["file"], b"first")


def test_ties_are_transitive():
    split = split_examples(Origins.of(list("abcdef"), [["1"], ["2"], ["2", "3"], ["3", "1"], ["4"], []]), 0)
    assert sorted(map(sorted, split)) == [["a", "b", "c", "d"], ["e"], ["f"]]
