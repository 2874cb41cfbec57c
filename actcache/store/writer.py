"""Gather examples into parts, and write each part while the model works on the next.

A part goes through two threads. The first encodes and writes its chunks. The second waits for the disk to have them,
which needs no core, and then commits the part.
"""

import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from actcache.runtime.folders import Folder
from actcache.runtime.hashes import digest_json
from actcache.runtime.text.roles import ROLES
from actcache.runtime.threads import map_ahead
from actcache.store import arrays, parts
from actcache.store.header import Header
from actcache.store.parts import EXAMPLE_SCHEMA, EXAMPLES, NODE, PARTS, PREFIX, THUMBNAILS, TOKEN_SCHEMA, TOKENS

PART_BYTES = 1 << 26
MAX_PART_EXAMPLES = 1 << 14
MAX_PART_ROWS = 1 << 20
# The next part would store a shared prefix again. So one whose rows share nodes may grow this much more.
MOST_GROWTH = 4
# No model switches its position encoding below this many tokens.
LEAST_SWITCH = 2048
# A part is also closed by the clock, so that a kill costs about a tenth of the time spent, within these bounds.
LEAST_SECONDS_AT_RISK = 5
MOST_SECONDS_AT_RISK = 600


class StoredExample(NamedTuple):
    """One example, ready to store."""

    fields: dict[str, Any]
    """Its row of the example table, less `rows`."""
    tokens: dict[str, np.ndarray]
    """Its rows of the token table, less `example_id`. A role is an index into ROLES, and -1 or NaN is null."""
    states: np.ndarray
    """[sites, nodes, width], in the order of the header's `stored_sites`. A batch's examples share this array."""
    nodes: np.ndarray
    """For each of its rows, the place in `states`."""
    thumbnails: dict[str, bytes]

    @property
    def state_keys(self) -> np.ndarray:
        """Equal for rows that have the same state, which needs more than the same prefix.

        Some position encodings switch at a power of two of the whole length, and LLaVA-OneVision cuts up an image only
        if it is the prompt's only one.
        """
        octave = (int(self.tokens["position"][-1]) // LEAST_SWITCH).bit_length()
        context = int(digest_json([octave, self.fields.get("images")])[:16], 16)
        return self.tokens["prefix"].astype(np.uint64) + np.uint64(context)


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
        self._keys: set[int] = set()
        self._held_bytes = 0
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
        self._held_bytes += sum({id(example.states): example.states.nbytes for example in examples}.values())
        self._keys.update(np.unique(np.concatenate([example.state_keys for example in examples])).tolist())
        nodes = len(self._keys) if self.header.version > 1 else self._rows
        growth = min(self._rows / nodes, MOST_GROWTH)
        now = time.monotonic()
        at_risk = min(growth * max((now - self._started) / 10, LEAST_SECONDS_AT_RISK), MOST_SECONDS_AT_RISK)
        # Rows that repeat an earlier batch's add no node, and yet are held until the part is written.
        held_nodes = self._held_bytes / examples[0].states[:, 0].nbytes
        full = held_nodes >= growth * arrays.CHUNK_ROWS and self._held_bytes >= growth * PART_BYTES
        crowded = len(self._examples) >= MAX_PART_EXAMPLES or self._rows >= MAX_PART_ROWS
        if full or crowded or now - self._closed > at_risk:
            self._close_part()

    def _close_part(self) -> None:
        self._await_writing()
        examples, self._examples = self._examples, []
        self._rows = self._held_bytes = 0
        self._keys = set()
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
    keys = np.concatenate([example.state_keys for example in examples])
    is_first, node_of_row = _find_nodes(keys if header.version > 1 else np.arange(len(keys)))
    nodes = int(is_first.sum())
    stored = arrays.site_arrays(header, nodes, arrays.equal_chunks(nodes))
    sources = _node_sources(examples, is_first)
    slots = {site: slot for slot, site in enumerate(header.stored_sites)}

    def write_layer(place: tuple[arrays.Array, int]) -> None:
        array, layer = place
        pieces = [(states[slots[array.site, layer], :, : array.width], rows) for states, rows in sources]
        arrays.write_layer(folder, array, layer, pieces, compress)

    try:
        list(
            map_ahead(write_layer, [(array, layer) for array in stored for layer in array.layers], parts.WRITE_THREADS)
        )
        tables = {file: parts.to_parquet(table) for file, table in _tables(examples, node_of_row).items()}
    except Exception:
        (cache / PARTS).remove(name)  # On a full disk, this gives the space back.
        raise
    return partial(parts.commit_part, folder, header, len(keys), stored, compress, tables)


def _find_nodes(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row: whether it is the first with its key, and its node. Nodes come in the order of their first rows."""
    _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
    is_first = np.zeros(len(keys), bool)
    is_first[firsts] = True
    return is_first, (is_first.cumsum() - 1)[firsts[which]]


def _node_sources(examples: list[StoredExample], is_first: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The batches' states that the part's nodes come from, each with the places to take."""
    batches: list[tuple[np.ndarray, list[np.ndarray]]] = []
    start = 0
    for example in examples:
        if not batches or batches[-1][0] is not example.states:
            batches.append((example.states, []))
        batches[-1][1].append(example.nodes[is_first[start : start + len(example.nodes)]])
        start += len(example.nodes)
    return [(states, np.concatenate(runs)) for states, runs in batches]


def _tables(examples: list[StoredExample], node_of_row: np.ndarray) -> dict[str, pa.Table]:
    counts = [len(example.nodes) for example in examples]
    listed = [example.fields | {"rows": len(example.nodes)} for example in examples]
    example_table = pa.Table.from_pylist(listed, EXAMPLE_SCHEMA)
    tokens = {name: np.concatenate([example.tokens[name] for example in examples]) for name in examples[0].tokens}
    tokens["example_id"] = example_table["example_id"].take(np.repeat(np.arange(len(examples)), counts))
    tokens["role"] = pa.array(ROLES).take(tokens["role"])
    tokens["next_token_id"] = pa.array(tokens["next_token_id"], mask=tokens["next_token_id"] < 0)
    tokens["image"] = pa.array(tokens["image"], mask=tokens["image"] < 0)
    has_box = ~np.isnan(tokens["box"][:, 0])
    ends = pa.array(np.r_[0, 4 * has_box.cumsum()], pa.int32())
    tokens["box"] = pa.ListArray.from_arrays(ends, tokens["box"][has_box].ravel(), mask=pa.array(~has_box))
    tokens[NODE.name] = node_of_row
    schema = TOKEN_SCHEMA.append(PREFIX).append(NODE)
    tables = {EXAMPLES: example_table, TOKENS: pa.table(tokens).select(schema.names).cast(schema)}
    if pictures := {name: jpeg for example in examples for name, jpeg in example.thumbnails.items()}:
        tables[THUMBNAILS] = pa.table({"image": list(pictures), "jpeg": list(pictures.values())})
    return tables
