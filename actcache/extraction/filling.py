"""Bring a cache up to date with a job: skip what it has, trace the rest, and mark it finished."""

import json
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
from rich.filesize import decimal

from actcache.extraction.job import Job
from actcache.extraction.leads import last_with_lead, score_leads
from actcache.extraction.pools import encode_pool, gather_pools
from actcache.extraction.replies import Replier
from actcache.extraction.rows import stored_examples_of
from actcache.extraction.sites import stored_sites
from actcache.extraction.sizing import measure
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder
from actcache.runtime.hashes import digest
from actcache.runtime.progress import notify, progress
from actcache.runtime.ranks import Ranks
from actcache.runtime.threads import map_ahead
from actcache.runtime.version import VERSION
from actcache.store.cache import Cache
from actcache.store.contents import Contents
from actcache.store.header import FORMAT_VERSION, GROUP_FILE, Header
from actcache.store.manifest import MANIFEST_FILE, Manifest
from actcache.store.output import CacheOutput, begin, stored_examples
from actcache.store.proof import proved_readout
from actcache.store.writer import Writer
from actcache.tracing.backbone import Backbone
from actcache.tracing.features import ImageFeatures
from actcache.tracing.lead_in import find_prefill, sample_ranks
from actcache.tracing.precision import dtype_name
from actcache.tracing.prompts import Prefill, Prompt
from actcache.tracing.runner import Runner
from actcache.tracing.sites import Site

LIBRARIES = {"actcache": VERSION} | {
    name: version(name) for name in ("torch", "transformers", "nnsight", "tokenizers", "zarr")
}
# A rough size is good enough when the disk has this many times as much free.
AMPLE = 4


def fill(job: Job, output: CacheOutput, ranks: Ranks, bundled: bool = True) -> Cache:
    """Unless `bundled`, the cache borrows the model's readout and keeps no copy of it."""
    index = job.index
    prefill = _known_prefill(job, output.continued)
    if output.continued:
        assert prefill
        known = {
            "stages": job.stages,
            "store": job.settings.store,
            "dtype": job.checkpoint.dtype,
            "tokenizer": _tokenizer_digest(job),
        }
        output.continued.require_recipe(_settings(job, prefill, output) | known, output.folder)
        index.mark_done(stored_examples(output.folder, output.continued), str(output.folder))
    if not output.replaces:  # Otherwise, only the weights can tell how much is left to do.
        _require_space(job, output)
    model = job.model or Backbone(job.checkpoint)
    identity = model.identify()
    features = ImageFeatures(model)
    if prefill is None:
        sample = index.choice_examples(sample_ranks(index.count_choice_examples()))
        # Rounding may differ between ranks, and the first one's finding holds for all.
        prefill = Prefill(*ranks.gather(find_prefill(model, job.checkpoint.encoder, sample, features))[0])
    readout = proved_readout(model)
    header = Header(
        model=identity,
        stages=job.stages,
        dtype=dtype_name(model.module.dtype),
        settings=_settings(job, prefill, output),
        readout=readout.digest,
        tokenizer=_tokenizer_digest(job),
        libraries=LIBRARIES,
        prefill_found=prefill.found,
        sites=stored_sites(job, model),
        store=job.settings.store,
    )
    if output.continued:
        output.continued.require_same(header, output.folder)
        header = output.continued
    manifest = Manifest.of(index.manifest())
    folder = output.destination(header, manifest)
    if output.replaces:
        if folder.has(GROUP_FILE):
            index.mark_done(stored_examples(folder, header), str(folder))
        _require_space(job, output)
    ranks.gather()  # All have read what was stored.
    if ranks.is_first:
        begin(folder, header, manifest, readout if bundled else None, job.checkpoint.encoder.tokenizer.json)
    if ranks.size > 1:
        _join_ranks(job, folder, header, manifest, ranks)
    # A model on the CPU has every core, and a thread that takes one away stalls the others at each operation.
    writer = Writer(folder, header, job.settings.compress, overlap=model.device.type != "cpu")
    _trace(job, model, prefill, features, writer, ranks)
    for share in ranks.gather(index.skipped()):
        index.mark_skipped(share)
    if ranks.is_first:
        _finish(job, output, folder, header, manifest)
    ranks.gather()
    cache = Cache(Contents(output.folder))
    if not bundled:
        cache.contents.readout = readout
    if (skipped := cache.skipped) and ranks.is_first:
        notify(f"skipped {len(skipped):,} bad records, listed by `actcache info`; the first is {skipped[0]}")
    return cache


