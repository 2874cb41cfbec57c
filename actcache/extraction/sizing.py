"""How large a cache will be, from a sample of its examples and without the model's weights."""

from dataclasses import dataclass

from actcache.extraction.job import Job
from actcache.extraction.pools import encode_pool
from actcache.runtime.errors import ActcacheError
from actcache.runtime.text.roles import ROLES
from actcache.store.header import BYTES_PER_VALUE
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
    tokens = 0.0
    thumbnail_sizes = []
    shown: Prompt | None = None
    for example, weight in index.sample(count, by_size=settings.positions != "last"):
        pool = encode_pool([example], checkpoint.encoder, settings, prefill)
        if pool.bad:
            index.skip(*pool.bad[0])
        for prompt in pool.prompts:
            tokens += weight * len(prompt.positions(settings.positions))
            if prompt.images:
                thumbnail_sizes.append(sum(map(len, prompt.images.thumbnails.values())))
            if shown is None or (prompt.images and not shown.images):
                shown = prompt
    if shown is None and not rough:
        raise ActcacheError(f"no sampled record of {index.name} is usable; leave out --skip-bad to see why")
    examples = index.count_pending()
    vectors = tokens * len(job.stages) + checkpoint.text_config.vocab_size
    size = vectors * checkpoint.width * BYTES_PER_VALUE[checkpoint.dtype]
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
    )


def _describe_tokens(job: Job, prompt: Prompt) -> list[tuple[str, str, bool]]:
    kept = set(prompt.positions(job.settings.positions).tolist())
    texts = job.checkpoint.encoder.tokenizer.spell(prompt.ids.tolist())
    return [(text, ROLES[prompt.roles[position]], position in kept) for position, text in enumerate(texts)]
