"""Vocabularies and passages for the template lens."""

from typing import TYPE_CHECKING

from actcache.runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from actcache.data.words.generation import generate as generate
    from actcache.data.words.lists import coverage as coverage
    from actcache.data.words.lists import make_vocabulary as make_vocabulary
    from actcache.data.words.lists import read_words as read_words
    from actcache.data.words.mining import mine as mine
    from actcache.data.words.passages import check as check

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "generate": "generation",
        "coverage": "lists",
        "make_vocabulary": "lists",
        "read_words": "lists",
        "mine": "mining",
        "check": "passages",
    },
)
