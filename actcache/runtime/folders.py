"""A folder on any fsspec file system, in which a file appears whole or not at all.

A file is absent only if the file system says so. Any other failure to look is a `StorageError`: fsspec's own
`exists` and `isfile` answer "no" to a stale handle or a 503, and so they are never called.
"""

import io
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from actcache.runtime.errors import ActcacheError, StorageError, first_line

Location = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"
ABSENT = (FileNotFoundError, NotADirectoryError)


@dataclass(frozen=True)
class Folder:
    fs: fsspec.AbstractFileSystem
    path: str
    label: str
    """The folder as the user named it, for messages."""

    @classmethod
    def at(cls, location: Location) -> "Folder":
        name = os.fspath(location)
        if re.search(r"://[^/]*:[^@]*@|://.*\?.*=", name):  # The URL goes into messages, and libraries echo it.
            raise ActcacheError("a URL must hold no password or signature; put credentials in the environment")
        # Other processes write here too. The Hub's client needs its listings, and nobody writes there meanwhile.
        options = {"use_listings_cache": False} if re.match(r"(?!hf:)\w+://", name) else {}
        try:
            fs, path = fsspec.url_to_fs(name, **options)
        except (ValueError, ImportError) as error:
            raise ActcacheError(f"cannot open {name}: {first_line(error)}") from None
        return cls(fs, path, name.rstrip("/"))

    @classmethod
    def in_memory(cls, label: str) -> "Folder":
        """A folder that lasts as long as it is referred to. fsspec's own store in memory is global."""
        fs = MemoryFileSystem(skip_instance_cache=True)
        fs.store = {}
        fs.pseudo_dirs = [""]
        return cls(fs, "/memory", label)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.fs, f"{self.path}/{name}", f"{self.label}/{name}")

    def __str__(self) -> str:
        return self.label

    @property
    def parent(self) -> "Folder":
        return Folder(self.fs, self.path.rpartition("/")[0], self.label.rpartition("/")[0] or ".")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def identity(self) -> str:
        """A path or URL that is the same however the folder was named."""
        return os.path.realpath(self.path) if self.is_local else self.fs.unstrip_protocol(self.path).rstrip("/")

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_remote(self) -> bool:
        return not isinstance(self.fs, LocalFileSystem | MemoryFileSystem)

    @property
    def readers(self) -> int:
        """How many threads should read ahead. On two cores, local files come fastest without any."""
        return 4 if self.is_remote or (os.cpu_count() or 1) > 2 else 0

    def contains(self, other: "Folder") -> bool:
        """Whether `other` is this folder or lies within it, once links are followed."""
        return f"{other.identity}/".startswith(f"{self.identity}/")

    def is_file(self) -> bool:
        return self._type() == "file"

    def has(self, name: str) -> bool:
        return (self / name)._type() is not None

    def names(self) -> list[str]:
        """What the folder holds, less the leftovers of interrupted writes."""
        try:
            with self._reaching("list"):
                # fsspec's listing of a local folder looks at every entry, and drops those that fail.
                paths = os.listdir(self.path) if self.is_local else self.fs.ls(self.path, detail=False, refresh=True)  # noqa: PTH208
        except ABSENT:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths if not path.endswith(PARTIAL_SUFFIX))

    def read(self, name: str) -> bytes:
        path = f"{self.path}/{name}"
        with self._reaching(f"read {name} in"):
            if not self.is_local:
                return self.fs.cat_file(path)
            with io.FileIO(path) as file:  # A cache has thousands of small files, and fsspec costs more.
                return file.readall()

    def read_json(self, name: str) -> Any:
        return json.loads(self.read(name))

    def write(self, name: str, content: bytes | memoryview, *, replace: bool = True, durable: bool = True) -> None:
        """Write atomically.

        Without `replace`, the first writer wins and others get FileExistsError. Without `durable`, a power cut may
        empty the file until `sync` is called for it.
        """
        self.require_writable()
        if self.is_local:
            self.write_pieces(name, [content], replace=replace, durable=durable)
            return
        with self._reaching(f"write {name} in"):
            self.fs.pipe_file(f"{self.path}/{name}", bytes(content), mode="overwrite" if replace else "create")

    def write_pieces(
        self, name: str, pieces: Iterable[bytes | memoryview], *, replace: bool = True, durable: bool = True
    ) -> None:
        """The same in a local folder, for content that comes a piece at a time."""
        target = Path(self.path, name)
        partial = target.with_name(f"{target.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
        with self._reaching(f"write {name} in"):
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    file.writelines(pieces)
                if durable:
                    _sync(partial)
                if replace:
                    partial.replace(target)
                else:
                    _place_first(partial, target)
            finally:
                partial.unlink(missing_ok=True)
            if durable:
                _sync(target.parent)

    def write_json(self, name: str, value: Any, *, replace: bool = True) -> None:
        self.write(name, (json.dumps(value, indent=2) + "\n").encode(), replace=replace)

    def sync(self, names: Iterable[str]) -> None:
        """Wait until the files, and the folders that list them, are on the disk."""
        if not self.is_local:
            return
        paths = [Path(self.path, name) for name in names]
        with self._reaching("write to"):
            for path in [*paths, *{path.parent for path in paths}]:
                _sync(path)

    def move(self, name: str, target: "Folder") -> None:
        """Move a file or a folder to the same name in `target`, on this file system. A file there is replaced."""
        self.require_writable()
        with self._reaching(f"move {name} from"):
            if self.is_local:
                Path(target.path, name).parent.mkdir(parents=True, exist_ok=True)
                Path(self.path, name).replace(Path(target.path, name))
                return
            for path in self.fs.find(f"{self.path}/{name}"):
                self.fs.cp_file(path, target.path + path.removeprefix(self.path))
        self.remove(name)

    def remove(self, name: str) -> None:
        self.require_writable()
        entry = self / name
        kind = entry._type()
        with suppress(*ABSENT), self._reaching(f"remove {name} from"):
            if not self.is_local:
                if kind:
                    self.fs.rm(entry.path, recursive=True)
            # LocalFileSystem.rm would take brackets in the path for a glob.
            elif kind == "directory" and not Path(entry.path).is_symlink():
                shutil.rmtree(entry.path)
            else:
                Path(entry.path).unlink()

    def free_bytes(self) -> int | None:
        if not self.is_local:
            return None
        path = Path(self.path)
        nearest = next(place for place in (path, *path.parents) if place.exists())
        return shutil.disk_usage(nearest).free

    def require_writable(self) -> None:
        if self.label.startswith("hf://") and not self.label.startswith("hf://buckets/"):
            raise ActcacheError(
                f"cannot write to {self}: the Hub would make a commit of every file, and allows few an hour; "
                "write to a local folder, then `hf upload` it"
            )

    def _type(self) -> str | None:
        """What is at this path: "file", "directory", or None for nothing."""
        try:
            with self._reaching("look at"):
                return self.fs.info(self.path)["type"]
        except ABSENT:
            return None

    @contextmanager
    def _reaching(self, action: str) -> Iterator[None]:
        """Each object store's client has errors of its own, for no credentials, no route and so on."""
        try:
            yield
        except (*ABSENT, FileExistsError, MemoryError, ActcacheError):
            raise
        except Exception as error:
            raise StorageError(f"cannot {action} {self}: {first_line(error)}") from None


def _sync(path: Path) -> None:
    if os.name == "nt":  # Windows flushes neither a folder nor a file that is open for reading.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _place_first(partial: Path, target: Path) -> None:
    try:
        os.link(partial, target)
    except OSError:  # The target exists, or the file system has no hard links.
        if target.exists():
            raise FileExistsError(target) from None
        partial.replace(target)