def _known_prefill(job: Job, stored: Header | None) -> Prefill | None:
    """The one that was given, or that the cache has already. None if the model must be asked."""
    given = job.settings.prefill
    if stored is None:
        return None if given is None else Prefill(given)
    own = Prefill(stored.settings["prefill"], stored.prefill_found, stored.settings.get("template options"))
    return own if given is None or (given == own.text and not own.template_options) else Prefill(given)


def _tokenizer_digest(job: Job) -> str:
    return digest(job.checkpoint.encoder.tokenizer.json.encode())


def _settings(job: Job, prefill: Prefill, output: CacheOutput) -> dict[str, Any]:
    encoder = job.checkpoint.encoder
    settings = {
        "model config": job.checkpoint.config_digest,
        "adapter": job.checkpoint.adapter and job.checkpoint.adapter.provenance,
        "quantisation": job.checkpoint.quantisation,
        "positions": job.settings.positions,
        "prefill": prefill.text,
        "template options": prefill.template_options,
        "template arguments": encoder.chat.arguments or None,
        "generate": job.settings.replies,
        "processor": encoder.options,
        "image processor": encoder.image_settings(output.continued.version if output.continued else FORMAT_VERSION),
        "chat template": encoder.chat.template,
        "passages": job.index.passages and {"window": job.settings.window},
    }
    return json.loads(json.dumps(settings, default=str))


def _require_space(job: Job, output: CacheOutput) -> None:
    free = output.folder.free_bytes()
    if free is None or not job.index.count_pending() or AMPLE * measure(job, rough=True).bytes <= free:
        return
    size = measure(job, rough=False).bytes
    if size > free:
        remedy = "remove the old cache, which stays until the new one is whole; " if output.replaces else ""
        raise ActcacheError(
            f"{output.folder} needs about {decimal(size)} and its disk has {decimal(free)} free; "
            f"{remedy}keep fewer --stages or --positions, or choose another disk"
        )


def _join_ranks(job: Job, folder: Folder, header: Header, manifest: Manifest, ranks: Ranks) -> None:
    """Check that this rank has the first one's job, and keep its share."""
    ranks.gather()
    if not (folder.has(MANIFEST_FILE) and Manifest.read(folder).lists_same(manifest)):
        raise ActcacheError(f"rank {ranks.rank} has other data than rank 0, or another {folder}; share both")
    Header.read(folder).require_same(header, folder)
    job.index.keep_share(ranks.rank, ranks.size)


def _trace(job: Job, model: Backbone, prefill: Prefill, features: ImageFeatures, writer: Writer, ranks: Ranks) -> None:
    settings = job.settings
    encode = partial(encode_pool, encoder=job.checkpoint.encoder, settings=settings, prefill=prefill)
    sites = [Site(kind, layer) for kind, layer in writer.header.stored_sites]
    scores_leads = settings.positions == "last" and not settings.generate

    def kept_positions(prompt: Prompt, _: object) -> np.ndarray:
        return prompt.positions(settings.positions)

    with progress("extract", job.index.count_pending(), "examples", ranks) as advance, writer:
        refuse = partial(_refuse, job, advance)
        runner: Runner | Replier
        if settings.generate:
            runner = Replier(model, sites, settings, refuse, features)
        else:
            positions = last_with_lead if scores_leads else kept_positions
            runner = Runner(model, sites, positions, refuse, settings.batch_tokens, features)
        for pool in map_ahead(encode, gather_pools(job.index.pending()), ahead=int(writer.overlap)):
            for batch in runner.run(pool.prompts):
                rows = score_leads(batch, proved_readout(model)) if scores_leads else ((each, {}) for each in batch)
                writer.add(stored_examples_of(list(rows)))
                advance(len(batch))
            for example, cause in pool.bad:
                job.index.skip(example, cause)
                advance(1)


def _refuse(job: Job, advance: Callable[[int], None], prompt: Prompt, cause: str) -> None:
    job.index.skip(prompt.example, cause)
    advance(1)


def _finish(job: Job, output: CacheOutput, folder: Folder, header: Header, begun: Manifest) -> None:
    if not Manifest.read(folder).lists_same(begun):
        raise ActcacheError(f"another run has since begun to extract other data into {folder}; let it finish")
    manifest = Manifest.of(job.index.manifest())._replace(finished=True)
    manifest.write(folder)
    errors = manifest.records["error"]
    if not errors.null_count:
        raise ActcacheError(f"{job.index.name} has no usable record; {errors[0]}")
    output.publish(folder, header, manifest)
