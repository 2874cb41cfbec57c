"""The index of an open cache: which stored row holds each state, in the data's order.

Parts hold examples in whatever order they were traced, and two runs may have stored the same one. Above this
module there is only one sequence of rows, the same however the work was divided or interrupted.
"""

import json
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actcache.runtime.folders import Folder
from actcache.runtime.threads import map_ahead
from actcache.store.bundle import read_readout, read_tokenizer
from actcache.store.header import Header, damaged
from actcache.store.manifest import Manifest
from actcache.store.parts import EXAMPLE_SCHEMA, EXAMPLES, PARTS, REQUESTS, TOKEN_SCHEMA, TOKENS, Part, committed_parts

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from actcache.store.readout import Readout

RECORDS_AT_ONCE = 256
# Where very many rows share a chunk's nodes, it is read several times, so that one read stays small.
MOST_ROWS_IN_A_READ = 8192


class ChunkRead(NamedTuple):
    part: Part
    number: int
    offsets: np.ndarray
    """Which of the chunk's nodes are wanted."""
    places: np.ndarray
    """Where each stands in the request."""

    def read(self, site: str, layer: int) -> np.ndarray:
        values = self.part.values(site, layer, self.number, self.offsets)
        return values.reshape(len(values), *self.part.header.shape_of(site))


class Contents:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.header = Header.read(folder)
        self.manifest = Manifest.read(folder)  # Before the parts, which a live writer may be adding to.
        self.parts = committed_parts(folder, self.header)
        stored = self._concatenate(EXAMPLES, EXAMPLE_SCHEMA)
        expected = self.manifest.records.filter(self.manifest.records["error"].is_null())
        found = pc.index_in(expected["digest"], stored["digest"].combine_chunks()).drop_null().to_numpy()
        self.missing = len(expected) - len(found)
        if self.missing and self.manifest.finished:
            raise damaged(folder, PARTS, f"has lost {self.missing:,} of its {len(expected):,} examples")
        self.examples = stored.take(found)
        sizes = stored["rows"].to_numpy()
        self._counts = sizes[found]
        self.rows = int(self._counts.sum())
        stored_starts = (np.cumsum(sizes) - sizes)[found]
        self._shifts = stored_starts - (np.cumsum(self._counts) - self._counts)
        """For each example, how far its rows are from their place in the data's order."""

    @cached_property
    def readout(self) -> "Readout":
        return read_readout(self.folder, self.header.readout)

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        return read_tokenizer(self.folder, self.header.tokenizer)

    @cached_property
    def example_of_row(self) -> np.ndarray:
        return np.repeat(np.arange(len(self._counts)), self._counts)

    @cached_property
    def _stored_row(self) -> np.ndarray:
        return np.arange(self.rows) + np.repeat(self._shifts, self._counts)

    @cached_property
    def node_of_row(self) -> np.ndarray:
        """Counted over all the parts."""
        firsts = np.cumsum([0, *(part.nodes for part in self.parts)])
        own = map_ahead(Part.node_of_row, self.parts, REQUESTS * self.folder.is_remote)
        return np.concatenate([firsts[:0], *map(np.add, own, firsts)])[self._stored_row]

    @cached_property
    def tokens(self) -> pa.Table:
        return self._concatenate(TOKENS, TOKEN_SCHEMA).take(self._stored_row)

    @cached_property
    def prefixes(self) -> np.ndarray:
        stored = map_ahead(Part.prefixes, self.parts, REQUESTS * self.folder.is_remote)
        return np.concatenate([np.empty(0, np.uint64), *stored])[self._stored_row]

    def token_columns(self, *names: str) -> pa.Table:
        """Some columns of `tokens`, without reading the others."""
        if "tokens" in vars(self):
            return self.tokens.select(names)
        return self._concatenate(TOKENS, pa.schema(map(TOKEN_SCHEMA.field, names))).take(self._stored_row)

    @cached_property
    def columns(self) -> pa.Table:
        """Each example's id and group, any reply, and then the dataset's own columns."""
        values: dict[str, list[Any]] = {}
        for number, record in enumerate(parse_records(self.examples["columns"])):
            for name, value in record.items():
                if name not in values:
                    values[name] = [None] * len(self.examples)
                values[name][number] = value
        fixed = {name: self.examples[name] for name in ("example_id", "group")}
        if self.header.settings.get("generate"):
            fixed |= {name: self.examples[name] for name in ("reply", "finished")}
        own = {f"original_{name}" if name in fixed else name: _typed(column) for name, column in values.items()}
        return pa.table(fixed | own)

    def chunk_reads(self, rows: np.ndarray) -> Iterator[ChunkRead]:
        """How to fetch the rows, touching each chunk once, or as seldom as memory allows."""
        wanted = self.node_of_row[rows]
        order = np.argsort(wanted, kind="stable")
        wanted = wanted[order]
        first = 0
        for part in self.parts:
            edges = first + np.append(np.arange(0, part.nodes, part.chunk_rows), part.nodes)
            cuts = np.searchsorted(wanted, edges)
            for number in np.flatnonzero(np.diff(cuts)).tolist():
                reads = -(-(cuts[number + 1] - cuts[number]) // MOST_ROWS_IN_A_READ)
                for turn in range(reads):
                    run = slice(cuts[number] + turn, cuts[number + 1], reads)
                    yield ChunkRead(part, number, wanted[run] - edges[number], order[run])
            first += part.nodes

    def _concatenate(self, name: str, schema: pa.Schema) -> pa.Table:
        tables = map_ahead(lambda part: part.columns(name, schema), self.parts, REQUESTS * self.folder.is_remote)
        return pa.concat_tables([schema.empty_table(), *tables])


def parse_records(texts: pa.ChunkedArray) -> Iterator[dict[str, Any]]:
    """Many records to a call of the parser, which has a fixed cost."""
    blocks = (texts.slice(start, RECORDS_AT_ONCE).to_pylist() for start in range(0, len(texts), RECORDS_AT_ONCE))
    return chain.from_iterable(json.loads(f"[{','.join(block)}]") for block in blocks)


def _typed(values: list[Any]) -> pa.Array:
    """A column in its own type, or as text if its values have several."""
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError):
        return pa.array([value if isinstance(value, str | None) else json.dumps(value) for value in values])
