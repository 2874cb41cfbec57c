"""Gather examples into parts, and write each part while the model works on the next."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Self

import pyarrow as pa
import pyarrow.compute as pc

from actcache.runtime.cards import CARD_FILE, write_card
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder
from actcache.runtime.stages import format_stages
from actcache.store.header import GROUP_FILE, READOUT_FILE, TOKENIZER_FILE, Header, write_group
from actcache.store.manifest import MANIFEST_FILE, Manifest
from actcache.store.parts import CHUNK_ROWS, EXAMPLES, PARTS, Entry, committed_parts, write_part

if TYPE_CHECKING:
    from actcache.store.readout import Readout

OWN_FILES = (PARTS, MANIFEST_FILE, READOUT_FILE, TOKENIZER_FILE, GROUP_FILE)
CONTENTS = (
    "Beside the states, this holds the model's unembedding and tokenizer, and the dataset's text, columns and "
    "thumbnails. Share it only where their licences allow."
)
PART_BYTES = 1 << 26
MAX_PART_EXAMPLES = 1 << 14
# A part is also closed by the clock, so that a kill costs about a tenth of the time spent, within these bounds.
SECONDS_AT_RISK = (5, 600)


def stored_header(folder: Folder) -> Header | None:
    """The header of the cache in the folder, or None if a new cache may go there."""
    if folder.has(GROUP_FILE):
        return Header.read(folder)
    if folder.is_file() or any(name[0] != "." and name != CARD_FILE for name in folder.names()):
        raise ActcacheError(f"{folder} exists and is not a cache; name a new or empty folder")
    return None


def stored_examples(folder: Folder, header: Header) -> Iterator[tuple[str, str, bool]]:
    """(id, digest, whether readers see it) for all that is committed. A run on other data may have left strays."""
    tables = [part.table(EXAMPLES).select(["example_id", "digest"]) for part in committed_parts(folder, header)]
    if not tables:
        return
    stored = pa.concat_tables(tables)
    listed = Manifest.read(folder).records if folder.has(MANIFEST_FILE) else stored
    for batch in stored.append_column("seen", pc.is_in(stored["digest"], listed["digest"])).to_batches():
        yield from zip(*batch.to_pydict().values(), strict=True)


def clear(folder: Folder) -> None:
    for name in OWN_FILES:
        folder.remove(name)


def begin(folder: Folder, header: Header, manifest: Manifest, readout: "Readout | None", tokenizer: str) -> None:
    """Create the cache, or restore whatever an interrupted creation or a repair has left out."""
    header.create(folder)
    manifest.write(folder)
    write_group(folder / PARTS, {})
    if readout and not folder.has(READOUT_FILE):
        folder.write(READOUT_FILE, readout.to_bytes())
    if not folder.has(TOKENIZER_FILE):
        folder.write(TOKENIZER_FILE, tokenizer.encode())
    facts: dict[str, object] = {
        "model": header.model.name,
        "revision": header.model.revision,
        "stages": format_stages(header.stages),
    }
    facts |= {"dtype": header.dtype, "positions": header.settings.get("positions"), "records": len(manifest.records)}
    write_card(folder, "A cache of residual states", facts, "open", CONTENTS)


class Writer:
    """Leaving the `with` block commits all that was added, after an error or Ctrl-C too."""

    def __init__(self, folder: Folder, header: Header, compress: bool = False, overlap: bool = True) -> None:
        self.folder, self.header, self.compress, self.overlap = folder, header, compress, overlap
        self._entries: list[Entry] = []
        self._rows = self._bytes = 0
        self._started = self._committed = time.monotonic()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self._commit()
            self._wait()

    def add(self, entries: list[Entry]) -> None:
        self._entries += entries
        self._rows += sum(entry.states.shape[1] for entry in entries)
        self._bytes += sum(entry.states.nbytes for entry in entries)
        least, most = SECONDS_AT_RISK
        now = time.monotonic()
        overdue = now - self._committed > min(max((now - self._started) / 10, least), most)
        full = self._rows >= CHUNK_ROWS and self._bytes >= PART_BYTES
        if full or overdue or len(self._entries) >= MAX_PART_EXAMPLES:
            self._commit()

    def _commit(self) -> None:
        self._wait()
        entries, self._entries = self._entries, []
        self._rows = self._bytes = 0
        self._committed = time.monotonic()
        if entries:
            self._writing = self._thread.submit(write_part, self.folder, self.header, entries, self.compress)
        if not self.overlap:
            self._wait()

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
