"""Copy a cache, or just some of its stages, between any two file systems."""

from dataclasses import replace
from functools import partial

from actcache.runtime.errors import ActcacheError, DamageError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.progress import progress
from actcache.runtime.stages import StageSpec, choose_stages
from actcache.runtime.threads import map_ahead
from actcache.store.cache import Cache, open
from actcache.store.header import GROUP_FILE, TOKENIZER_FILE, Header
from actcache.store.manifest import MANIFEST_FILE, Manifest
from actcache.store.parts import ARRAY_FILE, PARTS, WRITE_THREADS, Part, chunk_name, commit_part
from actcache.store.verify import verify
from actcache.store.writer import begin, clear, stored_header


def copy(source: Location, target: Location, *, stages: StageSpec = None, overwrite: bool = False) -> Cache:
    """Copy the stages, with the final one that a tuned lens needs, and verify the copy. Call it again to resume."""
    cache, folder = open(source), Folder.at(target)
    if len(cache) != cache.contents.rows:
        raise ActcacheError("a copy holds every example, so it cannot be made of a selection; extract those alone")
    outer, inner = sorted(f"{each.identity}/" for each in (folder, cache.folder))
    if inner.startswith(outer):
        raise ActcacheError(f"{folder} and {cache.folder} are the same folder, or one is inside the other")
    chosen = {
        *choose_stages(stages, cache.stages, str(cache.folder)),
        *([] if cache.holds_passages else [cache.final_stage]),
    }
    header, contents = replace(cache.header, stages=sorted(chosen)), cache.contents
    stored, readout = stored_header(folder), cache.readout
    cache.mention_if_unfinished()
    if overwrite:
        clear(folder)
    elif stored:
        stored.require(header.recipe, folder)
        theirs = set(Manifest.read(folder).records["digest"].to_pylist()) if folder.has(MANIFEST_FILE) else set()
        if not theirs <= {None, *contents.manifest.records["digest"].to_pylist()}:
            raise ActcacheError(
                f"{folder} holds examples that {cache.folder} does not; choose another or pass --overwrite"
            )
    begin(
        folder, header, contents.manifest._replace(finished=False), readout, cache.folder.read(TOKENIZER_FILE).decode()
    )
    with progress("copy", len(contents.parts), "parts") as advance:
        for _ in map_ahead(partial(_copy_part, header, folder), contents.parts, WRITE_THREADS):
            advance(1)
    if problems := verify(target).problems:
        raise DamageError(problems[0], "run `actcache verify --repair` on the copy, then copy again")
    contents.manifest.write(folder)
    return open(target)


def _copy_part(header: Header, cache: Folder, part: Part) -> None:
    folder = cache / PARTS / part.folder.name
    if folder.has(GROUP_FILE):
        return
    for slot, stage in enumerate(header.stages):
        for number in range(part.chunk_count):
            folder.write(chunk_name(slot, number), part.fetch(stage, number)[0])
    tables = {name: part.file(name) for name in part.files if name != ARRAY_FILE}
    commit_part(folder, header, part.rows, part.chunk_rows, part.compressed, tables)
