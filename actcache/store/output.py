"""Where a cache is written, under the rule of `actcache.runtime.outputs`.

A new cache, or one that is resumed or extended, is written in place. One that replaces another is written as a draft,
so the old cache stays until the new one is whole, and an interrupted `--overwrite` goes on from its finished parts.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from actcache.runtime import drafts
from actcache.runtime.errors import ActcacheError, DamageError, StorageError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.hashes import digest_json
from actcache.runtime.outputs import not_ours, require_folder, require_not_inputs
from actcache.runtime.reports.cards import CARD_FILE, write_card
from actcache.runtime.stages import format_stages
from actcache.store.header import GROUP_FILE, READOUT_FILE, TOKENIZER_FILE, Header, read_group, write_group
from actcache.store.manifest import MANIFEST_FILE, Manifest
from actcache.store.parts import EXAMPLES, PARTS, committed_parts, part_folders

if TYPE_CHECKING:
    from actcache.store.readout import Readout

FILES = (f"{PARTS}/{GROUP_FILE}", MANIFEST_FILE, READOUT_FILE, TOKENIZER_FILE)
CONTENTS = (
    "Beside the states, this holds the model's unembedding and tokenizer, and the dataset's text, columns and "
    "thumbnails. Share it only where their licences allow."
)


@dataclass(frozen=True)
class CacheOutput:
    folder: Folder
    continued: Header | None = None
    """The header of the cache there, if this run is to resume or extend it."""
    replaces: bool = False
    """Whether there is a cache there that this run is to overwrite."""

    @classmethod
    def claim(cls, location: Location, *, overwrite: bool, inputs: Iterable[Any] = ()) -> "CacheOutput":
        folder = Folder.at(location)
        require_not_inputs([folder, *(folder / name for name in (*FILES, GROUP_FILE))], inputs)
        require_folder(folder, GROUP_FILE)
        if not folder.has(GROUP_FILE):
            if any(not name.startswith(".") and name != CARD_FILE for name in folder.names()):
                raise ActcacheError(f"{folder} exists and is not a cache; name a new or empty folder")
            return cls(folder)
        try:
            header = Header.read(folder)
        except DamageError:
            if not _was_a_cache(folder):
                raise not_ours(folder / GROUP_FILE) from None
            if not overwrite:
                raise
        return cls(folder, replaces=True) if overwrite else cls(folder, continued=header)

    def destination(self, header: Header, manifest: Manifest) -> Folder:
        """The folder to fill with this header and these examples. It may hold an earlier run's work on them."""
        if not self.replaces or _is_unfinished_run(self.folder, header, manifest):
            return self.folder
        job = digest_json([header.fingerprint, manifest.checksum])
        return drafts.draft_folder(self.folder, GROUP_FILE, job)

    def publish(self, destination: Folder, header: Header, manifest: Manifest) -> None:
        """Put a finished destination in the old cache's place, if it is not there already."""
        if destination is self.folder:
            return
        old = {part.name for part in part_folders(self.folder)}
        new = {part.name for part in part_folders(destination)}
        moved = [f"{PARTS}/{name}" for name in sorted(new - old)]
        outdated = [f"{PARTS}/{name}" for name in old - new]
        for name in old & new:  # A copy keeps its parts' names, and a folder cannot be moved onto another.
            moved += _files_of_part(destination, name)
            outdated += _files_of_part(self.folder, name)
        drafts.publish(self.folder, GROUP_FILE, destination.name, [*moved, *FILES], outdated)
        _write_card(self.folder, header, manifest)


def begin(folder: Folder, header: Header, manifest: Manifest, readout: "Readout | None", tokenizer: str) -> None:
    """Create the cache, or restore whatever an interrupted creation or a repair has left out."""
    header.create(folder)
    manifest.write(folder)
    write_group(folder / PARTS, {}, header.version)
    if readout and not folder.has(READOUT_FILE):
        folder.write(READOUT_FILE, readout.to_bytes())
    if not folder.has(TOKENIZER_FILE):
        folder.write(TOKENIZER_FILE, tokenizer.encode())
    _write_card(folder, header, manifest)


def stored_examples(folder: Folder, header: Header) -> Iterator[tuple[str, str, bool]]:
    """(id, digest, whether readers see it) for all that is committed. A run on other data may have left strays."""
    tables = [part.table(EXAMPLES).select(["example_id", "digest"]) for part in committed_parts(folder, header)]
    if not tables:
        return
    stored = pa.concat_tables(tables)
    listed = Manifest.read(folder).records if folder.has(MANIFEST_FILE) else stored
    for batch in stored.append_column("seen", pc.is_in(stored["digest"], listed["digest"])).to_batches():
        yield from zip(*batch.to_pydict().values(), strict=True)


def _was_a_cache(folder: Folder) -> bool:
    """For a folder whose header is damaged."""
    with suppress(DamageError, FileNotFoundError):
        read_group(folder / PARTS)
        return True
    return folder.names() == [GROUP_FILE] and not folder.read(GROUP_FILE)


def _is_unfinished_run(folder: Folder, header: Header, manifest: Manifest) -> bool:
    try:
        stored = Header.read(folder)
        listed = Manifest.read(folder)
        committed_parts(folder, stored)
    except StorageError:
        raise
    except ActcacheError:
        return False
    return stored.fingerprint == header.fingerprint and not listed.finished and listed.lists_same(manifest)


def _files_of_part(cache: Folder, name: str) -> list[str]:
    part = cache / PARTS / name
    files = [file for file in part.names() if (part / file).is_file()]
    files += [f"{array}/{file}" for array in part.names() if array not in files for file in (part / array).names()]
    return [f"{PARTS}/{name}/{file}" for file in files]


def _write_card(folder: Folder, header: Header, manifest: Manifest) -> None:
    facts: dict[str, object] = {
        "model": header.model.name,
        "revision": header.model.revision,
        "stages": format_stages(header.stages),
        "sites": ["stage", *header.sites],
        "dtype": header.dtype,
        "store": header.store,
        "positions": header.settings.get("positions"),
        "records": len(manifest.records),
    }
    write_card(folder, "A cache of residual states", facts, "open", CONTENTS)
