"""Damage is found, named, never read as data, and repaired by the next extract."""

import shutil

import pytest

import actcache
from actcache.runtime.errors import DamageError
from tests.plain import relative_error


def flip(path):
    content = bytearray(path.read_bytes())
    content[content.find(b"checksum") + 14 if path.name == "manifest.parquet" else len(content) * 2 // 3] ^= 4
    path.write_bytes(content)


HARMS = {
    "flipped": flip,
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "empty": lambda path: path.write_bytes(b""),
    "missing": lambda path: path.unlink(),
}
FILES = [
    "parts/*/stage/c.2.0.0",
    "parts/*/tokens.parquet",
    "parts/*/examples.parquet",
    "parts/*/thumbnails.parquet",
    "parts/*/zarr.json",
    "manifest.parquet",
    "readout.safetensors",
    "tokenizer.json",
]


@pytest.fixture(scope="module")
def records(images):
    return [{"prompt": f"question {number}", "image": images[number]} for number in range(2)]


@pytest.fixture(scope="module")
def sound(loaded, records, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    actcache.extract(loaded("idefics3"), records[:1], folder)
    return actcache.extract(loaded("idefics3"), records, folder)


def read_everything(folder):
    cache = actcache.open(folder)
    return cache.states(2), cache.tokens, cache.readout, cache.tokenizer, [cache.thumbnails(name) for name in "01"]


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("pattern", FILES)
def test_damage(pattern, harm, sound, loaded, records, tmp_path):
    shutil.copytree(sound.folder.path, tmp_path, dirs_exist_ok=True)
    victim, *others = sorted(tmp_path.glob(pattern))
    HARMS[harm](victim)
    with pytest.raises(DamageError):
        read_everything(tmp_path)
    (problem,) = actcache.verify(tmp_path).problems
    assert ("has lost 1 of its 2" if (victim.name, harm) == ("zarr.json", "missing") else str(victim)) in problem
    assert actcache.verify(tmp_path, repair=True).problems == [problem]
    assert all(other.exists() for other in others)
    cache = actcache.extract(loaded("idefics3"), records, tmp_path)
    assert relative_error(read_everything(tmp_path)[0], sound.states(2)) < 1e-4
    assert cache.tokens == sound.tokens
    assert actcache.verify(tmp_path) == (2, [], 0)


def test_a_changed_header_is_damage(sound, tmp_path):
    shutil.copytree(sound.folder.path, tmp_path, dirs_exist_ok=True)
    header = tmp_path / "zarr.json"
    header.write_text(header.read_text().replace('"layers": 4', '"layers": 3'))
    with pytest.raises(DamageError, match="checksum"):
        actcache.open(tmp_path)
