"""A part: the states and tables of a run of examples, written once by one writer.

Its group file is written last and commits it. A folder without one is an interrupted write, and no reader
sees it. That one rule gives resume, append and concurrent writers, with no locks.
"""

import os
import re
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from actcache.runtime.folders import Folder
from actcache.runtime.hashes import digest
from actcache.runtime.identity import within
from actcache.runtime.scratch import ByteStore
from actcache.runtime.threads import map_ahead
from actcache.store import chunks
from actcache.store.arrays import CHUNK_ROWS, Array, chunks_of, site_arrays, with_scales
from actcache.store.header import GROUP_FILE, Header, damaged, read_file, read_group, write_group
from actcache.store.prefixes import derive_prefixes

PARTS = "parts"
PART_NAME = re.compile(r"\d{8}T\d{6}-[0-9a-f]{12}")
WRITE_THREADS = 3
# How many small files to ask an object store for at once.
REQUESTS = 16
# A part that declares more nodes must have the chunks for them.
TRUSTED_NODES = 1 << 16
# Of a part whose rows share nodes.
MOST_SHARING_ROWS = 1 << 25
EXAMPLES = "examples.parquet"
TOKENS = "tokens.parquet"
THUMBNAILS = "thumbnails.parquet"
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
        "lead_probability": pa.float32(),
        "lead_rival": pa.int32(),
        "reply": pa.string(),
        "finished": pa.bool_(),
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
        "generated": pa.bool_(),
        "image": pa.int32(),
        "box": pa.list_(pa.float32()),
    }
)
PREFIX = pa.field("prefix", pa.uint64())
NODE = pa.field("node", pa.int32())
# The values of the columns that format 1 lacks.
ABSENT_AS = {"generated": False} | dict.fromkeys(
    ("image", "box", "lead_probability", "lead_rival", "reply", "finished")
)


@dataclass(frozen=True)
class Part:
    folder: Folder
    header: Header
    rows: int
    nodes: int
    """How many distinct states the rows have."""
    chunk_rows: int
    compressed: bool
    files: dict[str, str]
    """The digest of each file but the chunks, which carry their own checksums."""

    @classmethod
    def read(cls, folder: Folder, header: Header) -> "Part":
        fields, _ = read_group(folder)
        if fields.pop("fingerprint") != header.fingerprint:
            raise damaged(folder, GROUP_FILE, "belongs to a cache with other settings")
        if header.version == 1:
            fields["nodes"] = fields.get("rows")
        if fields.keys() == {"rows", "nodes", "chunk_rows", "compressed", "files"}:
            part = cls(folder, header, **fields)
            if part._plausible():
                return part
        raise damaged(folder, GROUP_FILE, "declares sizes or files that the part cannot have")

    def _plausible(self) -> bool:
        """A stranger's cache could name any path, and any size for us to allocate."""
        if not (within(self.nodes, 1 << 31) and within(self.chunk_rows, 2 * CHUNK_ROWS)):
            return False
        if not (within(self.rows, max(self.nodes, MOST_SHARING_ROWS)) and isinstance(self.files, dict)):
            return False
        first = self.arrays[0]
        backed = self.nodes <= TRUSTED_NODES or len((self.folder / first.name).names()) > first.chunk_count
        described = {array.metadata_file for array in with_scales(self.arrays)}
        return backed and self.nodes <= self.rows and self.files.keys() - {THUMBNAILS} == {*described, EXAMPLES, TOKENS}

    @cached_property
    def arrays(self) -> list[Array]:
        return site_arrays(self.header, self.nodes, self.chunk_rows)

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

    def columns(self, name: str, schema: pa.Schema) -> pa.Table:
        """Those of a table, whichever format wrote it."""
        table = self.table(name, schema.names)
        for column in schema:
            if column.name not in table.column_names and column.name in ABSENT_AS:
                table = table.append_column(
                    column, pa.repeat(pa.scalar(ABSENT_AS[column.name], column.type), len(table))
                )
        return table.select(schema.names)

    def node_of_row(self) -> np.ndarray:
        """Nodes are stored in the order of their first rows, so a part that shares none need not be asked."""
        if self.nodes == self.rows:
            return np.arange(self.rows)
        nodes = self.table(TOKENS, [NODE.name, "position"])
        if (
            NODE not in nodes.schema
            or not 0 <= (numbers := nodes[NODE.name].to_numpy()).min() <= numbers.max() < self.nodes
        ):
            raise damaged(self.folder, TOKENS, "is not the table that the part declares")
        return numbers.astype(np.int64)

    def prefixes(self) -> np.ndarray:
        """Each row's digest of its prefix. A part that format 1 wrote has none stored."""
        tokens = self.table(TOKENS, [PREFIX.name, "position", "token_id", "role", "causal"])
        if PREFIX.name in tokens.column_names:
            return tokens[PREFIX.name].to_numpy()
        return derive_prefixes(tokens, self.table(EXAMPLES), self.header.settings.get("positions"))

    def array_of(self, site: str, layer: int) -> Array:
        return next(array for array in self.arrays if array.site == site and layer in array.layers)

    def values(self, site: str, layer: int, number: int, offsets: np.ndarray) -> np.ndarray:
        """Some nodes of one chunk, decoded to the model's dtype: [offsets, width]."""
        array = self.array_of(site, layer)
        chunk = self._chunk(array, layer, number)
        consecutive = (np.diff(offsets) == 1).all()
        values = chunk[offsets[0] : offsets[-1] + 1] if consecutive else chunk[offsets]
        if array.dtype != "int8":
            return values
        from actcache.store.int8 import dequantise

        channels, scales = np.split(self._chunk(array.scales, layer, 0)[0], [2 * array.width])
        return dequantise(values, channels, scales[number * self.chunk_rows + offsets], self.header.dtype)

    def fetch(self, array: Array, layer: int, number: int, content: bytes | None = None) -> tuple[bytes, np.ndarray]:
        """A chunk's bytes and its values, checked. Zarr's own reader would fill in for a missing one without a word."""
        name = array.chunk_file(layer, number)
        content = content or read_file(self.folder, name)
        try:
            return content, chunks.decode(content, (array.chunk_rows, array.width), array.dtype, self.compressed)
        except (RuntimeError, ValueError):
            raise damaged(self.folder, name, "fails its checksum") from None

    def _chunk(self, array: Array, layer: int, number: int) -> np.ndarray:
        """One from an object store is fetched once."""
        if not self.folder.is_remote:
            return self.fetch(array, layer, number)[1]
        key = f"{self.folder.identity}/{self.header.fingerprint}/{array.chunk_file(layer, number)}"
        downloads = _downloads(os.getpid())
        content, values = self.fetch(array, layer, number, downloads.get(key))
        downloads.put(key, content)
        return values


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
    folder: Folder, header: Header, rows: int, arrays: list[Array], compressed: bool, tables: dict[str, bytes]
) -> None:
    """Write all that follows the arrays' chunks. The record comes only when the disk has the rest."""
    files = {array.metadata_file: array.metadata(compressed) for array in with_scales(arrays)} | tables
    for name, content in files.items():
        folder.write(name, content, durable=False)
    folder.sync([*files, *(array.chunk_file(layer, number) for array, layer, number in chunks_of(arrays))])
    folder.parent.sync([folder.name])
    shape = {"rows": rows, "nodes": arrays[0].nodes, "chunk_rows": arrays[0].chunk_rows, "compressed": compressed}
    if header.version == 1:
        del shape["nodes"]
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
