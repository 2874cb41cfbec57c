"""Gather examples into parts, and write each part while the model works on the next.

A part goes through two threads. The first encodes and writes its chunks. The second waits for the disk to have them,
which needs no core, and then commits the part.
"""

import math
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from actcache.runtime.folders import Folder
from actcache.runtime.text.roles import ROLES
from actcache.runtime.threads import map_ahead
from actcache.store import chunks, parts
from actcache.store.header import Header
from actcache.store.parts import EXAMPLE_SCHEMA, EXAMPLES, PARTS, PREFIX, THUMBNAILS, TOKEN_SCHEMA, TOKENS

PART_BYTES = 1 << 26
MAX_PART_EXAMPLES = 1 << 14
# A part is also closed by the clock, so that a kill costs about a tenth of the time spent, within these bounds.
LEAST_SECONDS_AT_RISK = 5
MOST_SECONDS_AT_RISK = 600


class StoredExample(NamedTuple):
    """One example, ready to store."""

    fields: dict[str, Any]
    """Its row of the example table, less `rows`."""
    tokens: dict[str, np.ndarray]
    """Its rows of the token table, less `example_id`. A role is an index into ROLES, and -1 is null."""
    states: np.ndarray
    """[stages, nodes, width], in the cache's encoding. The examples of one batch share this array."""
    nodes: np.ndarray
    """For each of its rows, the place in `states`."""
    thumbnails: dict[str, bytes]


class Writer:
    """Leaving the `with` block commits all that was added, after an error or Ctrl-C too."""

    def __init__(self, folder: Folder, header: Header, compress: bool = False, overlap: bool = True) -> None:
        """Without `overlap`, the caller waits while a part's chunks are written."""
        self.folder = folder
        self.header = header
        self.compress = compress
        self.overlap = overlap
        self._examples: list[StoredExample] = []
        self._rows = 0
        self._started = self._closed = time.monotonic()
        self._write_thread = ThreadPoolExecutor(1)
        self._commit_thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._committing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._commit_thread, self._write_thread:
            self._close_part()
            self._await_writing()
            self._await_commit()

    def add(self, examples: list[StoredExample]) -> None:
        if not examples:
            return
        self._examples += examples
        self._rows += sum(len(example.nodes) for example in examples)
        row_bytes = examples[0].states[:, 0].nbytes
        now = time.monotonic()
        at_risk = min(max((now - self._started) / 10, LEAST_SECONDS_AT_RISK), MOST_SECONDS_AT_RISK)
        full = self._rows >= parts.CHUNK_ROWS and self._rows * row_bytes >= PART_BYTES
        if full or now - self._closed > at_risk or len(self._examples) >= MAX_PART_EXAMPLES:
            self._close_part()

    def _close_part(self) -> None:
        self._await_writing()
        examples, self._examples = self._examples, []
        self._rows = 0
        self._closed = time.monotonic()
        if examples:
            self._writing = self._write_thread.submit(self._write, examples)
        if not self.overlap:
            self._await_writing()

    def _write(self, examples: list[StoredExample]) -> None:
        commit = write_part(self.folder, self.header, examples, self.compress)
        try:
            self._await_commit()
        finally:
            self._committing = self._commit_thread.submit(commit)

    def _await_writing(self) -> None:
        if writing := self._writing:
            writing.exception()  # This waits. If Ctrl-C ends the wait, the part is still awaited on leaving.
            self._writing = None
            writing.result()

    def _await_commit(self) -> None:
        committing, self._committing = self._committing, None
        if committing:
            committing.result()


def write_part(cache: Folder, header: Header, examples: list[StoredExample], compress: bool) -> Callable[[], None]:
    """Write a new part's chunks, and return the function that commits it."""
    name = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:12]}"
    folder = cache / PARTS / name
    rows = sum(len(example.nodes) for example in examples)
    chunk_rows = math.ceil(rows / max(1, round(rows / parts.CHUNK_ROWS)))  # Equal chunks waste no padding.
    sources = list(_chunk_sources(examples, chunk_rows))

    def write_stage(slot: int) -> None:
        chunk = chunks.Chunk((chunk_rows, header.model.width), header.dtype)
        for number, pieces in enumerate(sources):
            chunk.fill((states[slot], nodes) for states, nodes in pieces)
            folder.write(parts.chunk_name(slot, number), chunk.encoded(compress), durable=False)

    try:
        list(map_ahead(write_stage, range(len(header.stages)), parts.WRITE_THREADS))
        tables = {file: parts.to_parquet(table) for file, table in _tables(examples).items()}
    except Exception:
        (cache / PARTS).remove(name)  # On a full disk, this gives the space back.
        raise
    return partial(parts.commit_part, folder, header, rows, chunk_rows, compress, tables)


def _chunk_sources(examples: list[StoredExample], chunk_rows: int) -> Iterator[list[tuple[np.ndarray, np.ndarray]]]:
    """For each chunk, the batches' states that its rows come from, each with the nodes to take."""
    batches: list[tuple[np.ndarray, list[np.ndarray]]] = []
    for example in examples:
        if not batches or batches[-1][0] is not example.states:
            batches.append((example.states, []))
        batches[-1][1].append(example.nodes)
    pieces = []
    room = chunk_rows
    for states, runs in batches:
        nodes = np.concatenate(runs)
        while len(nodes):
            taken, nodes = np.split(nodes, [room])
            pieces.append((states, taken))
            room -= len(taken)
            if not room:
                yield pieces
                pieces = []
                room = chunk_rows
    if pieces:
        yield pieces


def _tables(examples: list[StoredExample]) -> dict[str, pa.Table]:
    counts = [len(example.nodes) for example in examples]
    listed = [example.fields | {"rows": len(example.nodes)} for example in examples]
    example_table = pa.Table.from_pylist(listed, EXAMPLE_SCHEMA)
    tokens = {name: np.concatenate([example.tokens[name] for example in examples]) for name in examples[0].tokens}
    tokens["example_id"] = example_table["example_id"].take(np.repeat(np.arange(len(examples)), counts))
    tokens["role"] = pa.array(ROLES).take(tokens["role"])
    tokens["next_token_id"] = pa.array(tokens["next_token_id"], mask=tokens["next_token_id"] < 0)
    schema = TOKEN_SCHEMA.append(PREFIX)
    tables = {EXAMPLES: example_table, TOKENS: pa.table(tokens).select(schema.names).cast(schema)}
    if pictures := {name: jpeg for example in examples for name, jpeg in example.thumbnails.items()}:
        tables[THUMBNAILS] = pa.table({"image": list(pictures), "jpeg": list(pictures.values())})
    return tables
