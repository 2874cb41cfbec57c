"""Passages from a corpus: for each word, a uniform sample of the places where it is about to be said."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from actcache.data.examples import text_digest
from actcache.data.fields import lowered
from actcache.data.sources import Data, Source, open_source
from actcache.data.words.lists import read_words
from actcache.data.words.passages import MIN_WORDS, Written, usable, write_passages
from actcache.data.words.settings import CONTEXT_WORDS, PER_WORD
from actcache.runtime.errors import ActcacheError, blaming, require_positive
from actcache.runtime.folders import Folder, Location, local_file
from actcache.runtime.progress import progress
from actcache.runtime.words import word_key

OPENING = re.compile(r"\w*(?:'\w+)*")


def mine(
    corpus: Data,
    words: Data,
    out: Location,
    *,
    per_word: int = PER_WORD,
    context: int = CONTEXT_WORDS,
    seed: int = 0,
    overwrite: bool = False,
) -> Written:
    """Write `per_word` passages of at most `context` words for each of `words` that the corpus has enough of."""
    require_positive(per_word=per_word)
    if context < MIN_WORDS:
        raise ActcacheError(f"context is {context}; a passage has at least {MIN_WORDS} words")
    target, wanted, rng = local_file(out), read_words(words), random.Random(seed)
    Folder.at(target.parent).require_vacant(target.name, overwrite)
    by_opening = defaultdict(list)
    for word in wanted:
        by_opening[_opening(word)].append(word)
    found: dict[str, dict[str, str]] = defaultdict(dict)
    offers, origins = Counter[str](), dict[tuple[str, str], str]()
    for document in _documents(open_source(corpus, ["text"])):
        pieces, keys, origin = document.split(), word_key(document).split(), text_digest(document)
        for at in range(MIN_WORDS, len(pieces)):
            for word in by_opening.get(_opening(keys[at]), ()):
                spelling = _spelling(word, " ".join(pieces[at : at + 1 + word.count(" ")]))
                if not spelling:
                    continue
                text, kept = " ".join(pieces[max(0, at - context) : at]), found[word]
                if text in kept or not usable(text + " ", word):
                    continue
                offers[word] += 1
                if len(kept) == per_word and (slot := rng.randrange(offers[word])) < per_word:  # Reservoir sampling.
                    evicted = list(kept)[slot]
                    del kept[evicted], origins[word, evicted]
                if len(kept) < per_word:
                    kept[text], origins[word, text] = spelling, origin
    written = write_passages(target, found, wanted, per_word, origins)
    if not written.words:
        most = max(offers.values(), default=0)
        raise ActcacheError(
            f"no word has {per_word} passages in this corpus, where the most is {most}; lower --per-word"
        )
    return written


def _opening(key: str) -> str:
    return OPENING.match(key)[0]  # type: ignore[index]


def _spelling(word: str, text: str) -> str | None:
    """The word as the text begins with it, if it does."""
    spelling, after = text[: len(word)], text[len(word) : len(word) + 1]
    return spelling if word_key(spelling) == word and not after.isalnum() else None


def _documents(source: Source) -> Iterator[str]:
    with progress("mine", None, "documents") as advance:
        for place, record in source.records:
            with blaming(place):
                if not isinstance(text := lowered(record).get("text"), str):
                    raise ActcacheError("it has no `text`")
            yield text
            advance(1)
