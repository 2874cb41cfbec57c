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
from actcache.store.header import GROUP_FILE, ROLES, Header, damaged, read_file, read_group, write_group

PARTS = "parts"
CHUNK_ROWS = 2048
WRITE_THREADS = 3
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
        return cls(folder, header, **fields)

    @property
    def chunk_count(self) -> int:
        """How many chunks each stage has."""
        return -(-self.rows // self.chunk_rows)

    def file(self, name: str) -> bytes:
        content = read_file(self.folder, name)
        if digest(content) != self.files[name]:
            raise damaged(self.folder, name, "is damaged")
        return content

    def table(self, name: str) -> pa.Table:
        return pq.ParquetFile(pa.BufferReader(self.file(name))).read(use_threads=False)

    def chunk(self, stage: int, number: int) -> np.ndarray:
        """[chunk_rows, width]. Zarr's own reader would fill in for a missing chunk without a word."""
        name = _chunk_name(self.header.stages.index(stage), number)
        content = read_file(self.folder, name)
        try:
            return chunks.decode(content, self.header.dtype, self.compressed).reshape(
                self.chunk_rows, self.header.model.width
            )
        except (RuntimeError, ValueError):
            raise damaged(self.folder, name, "fails its checksum") from None


def part_folders(cache: Folder) -> list[Folder]:
    """Oldest first, committed or not."""
    return [cache / PARTS / name for name in (cache / PARTS).names() if name != GROUP_FILE and name[0] != "."]


def committed_parts(cache: Folder, header: Header) -> list[Part]:
    return [Part.read(folder, header) for folder in part_folders(cache) if folder.has(GROUP_FILE)]


def write_part(cache: Folder, header: Header, entries: list[Entry], compress: bool) -> None:
    name = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:12]}"
    folder = cache / PARTS / name
    rows = sum(entry.states.shape[1] for entry in entries)
    chunk_rows = math.ceil(rows / max(1, round(rows / CHUNK_ROWS)))  # Equal chunks waste no padding.
    try:
        _write_chunks(folder, header, entries, chunk_rows, compress)
        extent = len(header.stages), rows, header.model.width
        files = {ARRAY_FILE: chunks.array_metadata(extent, chunk_rows, header.dtype, compress)}
        files |= {name: to_parquet(table) for name, table in _tables(entries).items()}
        for file, content in files.items():
            folder.write(file, content)
        shape = {"rows": rows, "chunk_rows": chunk_rows, "compressed": compress}
        digests = {file: digest(content) for file, content in files.items()}
        write_group(folder, {"fingerprint": header.fingerprint, **shape, "files": digests})
    except Exception:
        (cache / PARTS).remove(name)  # On a full disk, this gives the space back.
        raise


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
            folder.write(_chunk_name(slot, number), chunks.encode(chunk, compress))

    list(map_ahead(write_stage, range(len(header.stages)), WRITE_THREADS))


def _chunk_name(slot: int, number: int) -> str:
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
