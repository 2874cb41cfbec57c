"""Encode examples a pool at a time: enough to find shared prefixes and like lengths, in bounded memory."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from actcache.data.examples import Example
from actcache.runtime.errors import ActcacheError
from actcache.tracing.encoder import Encoder, Prompt
from actcache.tracing.settings import ExtractSettings

POOL_CHARACTERS = 1 << 18
POOL_EXAMPLES = 4096
POOL_IMAGES = 8


class Pool(NamedTuple):
    prompts: list[Prompt]
    bad: list[tuple[Example, str]]
    """The examples that cannot be encoded, each with the cause."""


def gather_pools(examples: Iterable[Example]) -> Iterator[list[Example]]:
    pool: list[Example] = []
    characters, images = 0, set[str]()
    for example in examples:
        new_images = bool(example.images) and example.image_key not in images
        crowded = len(pool) >= POOL_EXAMPLES
        if crowded or characters >= POOL_CHARACTERS or (new_images and len(images) >= POOL_IMAGES):
            yield pool
            pool, characters, images = [], 0, set()
        pool.append(example)
        characters += sum(map(len, example.texts))
        images |= {example.image_key} - {""}
    if pool:
        yield pool


def encode_pool(examples: list[Example], encoder: Encoder, settings: ExtractSettings) -> Pool:
    pool = Pool([], [])
    for _, sharing in groupby(examples, lambda example: example.image_key):
        visuals = None
        for example in sharing:
            try:
                visuals = visuals or encoder.look(example.images)
                prompt = encoder.encode(example, visuals, settings.prefill, settings.window)
                if not len(prompt.positions(settings.positions)):
                    raise ActcacheError(f"--positions {settings.positions} keeps none of its tokens")
                pool.prompts.append(prompt)
            except ActcacheError as error:
                pool.bad.append((example, str(error)))
    return pool
