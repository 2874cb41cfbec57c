"""The one rule for where a command may write.

1. What actcache did not write is never replaced or removed, even with `--overwrite`.
2. An input is never an output.
3. Finished work is replaced only with `--overwrite`, and stays until the new result is whole.

A result of several files has a record, such as `lens.json`, that lists them. A lone file has a hidden receipt.
"""

import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from actcache.runtime import drafts
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.hashes import RunningDigest, digest

# The record that marks a folder as each thing that is stored. One folder holds one of them.
MARKERS = {"cache": "zarr.json", "lens": "lens.json", "head": "head.json"}


@dataclass(frozen=True)
class Output:
    """A folder that has been checked for a result of several files."""

    folder: Folder
    record: str
    overwrite: bool
    inputs: tuple[Any, ...]

    @classmethod
    def claim(
        cls, location: Location, record: str, names: Iterable[str], *, overwrite: bool, inputs: Iterable[Any] = ()
    ) -> "Output":
        """Check, before the work begins, that `record` and the files `names` may be written.

        `inputs` are what the job reads. Those that are not paths, URLs or folders are ignored.
        """
        folder = Folder.at(location)
        require_folder(folder, record)
        output = cls(folder, record, overwrite, tuple(inputs))
        output.require_free(names)
        return output

    def draft(self, job: str | None = None) -> "Draft":
        """Where the result is put together. A later run that gives the same `job` finds what this one finished."""
        return Draft(self, job or uuid.uuid4().hex)

    def require_free(self, names: Iterable[str]) -> list[str]:
        """Check that the files may be written, and return those of the result that is there now."""
        present = set(self.folder.names())
        owned = owned_files(self.folder, self.record)
        wanted = {*names, self.record}
        require_not_inputs([self.folder, *(self.folder / name for name in {*wanted, *owned})], self.inputs)
        if owned and not self.overwrite:
            raise _exists(self.folder / self.record)
        if strangers := sorted((wanted & present).difference(owned)):
            raise not_ours(self.folder / strangers[0])
        return owned


@dataclass(frozen=True)
class Draft:
    """A result in the making, and the one way in which a job resumes: it skips what its draft already has."""

    output: Output
    job: str
    digests: dict[str, str] = field(default_factory=dict)
    """Of the files that this process has written, by name."""

    @property
    def folder(self) -> Folder:
        return drafts.draft_folder(self.output.folder, self.output.record, self.job)

    def has(self, name: str) -> bool:
        return self.folder.has(name)

    def write(self, name: str, content: bytes) -> None:
        self.folder.write(name, content)
        self.digests[name] = digest(content)

    def read(self, name: str) -> bytes:
        """A file that this run, an earlier run or another rank has written."""
        if not self.has(name):
            raise ActcacheError(
                f"the ranks do not share one input and one {self.output.folder}; use a shared file system or a URL"
            )
        return self.folder.read(name)

    def publish(self, names: Sequence[str], record: dict[str, Any], outdated: Sequence[str] = ()) -> None:
        """Make these files and their record the folder's result. The old result's files go, and so do `outdated`."""
        output = self.output
        self.folder.write_json(output.record, record)
        owned = output.require_free(names)
        drafts.publish(output.folder, output.record, self.job, names, [*owned, *outdated])


@dataclass(frozen=True)
class OutputFile:
    """A path that has been checked for a result of one file."""

    folder: Folder
    name: str

    @classmethod
    def claim(cls, location: Location, *, overwrite: bool, inputs: Iterable[Any] = ()) -> "OutputFile":
        if "://" in os.fspath(location):
            raise ActcacheError("this writes a local file; give a path, not a URL")
        target = Folder.at(location)
        require_not_inputs([target], inputs)
        output = cls(target.parent, target.name)
        if output.folder.is_file():
            raise ActcacheError(f"{output.folder} is a file; name a folder")
        if output.folder.has(output.name):
            if os.path.isdir(target.path):  # noqa: PTH112
                raise ActcacheError(f"{target} is a folder; name a file")
            content = output.folder.read(output.name)
            if content and digest(content) not in output._receipts():
                raise not_ours(target)
            if not overwrite:
                raise _exists(target)
        return output

    def write(self, content: bytes) -> None:
        self.write_pieces([content])

    def write_pieces(self, pieces: Iterable[bytes]) -> None:
        """Without holding them all. If they end in an error, what was there stays."""

        def with_receipt() -> Iterator[bytes]:
            running = RunningDigest()
            for piece in pieces:
                running.add(piece)
                yield piece
            # The receipt comes before the file and keeps the old digest, so that it holds wherever this is interrupted.
            receipts = [*self._receipts()[-8:], running.result()]
            self.folder.write(self._receipt_file, "\n".join(receipts).encode())

        self.folder.write_pieces(self.name, with_receipt())

    @property
    def _receipt_file(self) -> str:
        return f"{drafts.WORK_FOLDER}/{self.name}.receipt"

    def _receipts(self) -> list[str]:
        if not self.folder.has(self._receipt_file):
            return []
        return self.folder.read(self._receipt_file).decode(errors="replace").split()


def require_folder(folder: Folder, record: str) -> None:
    """Check that the place is a folder, or free for one, and holds no other kind of stored thing."""
    folder.require_writable()
    if folder.is_file():
        raise ActcacheError(f"{folder} is a file; name a folder")
    drafts.finish_publishing(folder, record)
    kind = next((kind for kind, marker in MARKERS.items() if marker == record), None)
    for other, marker in MARKERS.items():
        if kind not in (None, other) and folder.has(marker):
            raise ActcacheError(f"{folder} is a {other}; give the {kind} a folder of its own")


def require_not_inputs(targets: Iterable[Folder], inputs: Iterable[Any]) -> None:
    places = [Folder.at(each) if isinstance(each, str | os.PathLike) else each for each in inputs]
    read = {place.identity for place in places if isinstance(place, Folder)}
    for target in targets:
        if target.identity in read:
            raise ActcacheError(f"{target} is an input, so it cannot be the output too; choose another")


def owned_files(folder: Folder, record: str) -> list[str]:
    """The record and the files that it lists, if actcache wrote it. Otherwise nothing."""
    if not (folder / record).is_file():
        return []
    try:
        fields = folder.read_json(record)
        checksummed = "format_version" in fields and "checksum" in fields
        is_report = any(name.endswith("_left_out") for name in fields)
        listed = set(fields["files"])
    except (ValueError, KeyError, TypeError, AttributeError):
        return []
    if not (checksummed or is_report):
        return []
    return [record, *listed.intersection(folder.names())]


def not_ours(path: Folder) -> ActcacheError:
    return ActcacheError(
        f"{path} exists and is not as actcache wrote it, so it is never replaced; choose another output, or remove it"
    )


def _exists(path: Folder) -> ActcacheError:
    return ActcacheError(f"{path} exists; choose another output or pass --overwrite")
