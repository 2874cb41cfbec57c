"""Which word comes next at each row of a cache: given with a passage, or read from the tokens that follow."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from actcache.runtime.progress import notify
from actcache.runtime.text.spelling import increments
from actcache.runtime.text.words import WORD, mentions, word_key
from actcache.store.cache import Cache

MIN_TOKENS_BEFORE = 6
SPOKEN = ("user", "assistant")
Form = tuple[str, str]
"""A word, and its spelling in one place."""


class Labels(NamedTuple):
    words: list[str]
    """In alphabetical order."""
    spellings: list[str]
    """Each word's commonest, such as "Paris" for "paris"."""
    ceiling: set[str]
    of_row: np.ndarray
    """For each row of the view, an index into `words`, or -1."""

    def among(self, words: list[str]) -> np.ndarray:
        """For each row, an index into another list of words, or -1."""
        places = {word: at for at, word in enumerate(words)}
        return np.array([*(places.get(word, -1) for word in self.words), -1])[self.of_row]


def label_rows(cache: Cache) -> Labels:
    ceiling: set[str] = set()
    forms: dict[Form, int] = {}
    of_row = np.full(len(cache), -1)
    for place, form in _passages(cache, ceiling) if cache.holds_passages else _running_text(cache):
        of_row[place] = forms.setdefault(form, len(forms))
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for (word, spelling), count in zip(forms, np.bincount(of_row[of_row >= 0]).tolist(), strict=True):
        spellings[word][spelling.strip()] += count
    words = sorted(spellings)
    commonest = [spellings[word].most_common(1)[0][0] for word in words]
    return Labels(words, commonest, ceiling, Labels([word for word, _ in forms], [], ceiling, of_row).among(words))


def _passages(cache: Cache, ceiling: set[str]) -> Iterator[tuple[int, Form]]:
    broken, key_of = 0, lru_cache(None)(word_key)
    for place, record in enumerate(cache.records()):
        word = key_of(record["w"])
        if mentions(record["t"], word):
            broken += 1
            continue
        if "ceiling" in record and str(record["ceiling"]).lower() == "true":
            ceiling.add(word)
        yield place, (word, str(record.get("s") or word))
    if broken:
        notify(f"leaving out {broken:,} passages that say their own word")


def _running_text(cache: Cache) -> Iterator[tuple[int, Form]]:
    """The passage rules, in place: the word follows a space, is whole, and has not been said in the example."""
    contents, places = cache.contents, np.full(cache.contents.rows, -1)
    places[cache.rows] = np.arange(len(cache))
    starts = np.searchsorted(contents.example_of_row, np.arange(len(contents.examples) + 1))
    for example in np.unique(contents.example_of_row[cache.rows]):  # Whole, even where the view has only a piece.
        first = starts[example]
        tokens = contents.tokens.slice(first, starts[example + 1] - first).to_pydict()
        pieces = increments(cache.tokenizer, tokens["token_id"])
        text, ends = "".join(pieces), list(accumulate(map(len, pieces)))
        for at, end in enumerate(ends[:-1]):
            predicts = tokens["next_token_id"][at] is not None and tokens["role"][at + 1] in SPOKEN
            ready = tokens["position"][at] >= MIN_TOKENS_BEFORE and tokens["trainable"][at] and pieces[at][-1:].strip()
            match = WORD.match(text, end + 1) if predicts and ready and text[end : end + 1] == " " else None
            if match and match.end() < len(text) and places[first + at] >= 0:
                word = word_key(match[0])
                if not mentions(text[:end], word):
                    yield int(places[first + at]), (word, match[0])
