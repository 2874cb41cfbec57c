"""Bring a cache up to date with a job: skip what it has, trace the rest, and mark it finished."""

import json
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
from rich.filesize import decimal

import actcache
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder
from actcache.runtime.hashes import digest
from actcache.runtime.progress import notify, progress
from actcache.runtime.ranks import Ranks
from actcache.runtime.threads import map_ahead
from actcache.store.cache import Cache
from actcache.store.contents import Contents
from actcache.store.header import Header
from actcache.store.manifest import MANIFEST_FILE, Manifest
from actcache.store.parts import Entry
from actcache.store.tensors import to_stored
from actcache.store.writer import Writer, begin, clear, stored_examples
from actcache.tracing.encoder import TEMPLATE
from actcache.tracing.extract import Job
from actcache.tracing.model import Model
from actcache.tracing.pools import encode_pool, gather_pools
from actcache.tracing.runner import Runner, Traced
from actcache.tracing.sizing import measure

LIBRARIES = ("torch", "transformers", "nnsight", "tokenizers", "zarr")
# A rough size is good enough when the disk has this many times as much free.
AMPLE = 4


def fill(job: Job, folder: Folder, stored: Header | None, ranks: Ranks, bundled: bool = True) -> Cache:
    """Unless `bundled`, the cache borrows the model's readout and keeps no copy of it."""
    index, checkpoint, tokenizer = job.index, job.checkpoint, job.checkpoint.encoder.tokenizer.json
    settings, tokenizer_digest = _settings(job), digest(tokenizer.encode())
    if stored:
        known = {"stages": job.stages, "dtype": checkpoint.dtype, "tokenizer": tokenizer_digest}
        stored.require(settings | known, folder)
        index.mark_done(stored_examples(folder, stored), str(folder))
    _require_space(job, folder)
    model = job.model or Model(checkpoint)
    libraries = {"actcache": actcache.__version__} | {name: version(name) for name in LIBRARIES}
    header = Header(
        model.identity,
        job.stages,
        checkpoint.dtype,
        settings,
        model.readout.digest,
        tokenizer_digest,
        libraries,
    )
    manifest = Manifest.of(index.manifest())
    ranks.gather()  # All have read what was stored.
    if ranks.leads:
        if job.settings.overwrite:
            clear(folder)
        begin(folder, header, manifest, model.readout if bundled else None, tokenizer)
    if ranks.size > 1:
        ranks.gather()
        if not (folder.has(MANIFEST_FILE) and _lists(folder, manifest)):
            raise ActcacheError(f"rank {ranks.rank} has other data than rank 0, or another {folder}; share both")
        Header.read(folder).require(header.recipe, folder)
        index.keep_share(ranks.rank, ranks.size)
    # A model on the CPU has every core, and a thread that takes one away stalls the others at each operation.
    _trace(job, model, Writer(folder, header, job.settings.compress, overlap=model.device.type != "cpu"), ranks)
    for share in ranks.gather(index.skipped()):
        index.mark_skipped(share)
    if ranks.leads:
        if not _lists(folder, manifest):
            raise ActcacheError(f"another run has since begun to extract other data into {folder}; let it finish")
        Manifest.of(index.manifest())._replace(finished=True).write(folder)
    ranks.gather()
    cache = Cache(Contents(folder))
    if not bundled:
        cache.contents.readout = model.readout
    if (skipped := cache.skipped) and ranks.leads:
        notify(f"skipped {len(skipped):,} bad records, listed by `actcache info`; the first is {skipped[0]}")
    if not len(cache):
        raise ActcacheError(f"{index.name} has no usable record; {skipped[0]}")
    return cache


def _lists(folder: Folder, manifest: Manifest) -> bool:
    return Manifest.read(folder).records["digest"].equals(manifest.records["digest"])


def _settings(job: Job) -> dict[str, Any]:
    checkpoint, encoder = job.checkpoint, job.checkpoint.encoder
    settings = {
        "model config": checkpoint.config_digest,
        "positions": job.settings.positions,
        "prefill": job.settings.prefill,
        "processor": encoder.options,
        "image processor": encoder.image_settings,
        "chat template": encoder.chat.template,
        "passages": job.index.passages and {"window": job.settings.window},
    }
    return json.loads(json.dumps(settings, default=str))


def _require_space(job: Job, folder: Folder) -> None:
    free = folder.free_bytes()
    if free is None or not job.index.count_pending():
        return
    if job.settings.overwrite and folder.names():
        free += folder.fs.du(folder.path)
    need = partial(measure, job.index, job.checkpoint, job.stages, job.settings)
    if AMPLE * need(rough=True).bytes > free and (size := need(rough=False).bytes) > free:
        raise ActcacheError(
            f"{folder} needs about {decimal(size)} and its disk has {decimal(free)} free; "
            "keep fewer --stages or --positions, or choose another disk"
        )


def _trace(job: Job, model: Model, writer: Writer, ranks: Ranks) -> None:
    runner = Runner(model, job.stages, job.settings.positions, job.settings.batch_tokens)
    encode = partial(encode_pool, encoder=job.checkpoint.encoder, settings=job.settings)
    with progress("extract", job.index.count_pending(), "examples", ranks) as advance, writer:
        for pool in map_ahead(encode, gather_pools(job.index.pending()), ahead=int(writer.overlap)):
            for batch in runner.run(pool.prompts):
                writer.add([_entry(traced) for traced in batch])
                advance(len(batch))
            for example, cause in pool.bad:
                job.index.skip(example, cause)
                advance(1)


def _entry(traced: Traced) -> Entry:
    prompt, positions, causal, states = traced
    example = prompt.example
    # A position predicts the next token only if it has not seen it, and if that token is text.
    following = np.where(causal[:-1] & (prompt.roles[1:] >= TEMPLATE), prompt.ids[1:], -1)
    tokens = {
        "position": np.arange(len(prompt)),
        "token_id": prompt.ids,
        "role": prompt.roles,
        "last": np.arange(len(prompt)) == len(prompt) - 1,
        "causal": causal,
        "next_token_id": np.append(following, -1),
        "trainable": prompt.trainable(),
    }
    row = {
        "example_id": example.id,
        "digest": example.digest,
        "group": example.group,
        "images": [image.digest for image in example.images],
        "subjects": example.subjects,
        "columns": json.dumps(example.columns, ensure_ascii=False),
        **(prompt.answers._asdict() if prompt.answers else {}),
    }
    thumbnails = prompt.visuals.thumbnails if prompt.visuals else {}
    return Entry(row, {name: column[positions] for name, column in tokens.items()}, to_stored(states), thumbnails)
