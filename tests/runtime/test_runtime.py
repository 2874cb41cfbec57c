import os

import pytest

from actcache import ActcacheError
from actcache.runtime.folders import Folder
from actcache.runtime.splits import split_groups
from actcache.runtime.stages import choose_stages, format_stages


def test_stage_lists():
    assert choose_stages("8, 0,20-22,21", range(30), "it") == [0, 8, 20, 21, 22]
    assert format_stages([0, 8, 20, 21, 22]) == "0,8,20-22"


@pytest.mark.parametrize("spec", ["30", "0-99999999999999", "-1", "5-2", "a", "", "1,,2", [], [-1]])
def test_bad_stage_lists(spec):
    with pytest.raises(ActcacheError, match="stage"):
        choose_stages(spec, range(30), "it")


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
    split = split_groups("abcdef", 0, ties=[("d", "x"), ("c", "b"), ("x", "c"), ("a", "d")])
    assert sorted(map(sorted, split)) == [["a", "b", "c", "d"], ["e"], ["f"]]


def test_overwrite_replaces_only_the_same_kind_of_thing(tmp_path):
    folder = Folder.at(tmp_path)
    folder.write("lens.json", b"{}")
    folder.require_room("lens", overwrite=True)
    with pytest.raises(ActcacheError, match="--overwrite"):
        folder.require_room("lens", overwrite=False)
    with pytest.raises(ActcacheError, match="is a lens; give the head"):
        folder.require_room("head", overwrite=True)
