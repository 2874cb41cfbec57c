"""A part: the states and tables of a run of examples, written once by one writer.

Its group file is written last and commits it. A folder without one is an interrupted write, and no reader
sees it. That one rule gives resume, append and concurrent writers, with no locks.
"""

import os
import re
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from actcache.runtime.folders import Folder
from actcache.runtime.hashes import digest
from actcache.runtime.identity import within
from actcache.runtime.scratch import ByteStore
from actcache.runtime.threads import map_ahead
from actcache.store import chunks
from actcache.store.header import GROUP_FILE, Header, damaged, read_file, read_group, write_group
from actcache.store.prefixes import derive_prefixes

PARTS = "parts"
PART_NAME = re.compile(r"\d{8}T\d{6}-[0-9a-f]{12}")
CHUNK_ROWS = 2048
WRITE_THREADS = 3
# How many small files to ask an object store for at once.
REQUESTS = 16
# A part that declares more rows must have the chunks for them.
TRUSTED_ROWS = 1 << 16
EXAMPLES = "examples.parquet"
TOKENS = "tokens.parquet"
THUMBNAILS = "thumbnails.parquet"
ARRAY_FILE = f"states/{GROUP_FILE}"
CHOICE_COLUMNS = {
    "correct_index": pa.int32(),
    **dict.fromkeys(("label_ids", "content_ids", "letter_ids"), pa.list_(pa.int32())),
}
EXAMPLE_SCHEMA = pa.schema(
    {
        "example_id": pa.string(),
        "digest": pa.string(),
        "group": pa.string(),
        "rows": pa.int64(),
        "images": pa.list_(pa.string()),
        "subjects": pa.list_(pa.string()),
        "columns": pa.large_string(),
        **CHOICE_COLUMNS,
    }
)
TOKEN_SCHEMA = pa.schema(
    {
        "example_id": pa.string(),
        "position": pa.int32(),
        "token_id": pa.int32(),
        "role": pa.string(),
        "last": pa.bool_(),
        "causal": pa.bool_(),
        "next_token_id": pa.int32(),
        "trainable": pa.bool_(),
    }
)
PREFIX = pa.field("prefix", pa.uint64())


@dataclass(frozen=True)
class Part:
    folder: Folder
    header: Header
    rows: int
    chunk_rows: int
    compressed: bool
    files: dict[str, str]
    """The digest of each file but the chunks, which carry their own checksums."""

    @classmethod
    def read(cls, folder: Folder, header: Header) -> "Part":
        fields, _ = read_group(folder)
        if fields.pop("fingerprint") != header.fingerprint:
            raise damaged(folder, GROUP_FILE, "belongs to a cache with other settings")
        if fields.keys() == {"rows", "chunk_rows", "compressed", "files"}:
            part = cls(folder, header, **fields)
            if part._plausible():
                return part
        raise damaged(folder, GROUP_FILE, "declares sizes or files that the part cannot have")

    def _plausible(self) -> bool:
        """A stranger's cache could name any path, and any size for us to allocate."""
        if not (
            within(self.rows, 1 << 31) and within(self.chunk_rows, 2 * CHUNK_ROWS) and isinstance(self.files, dict)
        ):
            return False
        backed = self.rows <= TRUSTED_ROWS or len((self.folder / "states").names()) > self.chunk_count
        return backed and self.files.keys() - {THUMBNAILS} == {ARRAY_FILE, EXAMPLES, TOKENS}

    @property
    def chunk_count(self) -> int:
        """How many chunks each stage has."""
        return -(-self.rows // self.chunk_rows)

    def file(self, name: str) -> bytes:
        content = read_file(self.folder, name)
        if digest(content) != self.files[name]:
            raise damaged(self.folder, name, "is damaged")
        return content

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        content = self.file(name)
        try:
            table = from_parquet(content, None if name == THUMBNAILS else self.rows, columns)
            sizes = table["rows"].to_numpy() if name == EXAMPLES else np.array([len(table)])
            if name == THUMBNAILS or (sizes.sum() == self.rows and 0 < sizes.min() <= sizes.max() <= self.rows):
                return table
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError):
            pass
        raise damaged(self.folder, name, "is not the table that the part declares")

    def prefixes(self) -> np.ndarray:
        """Each row's digest of its prefix. A part that format 1 wrote has none stored."""
        tokens = self.table(TOKENS, [PREFIX.name, "position", "token_id", "role", "causal"])
        if PREFIX.name in tokens.column_names:
            return tokens[PREFIX.name].to_numpy()
        return derive_prefixes(tokens, self.table(EXAMPLES), self.header.settings.get("positions"))

    def chunk(self, stage: int, number: int) -> np.ndarray:
        """[chunk_rows, width]. One from an object store is fetched once."""
        if not self.folder.is_remote:
            return self.fetch(stage, number)[1]
        key = f"{self.folder.identity}/{stage}/{number}"
        downloads = _downloads(os.getpid())
        content, values = self.fetch(stage, number, downloads.get(key))
        downloads.put(key, content)
        return values

    def fetch(self, stage: int, number: int, content: bytes | None = None) -> tuple[bytes, np.ndarray]:
        """A chunk's bytes and its values, checked. Zarr's own reader would fill in for a missing one without a word."""
        name = chunk_name(self.header.stages.index(stage), number)
        shape = self.chunk_rows, self.header.model.width
        content = content or read_file(self.folder, name)
        try:
            return content, chunks.decode(content, shape, self.header.dtype, self.compressed)
        except (RuntimeError, ValueError):
            raise damaged(self.folder, name, "fails its checksum") from None


