"""How large a cache will be, from a sample of its examples and without the model's weights."""

from dataclasses import dataclass

from actcache.data.index import ExampleIndex
from actcache.runtime.errors import ActcacheError
from actcache.store.header import BYTES_PER_VALUE, ROLES
from actcache.tracing.checkpoint import Checkpoint
from actcache.tracing.pools import encode_pool
from actcache.tracing.settings import ExtractSettings

# Examples to encode, when there are no images and when there are. A rough look takes a sixteenth.
SAMPLE_SIZES = (1024, 64)
TABLE_BYTES_PER_EXAMPLE = 60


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


def measure(
    index: ExampleIndex, checkpoint: Checkpoint, stages: list[int], settings: ExtractSettings, *, rough: bool
) -> Preview:
    """Size up the pending examples. A bad one in the sample is named now, before the weights load."""
    image_sets, encoder = index.count_image_sets(), checkpoint.encoder
    count = SAMPLE_SIZES[image_sets > 0] // (16 if rough else 1)
    tokens, pictures, shown, name = 0.0, [], list[tuple[str, str, bool]](), ""
    for example, weight in index.sample(count, by_size=settings.positions != "last"):
        pool = encode_pool([example], encoder, settings)
        if pool.bad:
            index.skip(*pool.bad[0])
        for prompt in pool.prompts:
            kept = set(prompt.positions(settings.positions).tolist())
            tokens += weight * len(kept)
            if prompt.visuals:
                pictures.append(sum(map(len, prompt.visuals.thumbnails.values())))
            if not shown or (prompt.visuals and len(pictures) == 1):
                texts = encoder.tokenizer.pieces(prompt.ids.tolist())
                name = example.id
                shown = [(text, ROLES[prompt.roles[at]], at in kept) for at, text in enumerate(texts)]
    if not shown and not rough:
        raise ActcacheError(f"no sampled record of {index.name} is usable; leave out --skip-bad to see why")
    examples = index.count_pending()
    vectors = tokens * len(stages) + checkpoint.text_config.vocab_size
    size = vectors * checkpoint.width * BYTES_PER_VALUE[checkpoint.dtype] + len(encoder.tokenizer.json)
    size += image_sets * sum(pictures) / max(len(pictures), 1) + examples * TABLE_BYTES_PER_EXAMPLE
    return Preview(examples, round(tokens), round(size), stages, checkpoint.dtype, name, shown)
