"""A part: the states and tables of a run of examples, written once by one writer.

Its group file is written last and commits it. A folder without one is an interrupted write, and no reader
sees it. That one rule gives resume, append and concurrent writers, with no locks.
"""

import math
import time
import uuid
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from actcache.runtime.errors import RowError
from actcache.runtime.folders import Folder
from actcache.runtime.hashes import digest
from actcache.runtime.threads import map_ahead
from actcache.store import chunks
from actcache.store.header import GROUP_FILE, ROLES, Header, damaged, read_file, read_group, within, write_group
from actcache.store.spool import spool

PARTS = "parts"
CHUNK_ROWS = 2048
WRITE_THREADS = 3
# How many small files to ask an object store for at once.
REQUESTS = 16
# A part that declares more rows must have the chunks for them.
TRUSTED_ROWS = 1 << 16
EXAMPLES, TOKENS, THUMBNAILS = "examples.parquet", "tokens.parquet", "thumbnails.parquet"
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


class Entry(NamedTuple):
    """One example, ready to store."""

    example: dict[str, Any]
    """Its row of the example table, less `rows`."""
    tokens: dict[str, np.ndarray]
    """Its rows of the token table, less `example_id`. A role is an index into ROLES, and -1 is null."""
    states: np.ndarray
    """[stages, rows, width], in the cache's encoding."""
    thumbnails: dict[str, bytes]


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
        fields = read_group(folder)
        if fields.pop("fingerprint") != header.fingerprint:
            raise damaged(folder, GROUP_FILE, "belongs to a cache with other settings")
        part = cls(folder, header, **fields) if fields.keys() == {"rows", "chunk_rows", "compressed", "files"} else None
        if not (part and part._plausible()):
            raise damaged(folder, GROUP_FILE, "declares sizes or files that the part cannot have")
        return part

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
        try:
            table = from_parquet(self.file(name), None if name == THUMBNAILS else self.rows, columns)
            sizes = table["rows"].to_numpy() if name == EXAMPLES else np.array([len(table)])
            if name == THUMBNAILS or (sizes.sum() == self.rows and 0 < sizes.min() <= sizes.max() <= self.rows):
                return table
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError):
            pass
        raise damaged(self.folder, name, "is not the table that the part declares")

    def chunk(self, stage: int, number: int) -> np.ndarray:
        """[chunk_rows, width]. One from an object store is fetched once."""
        if not self.folder.is_remote:
            return self.fetch(stage, number)[1]
        key = f"{self.folder.identity}/{stage}/{number}"
        content, values = self.fetch(stage, number, spool().get(key))
        spool().put(key, content)
        return values

    def fetch(self, stage: int, number: int, content: bytes | None = None) -> tuple[bytes, np.ndarray]:
        """A chunk's bytes and its values, checked. Zarr's own reader would fill in for a missing one without a word."""
        name, shape = chunk_name(self.header.stages.index(stage), number), (self.chunk_rows, self.header.model.width)
        content = content or read_file(self.folder, name)
        try:
            return content, chunks.decode(content, shape, self.header.dtype, self.compressed)
        except (RuntimeError, ValueError):
            raise damaged(self.folder, name, "fails its checksum") from None


def part_folders(cache: Folder) -> list[Folder]:
    """Oldest first, committed or not."""
    return [cache / PARTS / name for name in (cache / PARTS).names() if name != GROUP_FILE and name[0] != "."]


def committed_parts(cache: Folder, header: Header) -> list[Part]:
    def read(folder: Folder) -> Part | None:
        return Part.read(folder, header) if folder.has(GROUP_FILE) else None

    return list(filter(None, map_ahead(read, part_folders(cache), REQUESTS * cache.is_remote)))


def write_part(cache: Folder, header: Header, entries: list[Entry], compress: bool) -> None:
    name = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:12]}"
    folder = cache / PARTS / name
    rows = sum(entry.states.shape[1] for entry in entries)
    chunk_rows = math.ceil(rows / max(1, round(rows / CHUNK_ROWS)))  # Equal chunks waste no padding.
    try:
        _write_chunks(folder, header, entries, chunk_rows, compress)
        tables = {name: to_parquet(table) for name, table in _tables(entries).items()}
        commit_part(folder, header, rows, chunk_rows, compress, tables)
    except Exception:
        (cache / PARTS).remove(name)  # On a full disk, this gives the space back.
        raise


def commit_part(
    folder: Folder, header: Header, rows: int, chunk_rows: int, compressed: bool, tables: dict[str, bytes]
) -> None:
    """Write all that follows the chunks."""
    extent = len(header.stages), rows, header.model.width
    files = {ARRAY_FILE: chunks.array_metadata(extent, chunk_rows, header.dtype, compressed)} | tables
    for name, content in files.items():
        folder.write(name, content)
    shape = {"rows": rows, "chunk_rows": chunk_rows, "compressed": compressed}
    digests = {name: digest(content) for name, content in files.items()}
    write_group(folder, {"fingerprint": header.fingerprint, **shape, "files": digests})


def from_parquet(content: bytes, most_rows: int | None = None, columns: list[str] | None = None) -> pa.Table:
    """Raises ValueError for a file that declares far more than its bytes could hold."""
    file, most_bytes = pq.ParquetFile(pa.BufferReader(content)), (1 << 26) + 1000 * len(content)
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


def _write_chunks(folder: Folder, header: Header, entries: list[Entry], chunk_rows: int, compress: bool) -> None:
    width = header.model.width

    def write_stage(slot: int) -> None:
        pieces, stage = [entry.states[slot] for entry in entries], header.stages[slot]
        for number, chunk in enumerate(chunks.assemble(pieces, (chunk_rows, width), header.dtype)):
            if not chunks.finite(chunk):
                culprit = next(entry for entry in entries if not chunks.finite(entry.states[slot]))
                name = culprit.example["example_id"]
                raise RowError(f"example {name!r}", f"the model's state at stage {stage} is not finite")
            folder.write(chunk_name(slot, number), chunks.encode(chunk, compress))

    list(map_ahead(write_stage, range(len(header.stages)), WRITE_THREADS))


def chunk_name(slot: int, number: int) -> str:
    return f"states/c.{slot}.{number}.0"


def _tables(entries: list[Entry]) -> dict[str, pa.Table]:
    counts = [entry.states.shape[1] for entry in entries]
    listed = [entry.example | {"rows": count} for entry, count in zip(entries, counts, strict=True)]
    examples = pa.Table.from_pylist(listed, EXAMPLE_SCHEMA)
    tokens = {name: np.concatenate([entry.tokens[name] for entry in entries]) for name in entries[0].tokens}
    tokens["example_id"] = examples["example_id"].take(np.repeat(np.arange(len(entries)), counts))
    tokens["role"] = pa.array(ROLES).take(tokens["role"])
    tokens["next_token_id"] = pa.array(tokens["next_token_id"], mask=tokens["next_token_id"] < 0)
    tables = {EXAMPLES: examples, TOKENS: pa.table(tokens).select(TOKEN_SCHEMA.names).cast(TOKEN_SCHEMA)}
    if pictures := {name: jpeg for entry in entries for name, jpeg in entry.thumbnails.items()}:
        tables[THUMBNAILS] = pa.table({"image": list(pictures), "jpeg": list(pictures.values())})
    return tables
