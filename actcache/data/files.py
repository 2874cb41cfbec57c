"""Open a user's file, which may be compressed or lie in a zip. A path goes into a zip as if that were a folder."""

import gzip
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO

import fsspec

from actcache.runtime.errors import ActcacheError, first_line

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}


def format_of(path: Path) -> str:
    """Its suffix in lower case, under any compression's."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def zip_of(path: Path) -> Path | None:
    """The zip that the path is, or goes into."""
    return next((each for each in (path, *path.parents) if each.suffix.lower() == ".zip" and each.is_file()), None)


def zip_members(archive: Path) -> list[Path]:
    """Its files, less hidden ones and those that macOS adds."""
    with _unpacking(archive):
        names = [name for name in _opened(archive).namelist() if not name.endswith("/")]
    visible = (name for name in names if not any(part.startswith((".", "__MACOSX")) for part in name.split("/")))
    return [archive / name for name in visible if not name.startswith("/")]


@contextmanager
def open_file(path: Path) -> Iterator[IO[bytes]]:
    archive = zip_of(path)
    with _unpacking(path), _open_member(archive, path) if archive else path.open("rb") as file:
        compression = COMPRESSIONS.get(path.suffix.lower())
        yield fsspec.compression.compr[compression](file, mode="rb")


def _open_member(archive: Path, path: Path) -> IO[bytes]:
    try:
        return _opened(archive).open(path.relative_to(archive).as_posix())
    except KeyError:
        raise FileNotFoundError(path) from None
    except RuntimeError as error:  # It has a password, or an unknown compression.
        raise zipfile.BadZipFile(error) from None


def _opened(archive: Path) -> zipfile.ZipFile:
    return _open_zip(archive.absolute(), archive.stat().st_ctime_ns)


@lru_cache(8)
def _open_zip(archive: Path, _version: int) -> zipfile.ZipFile:
    """Reading the list of a zip of a million images takes seconds."""
    return zipfile.ZipFile(archive)


@contextmanager
def _unpacking(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, zstd.ZstdError, EOFError) as error:
        raise ActcacheError(f"cannot unpack {path}: {first_line(error)}") from None
