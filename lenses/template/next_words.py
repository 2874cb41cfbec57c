"""Which word comes next at each row of a cache: given with a passage, or read from the tokens that follow."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from actcache.runtime.progress import notify
from actcache.runtime.text.spelling import increments
from actcache.runtime.text.words import WORD, mentions, word_key
from actcache.store.cache import Cache

MIN_TOKENS_BEFORE = 6
SPOKEN_ROLES = ("user", "assistant")


class NextWords(NamedTuple):
    words: list[str]
    """In alphabetical order."""
    spellings: list[str]
    """Each word's commonest, such as "Paris" for "paris"."""
    ceiling: set[str]
    """The words that passages mark as ceiling phrases."""
    of_row: np.ndarray
    """For each row of the view, an index into `words`, or -1."""

    def among(self, words: list[str]) -> np.ndarray:
        """For each row, an index into another list of words, or -1."""
        return _renumber(self.of_row, self.words, words)


def next_words(cache: Cache) -> NextWords:
    ceiling: set[str] = set()
    occurrences = _in_passages(cache, ceiling) if cache.holds_passages else _in_running_text(cache)
    # A form is a word with one of its spellings. There are far fewer of them than rows.
    forms: dict[tuple[str, str], int] = {}
    form_of_row = np.full(len(cache), -1)
    for row, word, spelling in occurrences:
        form_of_row[row] = forms.setdefault((word, spelling), len(forms))
    form_counts = np.bincount(form_of_row[form_of_row >= 0]).tolist()
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for (word, spelling), count in zip(forms, form_counts, strict=True):
        spellings[word][spelling.strip()] += count
    words = sorted(spellings)
    return NextWords(
        words=words,
        spellings=[spellings[word].most_common(1)[0][0] for word in words],
        ceiling=ceiling,
        of_row=_renumber(form_of_row, [word for word, _ in forms], words),
    )


def _renumber(indices: np.ndarray, old: list[str], new: list[str]) -> np.ndarray:
    """Turn indices into `old` into indices into `new`. -1 stays, and is also given for a word that `new` lacks."""
    place_of = {word: place for place, word in enumerate(new)}
    table = [place_of.get(word, -1) for word in old]
    return np.array([*table, -1])[indices]


def _in_passages(cache: Cache, ceiling: set[str]) -> Iterator[tuple[int, str, str]]:
    """Each usable row, with its word and that word's spelling. Ceiling phrases are added to `ceiling`."""
    key_of = lru_cache(None)(word_key)
    left_out = 0
    for row, record in enumerate(cache.records()):
        word = key_of(record["w"])
        if mentions(record["t"], word):
            left_out += 1
            continue
        if "ceiling" in record and str(record["ceiling"]).lower() == "true":
            ceiling.add(word)
        yield row, word, str(record.get("s") or word)
    if left_out:
        notify(f"leaving out {left_out:,} passages that say their own word")


def _in_running_text(cache: Cache) -> Iterator[tuple[int, str, str]]:
    """Each row that a word follows, with that word and its spelling."""
    contents = cache.contents
    row_in_view = np.full(contents.rows, -1)
    row_in_view[cache.rows] = np.arange(len(cache))
    starts = np.searchsorted(contents.example_of_row, np.arange(len(contents.examples) + 1))
    for example in np.unique(cache.example_of_row):  # Whole, even where the view has only a piece.
        first = starts[example]
        tokens = contents.tokens.slice(first, starts[example + 1] - first).to_pydict()
        for place, word, spelling in _in_example(tokens, cache.tokenizer):
            row = int(row_in_view[first + place])
            if row >= 0:
                yield row, word, spelling


def _in_example(tokens: dict[str, list[Any]], tokenizer: Tokenizer) -> Iterator[tuple[int, str, str]]:
    """The passage rules, in place: the word follows a space, is whole, and has not been said in the example."""
    pieces = increments(tokenizer, tokens["token_id"])
    text = "".join(pieces)
    for place, end in enumerate(accumulate(map(len, pieces[:-1]))):
        predicts_text = tokens["next_token_id"][place] is not None and tokens["role"][place + 1] in SPOKEN_ROLES
        usable = tokens["position"][place] >= MIN_TOKENS_BEFORE and tokens["trainable"][place]
        before_one_space = pieces[place][-1:].strip() and text[end : end + 1] == " "
        if not (predicts_text and usable and before_one_space):
            continue
        match = WORD.match(text, end + 1)
        if not match or match.end() == len(text):  # A word at the very end may have been cut.
            continue
        word = word_key(match[0])
        if not mentions(text[:end], word):
            yield place, word, match[0]
