"""How large a cache will be, from a sample of its examples and without the model's weights."""

import math
from dataclasses import dataclass, field

import numpy as np

from actcache.extraction.job import Job
from actcache.extraction.pools import encode_pool, gather_pools
from actcache.extraction.settings import ExtractSettings
from actcache.extraction.sites import expected_sites
from actcache.runtime.errors import ActcacheError
from actcache.runtime.text.roles import ROLES
from actcache.store.header import BYTES_PER_VALUE, stored_bytes
from actcache.store.prefixes import prompt_prefixes
from actcache.tracing.prompts import Prefill, Prompt

# How many examples to encode. A rough look takes a sixteenth.
SAMPLED_TEXTS = 1024
SAMPLED_WITH_IMAGES = 64
TABLE_BYTES_PER_EXAMPLE = 60
TABLE_BYTES_PER_TOKEN = 10


@dataclass(frozen=True)
class Preview:
    examples: int
    tokens: int
    """How many states each stage will have."""
    bytes: int
    stages: list[int]
    dtype: str
    example_id: str
    example: list[tuple[str, str, bool]]
    """One example's tokens, each as (text, role, whether it is stored)."""
    note: str | None = None
    """What only a real run can settle."""
    sites: dict[str, list[int]] = field(default_factory=dict)
    """The layers of each kind of site but stages."""


def measure(job: Job, *, rough: bool) -> Preview:
    """Size up the pending examples. A bad one in the sample is named now, before the weights load."""
    index = job.index
    checkpoint = job.checkpoint
    settings = job.settings
    image_sets = index.count_image_sets()
    count = (SAMPLED_WITH_IMAGES if image_sets else SAMPLED_TEXTS) // (16 if rough else 1)
    prefill = Prefill(settings.prefill or "")
    note = None
    if settings.prefill is None and index.count_choice_examples():
        prefill = Prefill(found=True, template_options=checkpoint.encoder.chat.without_thinking)
        note = "A dry run has not looked for the model's lead-in to its answers, which a real run adds as the prefill."
    if settings.generate:
        note = "Every reply is counted at its greatest length."
    tokens = 0.0
    thumbnail_sizes = []
    shown: Prompt | None = None
    for example, weight in index.sample(count, by_size=settings.positions != "last"):
        pool = encode_pool([example], checkpoint.encoder, settings, prefill)
        if pool.bad:
            index.skip(*pool.bad[0])
        for prompt in pool.prompts:
            tokens += weight * _most_rows(prompt, settings)
            if prompt.images:
                thumbnail_sizes.append(sum(map(len, prompt.images.thumbnails.values())))
            if shown is None or (prompt.images and not shown.images):
                shown = prompt
    if shown is None and not rough:
        raise ActcacheError(f"no sampled record of {index.name} is usable; leave out --skip-bad to see why")
    examples = index.count_pending()
    sites = expected_sites(job)
    widths = [checkpoint.width for stage in job.stages if stage < checkpoint.layers]
    widths += [math.prod(stored["shape"]) for stored in sites.values() for _ in stored["layers"]]
    exact_bytes = checkpoint.width * BYTES_PER_VALUE[checkpoint.dtype]
    node_bytes = sum(stored_bytes(width, checkpoint.dtype, settings.store) for width in widths)
    node_bytes += exact_bytes * (checkpoint.layers in job.stages)
    size = tokens * (1 if rough else _distinct_share(job, prefill)) * node_bytes
    size += checkpoint.text_config.vocab_size * exact_bytes
    size += len(checkpoint.encoder.tokenizer.json)
    size += image_sets * sum(thumbnail_sizes) / max(len(thumbnail_sizes), 1)
    size += examples * TABLE_BYTES_PER_EXAMPLE + tokens * TABLE_BYTES_PER_TOKEN
    return Preview(
        examples=examples,
        tokens=round(tokens),
        bytes=round(size),
        stages=job.stages,
        dtype=checkpoint.dtype,
        example_id=shown.example.id if shown else "",
        example=_describe_tokens(job, shown) if shown else [],
        note=note,
        sites={kind: stored["layers"] for kind, stored in sites.items()},
    )


def _most_rows(prompt: Prompt, settings: ExtractSettings) -> int:
    replied = 0 if settings.positions == "last" else settings.generate or 0
    return len(prompt.positions(settings.positions)) + replied


def _distinct_share(job: Job, prefill: Prefill) -> float:
    """Of the rows, the share that needs a node of its own. It is measured on the first examples to be traced."""
    settings = job.settings
    examples = next(gather_pools(job.index.pending()), [])
    prompts = encode_pool(examples, job.checkpoint.encoder, settings, prefill).prompts
    rows = sum(_most_rows(prompt, settings) for prompt in prompts)
    prefixes = [np.empty(0, np.uint64)]
    for prompt in prompts:
        # PaliGemma's prompt attends both ways, so it shares nothing.
        is_causal = not (
            prompt.images and "token_type_ids" in prompt.token_types and not job.checkpoint.encoder.chat.template
        )
        images = [image.digest for image in prompt.example.images]
        digests = prompt_prefixes(
            prompt.ids, prompt.roles, np.full(len(prompt), is_causal), images, prompt.image_starts
        )
        prefixes.append(digests[prompt.positions(settings.positions)])
    stored = np.concatenate(prefixes)
    return 1 - (len(stored) - len(np.unique(stored))) / rows if rows else 1.0


def _describe_tokens(job: Job, prompt: Prompt) -> list[tuple[str, str, bool]]:
    kept = set(prompt.positions(job.settings.positions).tolist())
    texts = job.checkpoint.encoder.tokenizer.spell(prompt.ids.tolist())
    return [(text, ROLES[prompt.roles[position]], position in kept) for position, text in enumerate(texts)]
