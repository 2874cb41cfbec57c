"""The manifest: every record of the latest run's data, in order.

Parts say what is stored. The manifest says what should be, which gives readers the data's order and lets
them tell a finished cache from an unfinished one, and both from one that has lost a part.
"""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from actcache.runtime.folders import Folder
from actcache.runtime.hashes import digest
from actcache.store.header import damaged, read_file
from actcache.store.parts import from_parquet, to_parquet

MANIFEST_FILE = "manifest.parquet"
SCHEMA = pa.schema({"example_id": pa.string(), "digest": pa.string(), "error": pa.string()})
ROWS_AT_ONCE = 1 << 14


class Manifest(NamedTuple):
    records: pa.Table
    """`error` is null unless the record was skipped."""
    finished: bool = False

    @classmethod
    def of(cls, rows: Iterable[tuple[str | None, str | None, str | None]]) -> "Manifest":
        stream = iter(rows)
        blocks = iter(lambda: list(islice(stream, ROWS_AT_ONCE)), [])
        batches = [pa.record_batch(list(zip(*block, strict=True)), schema=SCHEMA) for block in blocks]
        return cls(pa.Table.from_batches(batches, SCHEMA))

    @classmethod
    def read(cls, folder: Folder) -> "Manifest":
        content = read_file(folder, MANIFEST_FILE)
        try:
            table = from_parquet(content)
            manifest = cls(table.replace_schema_metadata(), table.schema.metadata[b"finished"] == b"true")
            if manifest._metadata() == table.schema.metadata:
                return manifest
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, KeyError, TypeError, ValueError):
            pass
        raise damaged(folder, MANIFEST_FILE, "is damaged")

    def write(self, folder: Folder) -> None:
        folder.write(MANIFEST_FILE, to_parquet(self.records.replace_schema_metadata(self._metadata())))

    def lists_same(self, other: "Manifest") -> bool:
        return self.records["digest"].equals(other.records["digest"])

    @property
    def checksum(self) -> str:
        """A hash of the values, since the file cannot hold its own and writers' bytes differ by version."""
        blocks = (self.records.slice(start, ROWS_AT_ONCE) for start in range(0, len(self.records), ROWS_AT_ONCE))
        texts = ("\0".join(block[name].fill_null("").to_pylist()) for block in blocks for name in SCHEMA.names)
        return digest(*(digest(text.encode()).encode() for text in texts))

    def _metadata(self) -> dict[bytes, bytes]:
        return {b"finished": b"true" if self.finished else b"false", b"checksum": self.checksum.encode()}
