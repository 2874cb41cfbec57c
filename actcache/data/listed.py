"""Examples as a list in memory, for jobs that need them all at hand: a trace, or a sweep."""

from collections.abc import Iterable, Mapping
from typing import Any

from actcache.data.examples import Example, parse_example
from actcache.data.fields import CONTENT
from actcache.data.images import ImageFinder
from actcache.data.index import image_columns
from actcache.data.items import ITEM_COLUMNS, with_prompts
from actcache.data.sources import Data, Record, Source, open_records, open_source
from actcache.runtime.errors import ActcacheError, blaming


def open_listed(records: Data | Mapping[str, Any]) -> Source:
    """As `extract` takes its data, or one record."""
    if isinstance(records, Mapping) and not hasattr(records, "with_format"):
        return open_records([records])
    return open_source(records, [*CONTENT, *ITEM_COLUMNS])


def list_examples(records: Iterable[Record], finder: ImageFinder, sees_images: bool) -> list[Example]:
    """`sees_images` says whether the model could have used an image that stands under another name."""
    examples = []
    unread: list[str] = []
    for number, record in enumerate(with_prompts(records, {})):
        with blaming(record.place):
            examples.append(parse_example(record, number, finder, {}))
        unread = unread or image_columns(record)
    if not examples:
        raise ActcacheError("there are no records to trace")
    if sees_images and unread and not any(example.images for example in examples):
        raise ActcacheError(
            f"no record has an `image`, but `{unread[0]}` seems to hold one; rename it, or leave it out"
        )
    return examples
