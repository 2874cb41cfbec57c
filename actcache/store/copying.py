"""Copy a cache, or just some of its sites, between any two file systems."""

from dataclasses import replace
from functools import partial

import numpy as np

from actcache.runtime.errors import ActcacheError, DamageError, require_choice
from actcache.runtime.folders import Folder, Location
from actcache.runtime.options import Names, listed
from actcache.runtime.progress import progress
from actcache.runtime.stages import STORES, StageSpec, choose_stages
from actcache.runtime.threads import map_ahead
from actcache.store.arrays import chunks_of, site_arrays, write_layer
from actcache.store.contents import Contents
from actcache.store.header import FORMAT_VERSION, GROUP_FILE, TOKENIZER_FILE, Header
from actcache.store.manifest import MANIFEST_FILE, Manifest
from actcache.store.output import CacheOutput, begin
from actcache.store.parts import PARTS, WRITE_THREADS, Part, commit_part
from actcache.store.verify import verify
from actcache.store.view import View


def narrowed(cache: View, stages: StageSpec, sites: Names | None, store: str | None) -> Header:
    """The header of a copy with those choices."""
    header = cache.header
    kinds = ["stage", *header.sites] if sites is None else listed("sites", sites)
    for kind in kinds:
        require_choice("a site of this cache", kind, ("stage", *header.sites))
    final = header.model.layers
    available = sorted({*header.stages, *(layer for kind in kinds for layer in header.layers_of(kind))})
    layers = set(choose_stages(stages, available, str(cache.folder), final))
    kept = {kind: sorted(layers.intersection(header.layers_of(kind))) for kind in kinds}
    chosen = set(kept.pop("stage", []))
    if not cache.holds_passages or not chosen:
        chosen.add(header.stages[-1])
    others = {kind: header.sites[kind] | {"layers": own} for kind, own in kept.items() if own}
    if store not in (None, header.store):
        require_choice("store", store, STORES)
        if header.store != "exact":
            raise ActcacheError(
                f"{cache.folder} is in {header.store}, so its exact states are gone; extract them again"
            )
        header = replace(header, store=str(store), version=FORMAT_VERSION)
    return replace(header, stages=sorted(chosen), sites=others)


def copy_cache(cache: View, target: Location, header: Header, overwrite: bool) -> None:
    contents = cache.contents
    if len(cache) != contents.rows:
        raise ActcacheError("a copy holds every example, so it cannot be made of a selection; extract those alone")
    folder = Folder.at(target)
    if folder.contains(cache.folder) or cache.folder.contains(folder):
        raise ActcacheError(f"{folder} and {cache.folder} are the same folder, or one is inside the other")
    output = CacheOutput.claim(target, overwrite=overwrite)
    cache.mention_if_unfinished()
    if output.continued:
        output.continued.require_same(header, folder)
        _require_no_other_examples(folder, contents)
        header = output.continued
    destination = output.destination(header, contents.manifest)
    tokenizer = cache.folder.read(TOKENIZER_FILE).decode()
    begin(destination, header, contents.manifest._replace(finished=False), contents.readout, tokenizer)
    with progress("copy", len(contents.parts), "parts") as advance:
        for _ in map_ahead(partial(_copy_part, header, destination), contents.parts, WRITE_THREADS):
            advance(1)
    if problems := verify(destination.label).problems:
        raise DamageError(problems[0], f"run `actcache verify --repair` on {destination}, then copy again")
    contents.manifest.write(destination)
    output.publish(destination, header, contents.manifest)


def _require_no_other_examples(folder: Folder, source: Contents) -> None:
    theirs = Manifest.read(folder).records["digest"].to_pylist() if folder.has(MANIFEST_FILE) else []
    if not set(theirs) <= {None, *source.manifest.records["digest"].to_pylist()}:
        raise ActcacheError(
            f"{folder} holds examples that {source.folder} does not; choose another or pass --overwrite"
        )


def _copy_part(header: Header, cache: Folder, part: Part) -> None:
    folder = cache / PARTS / part.folder.name
    if folder.has(GROUP_FILE):
        return
    arrays = site_arrays(header, part.nodes, part.chunk_rows)
    for array in arrays:
        source = part.array_of(array.site, array.layers[0])
        if array.dtype == source.dtype:
            for each, layer, number in chunks_of([array]):
                content, _ = part.fetch(source if each is array else source.scales, layer, number)
                folder.write(each.chunk_file(layer, number), content, durable=False)
            continue
        for layer in array.layers:
            values = np.concatenate([part.fetch(source, layer, number)[1] for number in range(source.chunk_count)])
            write_layer(folder, array, layer, [(values, np.arange(part.nodes))], part.compressed)
    tables = {name: part.file(name) for name in part.files if name.endswith(".parquet")}
    commit_part(folder, header, part.rows, arrays, part.compressed, tables)
