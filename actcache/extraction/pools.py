"""Encode examples a pool at a time: enough to find shared prefixes and like lengths, in bounded memory."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from actcache.data.examples import Example
from actcache.extraction.settings import ExtractSettings
from actcache.runtime.errors import ActcacheError
from actcache.tracing.encoder import Encoder
from actcache.tracing.prompts import Prefill, Prompt

POOL_CHARACTERS = 1 << 18
POOL_EXAMPLES = 4096
POOL_IMAGES = 8


class Pool(NamedTuple):
    prompts: list[Prompt]
    bad: list[tuple[Example, str]]
    """The examples that cannot be encoded, each with the cause."""


def gather_pools(examples: Iterable[Example]) -> Iterator[list[Example]]:
    pool: list[Example] = []
    characters = 0
    images: set[str] = set()
    for example in examples:
        new_images = bool(example.images) and example.image_key not in images
        crowded = len(pool) >= POOL_EXAMPLES
        if crowded or characters >= POOL_CHARACTERS or (new_images and len(images) >= POOL_IMAGES):
            yield pool
            pool = []
            characters = 0
            images.clear()
        pool.append(example)
        characters += sum(map(len, example.texts))
        images |= {example.image_key} - {""}
    if pool:
        yield pool


def encode_pool(examples: list[Example], encoder: Encoder, settings: ExtractSettings, prefill: Prefill) -> Pool:
    pool = Pool([], [])
    for _, sharing in groupby(examples, lambda example: example.image_key):
        images = None
        for example in sharing:
            try:
                images = images or encoder.process_images(example.images)
                if settings.generate:
                    prompt = encoder.encode_open(example, images, prefill)
                else:
                    prompt = encoder.encode(example, images, prefill, settings.window)
                if not (settings.generate or len(prompt.positions(settings.positions))):
                    raise ActcacheError(f"--positions {settings.positions} keeps none of its tokens")
                pool.prompts.append(prompt)
            except ActcacheError as error:
                pool.bad.append((example, str(error)))
    return pool
