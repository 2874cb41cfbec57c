"""Copy a cache, or just some of its stages, between any two file systems."""

from dataclasses import replace
from functools import partial

from actcache.runtime.errors import ActcacheError, DamageError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.options import checks_options
from actcache.runtime.progress import progress
from actcache.runtime.stages import StageSpec
from actcache.runtime.threads import map_ahead
from actcache.store.cache import Cache, open
from actcache.store.header import GROUP_FILE, TOKENIZER_FILE, Header
from actcache.store.manifest import MANIFEST_FILE, Manifest
from actcache.store.output import CacheOutput, begin
from actcache.store.parts import ARRAY_FILE, PARTS, WRITE_THREADS, Part, chunk_name, commit_part
from actcache.store.verify import verify


@checks_options
def copy(source: Cache | Location, target: Location, *, stages: StageSpec = None, overwrite: bool = False) -> Cache:
    """Copy a cache, verify the copy and open it. An interrupted copy goes on when it is called again.

    Args:
        source: A whole cache, or its path or URL.
        target: A path or URL.
        stages: Those to copy, as in `[20, 24]` or "20-24". By default all. The final one, which a tuned lens needs,
            comes too.
        overwrite: Replace another cache there. It stays until the copy is whole.

    Example:
        >>> actcache.copy("s3://bucket/cache", "runs/cache", stages=[20])
    """
    cache = open(source)
    contents = cache.contents
    if len(cache) != contents.rows:
        raise ActcacheError("a copy holds every example, so it cannot be made of a selection; extract those alone")
    folder = Folder.at(target)
    if folder.contains(cache.folder) or cache.folder.contains(folder):
        raise ActcacheError(f"{folder} and {cache.folder} are the same folder, or one is inside the other")
    chosen = set(cache.choose_stages(stages))
    if not cache.holds_passages:
        chosen.add(cache.final_stage)
    header = replace(cache.header, stages=sorted(chosen))
    output = CacheOutput.claim(target, overwrite=overwrite)
    cache.mention_if_unfinished()
    if output.continued:
        output.continued.require_same(header, folder)
        _require_no_other_examples(folder, cache)
        header = output.continued
    destination = output.destination(header, contents.manifest)
    tokenizer = cache.folder.read(TOKENIZER_FILE).decode()
    begin(destination, header, contents.manifest._replace(finished=False), cache.readout, tokenizer)
    with progress("copy", len(contents.parts), "parts") as advance:
        for _ in map_ahead(partial(_copy_part, header, destination), contents.parts, WRITE_THREADS):
            advance(1)
    if problems := verify(destination.label).problems:
        raise DamageError(problems[0], f"run `actcache verify --repair` on {destination}, then copy again")
    contents.manifest.write(destination)
    output.publish(destination, header, contents.manifest)
    return open(target)


def _require_no_other_examples(folder: Folder, source: Cache) -> None:
    theirs = Manifest.read(folder).records["digest"].to_pylist() if folder.has(MANIFEST_FILE) else []
    if not set(theirs) <= {None, *source.contents.manifest.records["digest"].to_pylist()}:
        raise ActcacheError(
            f"{folder} holds examples that {source.folder} does not; choose another or pass --overwrite"
        )


def _copy_part(header: Header, cache: Folder, part: Part) -> None:
    folder = cache / PARTS / part.folder.name
    if folder.has(GROUP_FILE):
        return
    for slot, stage in enumerate(header.stages):
        for number in range(part.chunk_count):
            content, _ = part.fetch(stage, number)
            folder.write(chunk_name(slot, number), content, durable=False)
    tables = {name: part.file(name) for name in part.files if name != ARRAY_FILE}
    commit_part(folder, header, part.rows, part.chunk_rows, part.compressed, tables)