@cache
def _downloads(_process: int) -> ByteStore:
    """Parts never change and their names are unique, so nothing here goes stale. A forked worker has its own."""
    return ByteStore()


def part_folders(cache: Folder) -> list[Folder]:
    """Oldest first, committed or not. Whatever has another kind of name is not ours."""
    return [cache / PARTS / name for name in (cache / PARTS).names() if PART_NAME.fullmatch(name)]


def committed_parts(cache: Folder, header: Header) -> list[Part]:
    def read(folder: Folder) -> Part | None:
        return Part.read(folder, header) if folder.has(GROUP_FILE) else None

    return list(filter(None, map_ahead(read, part_folders(cache), REQUESTS * cache.is_remote)))


def commit_part(
    folder: Folder, header: Header, rows: int, chunk_rows: int, compressed: bool, tables: dict[str, bytes]
) -> None:
    """Write all that follows the chunks. The record comes only when the disk has the rest."""
    extent = len(header.stages), rows, header.model.width
    files = {ARRAY_FILE: chunks.array_metadata(extent, chunk_rows, header.dtype, compressed)} | tables
    for name, content in files.items():
        folder.write(name, content, durable=False)
    numbers = range(-(-rows // chunk_rows))
    folder.sync([*files, *(chunk_name(slot, number) for slot in range(len(header.stages)) for number in numbers)])
    folder.parent.sync([folder.name])
    shape = {"rows": rows, "chunk_rows": chunk_rows, "compressed": compressed}
    digests = {name: digest(content) for name, content in files.items()}
    write_group(folder, {"fingerprint": header.fingerprint, **shape, "files": digests}, header.version)


def from_parquet(content: bytes, most_rows: int | None = None, columns: list[str] | None = None) -> pa.Table:
    """Raises ValueError for a file that declares far more than its bytes could hold."""
    file = pq.ParquetFile(pa.BufferReader(content))
    most_bytes = (1 << 26) + 1000 * len(content)
    groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    if sum(group.num_rows for group in groups) > (most_rows or 16 * len(content)):
        raise ValueError("too many rows")
    if sum(group.total_byte_size for group in groups) > most_bytes:
        raise ValueError("too many bytes")
    return file.read(columns, use_threads=False)


def to_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    return sink.getvalue().to_pybytes()


def chunk_name(slot: int, number: int) -> str:
    return f"states/c.{slot}.{number}.0"
