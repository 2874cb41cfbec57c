"""Passages from a corpus: for each word, a uniform sample of the places where it is about to be said."""

import random
import re
from collections import defaultdict
from collections.abc import Iterator

from actcache.data.examples import text_digest
from actcache.data.fields import lowered
from actcache.data.sources import Data, Source, open_source
from actcache.data.words.lists import read_words, word_files
from actcache.data.words.passages import MIN_WORDS, Written, usable, write_passages
from actcache.data.words.settings import CONTEXT_WORDS, PER_WORD, SEED
from actcache.runtime.errors import ActcacheError, blaming, require_positive
from actcache.runtime.folders import Location
from actcache.runtime.options import checks_options
from actcache.runtime.outputs import OutputFile
from actcache.runtime.progress import progress
from actcache.runtime.text.words import word_key

OPENING = re.compile(r"\w*(?:'\w+)*")


class Reservoir:
    """A uniform sample of one word's passages, however many are offered (Vitter, 1985)."""

    def __init__(self, size: int, rng: random.Random) -> None:
        self.size = size
        self.rng = rng
        self.offered = 0
        self.spellings: dict[str, str] = {}
        """By the passage's text, how the word is spelt after it."""
        self.documents: dict[str, str] = {}
        """By the passage's text, its document's digest."""

    def offer(self, text: str, spelling: str, document: str) -> None:
        self.offered += 1
        if len(self.spellings) == self.size:
            slot = self.rng.randrange(self.offered)
            if slot >= self.size:
                return
            evicted = list(self.spellings)[slot]
            del self.spellings[evicted]
            del self.documents[evicted]
        self.spellings[text] = spelling
        self.documents[text] = document


@checks_options
def mine(
    corpus: Data,
    words: Data,
    out: Location,
    *,
    per_word: int = PER_WORD,
    context: int = CONTEXT_WORDS,
    seed: int = SEED,
    overwrite: bool = False,
) -> Written:
    """Write passages for each word that the corpus has enough of, and return their counts.

    Args:
        corpus: Text files, a folder of them, or records with `text`. Each passage records its document.
        words: The words, in any form that `read_words` takes.
        out: The JSONL file to write.
        per_word: How many passages a word gets. One that falls a tenth short is left out.
        context: The most words in a passage.
        seed: Decides the sample.
        overwrite: Replace passages that actcache wrote there.

    Example:
        >>> actcache.words.mine("books/", "runs/words", "runs/passages.jsonl", per_word=20)
    """
    require_positive(per_word=per_word)
    if context < MIN_WORDS:
        raise ActcacheError(f"context is {context}; a passage has at least {MIN_WORDS} words")
    source = open_source(corpus, ["text"])
    output = OutputFile.claim(out, overwrite=overwrite, inputs=source.files + word_files(words))
    wanted = read_words(words)
    rng = random.Random(seed)
    samples = {word: Reservoir(per_word, rng) for word in wanted}
    by_opening = defaultdict(list)
    for word in wanted:
        by_opening[_opening(word)].append(word)
    for document in _documents(source):
        origin = text_digest(document)
        for word, spelling, text in _occurrences(document, by_opening, context):
            if text not in samples[word].spellings and usable(text + " ", word):
                samples[word].offer(text, spelling, origin)
    passages = {word: sample.spellings for word, sample in samples.items()}
    origins = {(word, text): origin for word in wanted for text, origin in samples[word].documents.items()}
    written = write_passages(output, passages, wanted, per_word, origins)
    if not written.words:
        most = max(sample.offered for sample in samples.values())
        raise ActcacheError(
            f"no word has {per_word} passages in this corpus, where the most is {most}; lower --per-word"
        )
    return written


def _occurrences(document: str, by_opening: dict[str, list[str]], context: int) -> Iterator[tuple[str, str, str]]:
    """Wherever a wanted word or phrase comes: the word, its spelling there, and the `context` words before it."""
    pieces = document.split()
    keys = word_key(document).split()
    for start in range(MIN_WORDS, len(pieces)):
        for word in by_opening.get(_opening(keys[start]), ()):
            stop = start + 1 + word.count(" ")
            if spelling := _spelling(word, " ".join(pieces[start:stop])):
                yield word, spelling, " ".join(pieces[max(0, start - context) : start])


def _opening(key: str) -> str:
    """A text's first word, without the punctuation after it. Wanted words are looked up by this."""
    return OPENING.match(key)[0]  # type: ignore[index]


def _spelling(word: str, text: str) -> str | None:
    """The word as the text begins with it, if it does."""
    spelling = text[: len(word)]
    after = text[len(word) : len(word) + 1]
    return spelling if word_key(spelling) == word and not after.isalnum() else None


def _documents(source: Source) -> Iterator[str]:
    with progress("mine", None, "documents") as advance:
        for record in source.records:
            with blaming(record.place):
                text = lowered(record.read()).get("text")
                if not isinstance(text, str):
                    raise ActcacheError("it has no `text`")
            yield text
            advance(1)
