"""A folder on any fsspec file system, in which a file appears whole or not at all."""

import io
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from actcache.runtime.errors import ActcacheError, first_line

Location = str | os.PathLike[str]
UNFINISHED = ".partial"
# The file that marks a folder as each thing that is stored.
MARKERS = {"cache": "zarr.json", "lens": "lens.json", "head": "head.json"}
Method = TypeVar("Method", bound=Callable[..., Any])


def _reaching(method: Method) -> Method:
    """Each object store's client has errors of its own, for no credentials, no route and so on."""

    @wraps(method)
    def call(folder: "Folder", *arguments: Any, **options: Any) -> Any:
        try:
            return method(folder, *arguments, **options)
        except (FileNotFoundError, FileExistsError):
            raise
        except Exception as error:
            if folder.is_local:
                raise
            raise ActcacheError(f"cannot reach {folder}: {first_line(error)}") from None

    return cast(Method, call)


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
        try:
            # Other processes write here too. The Hub's client needs its listings, and nobody writes there meanwhile.
            fs, path = fsspec.url_to_fs(
                name, **{"use_listings_cache": False} if re.match(r"(?!hf:)\w+://", name) else {}
            )
        except (ValueError, ImportError) as error:
            raise ActcacheError(f"cannot open {name}: {first_line(error)}") from None
        return cls(fs, path, name.rstrip("/"))

    @classmethod
    def in_memory(cls, label: str) -> "Folder":
        """One that lasts as long as it is referred to. fsspec's own store in memory is global."""
        fs = MemoryFileSystem(skip_instance_cache=True)
        fs.store, fs.pseudo_dirs = {}, [""]
        return cls(fs, "/memory", label)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(self.fs, f"{self.path}/{name}", f"{self.label}/{name}")

    def __str__(self) -> str:
        return self.label

    @property
    def parent(self) -> "Folder":
        return Folder(self.fs, self.path.rpartition("/")[0], self.label.rpartition("/")[0] or ".")

    @property
    def identity(self) -> str:
        """The same however the folder was named."""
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

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @_reaching
    def is_file(self) -> bool:
        return self.fs.isfile(self.path)

    @_reaching
    def has(self, name: str) -> bool:
        return self.fs.exists(f"{self.path}/{name}")

    @_reaching
    def names(self) -> list[str]:
        """What the folder holds, less the leftovers of interrupted writes."""
        try:
            paths = self.fs.ls(self.path, detail=False, refresh=True)
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths if not path.endswith(UNFINISHED))

    @_reaching
    def read(self, name: str) -> bytes:
        if not self.is_local:
            return self.fs.cat_file(f"{self.path}/{name}")
        with io.FileIO(f"{self.path}/{name}") as file:  # A cache has thousands of small files, and fsspec costs more.
            return file.readall()

    def read_json(self, name: str) -> Any:
        return json.loads(self.read(name))

    @_reaching
    def write(self, name: str, content: bytes | memoryview, *, replace: bool = True) -> None:
        """Write atomically. Without `replace`, the first writer wins and others get FileExistsError."""
        if not self.is_local:
            self.fs.pipe_file(f"{self.path}/{name}", bytes(content), mode="overwrite" if replace else "create")
            return
        target = Path(self.path, name)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f"{target.name}.{uuid.uuid4().hex}{UNFINISHED}")
        try:
            draft.write_bytes(content)
            (os.replace if replace else _place_first)(draft, target)
        finally:
            draft.unlink(missing_ok=True)

    def write_json(self, name: str, value: Any, *, replace: bool = True) -> None:
        self.write(name, (json.dumps(value, indent=2) + "\n").encode(), replace=replace)

    @_reaching
    def remove(self, name: str) -> None:
        # LocalFileSystem.rm would take brackets in the path for a glob.
        path = Path(self.path, name)
        if self.is_local and path.is_dir():
            shutil.rmtree(path)
        elif self.is_local:
            path.unlink(missing_ok=True)
        elif self.has(name):
            self.fs.rm(f"{self.path}/{name}", recursive=True)

    def free_bytes(self) -> int | None:
        if not self.is_local:
            return None
        path = Path(self.path)
        return shutil.disk_usage(next(place for place in (path, *path.parents) if place.exists())).free

    def require_vacant(self, name: str, overwrite: bool) -> None:
        """Refuse to replace the finished work that the file `name` marks, unless asked to."""
        if self.is_file():
            raise ActcacheError(f"{self} is a file; name a folder")
        if self.has(name) and not overwrite:
            raise ActcacheError(f"{self}/{name} exists; choose another folder or pass --overwrite")

    def require_room(self, kind: str, overwrite: bool) -> None:
        """For one of the kinds in MARKERS. Even with `overwrite`, it never replaces another kind."""
        self.require_vacant(MARKERS[kind], overwrite)
        for other, marker in MARKERS.items():
            if other != kind and self.has(marker):
                raise ActcacheError(f"{self} is a {other}; give the {kind} a folder of its own")


def local_file(location: Location) -> Path:
    if "://" in os.fspath(location):
        raise ActcacheError("this writes a local file; give a path, not a URL")
    return Path(location)


def _place_first(draft: Path, target: Path) -> None:
    try:
        os.link(draft, target)
    except OSError:  # The target exists, or the file system has no hard links.
        if target.exists():
            raise FileExistsError(target) from None
        draft.replace(target)
