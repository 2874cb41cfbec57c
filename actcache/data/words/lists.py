"""Lists of words: the vocabulary, the ceiling phrases that are kept apart from it, and what it can express."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from actcache.data.fields import lowered
from actcache.data.sources import Data, open_source
from actcache.data.words.settings import TOP_WORDS
from actcache.runtime.errors import ActcacheError, blaming, first_line, require_package, require_positive
from actcache.runtime.folders import Folder, Location
from actcache.runtime.tables import json_lines
from actcache.runtime.words import WORD, word_key

VOCABULARY_FILE, CEILING_FILE = "vocab.jsonl", "ceiling_vocab.jsonl"
COLUMNS = ("w", "word", "words", "topic", "topics", "phrase")


class Coverage(NamedTuple):
    topic: str
    missing: list[str]
    """Its words that the vocabulary lacks."""
    expressible: bool


def read_words(words: Data) -> dict[str, bool]:
    """Each word or phrase of a list, in lower case, with whether it is a ceiling phrase.

    The list is a text file with one on each line, a table or JSON file, or a folder that `make_vocabulary` wrote.
    """
    if isinstance(words, str | os.PathLike) and Path(words, VOCABULARY_FILE).exists():
        words = Path(words, VOCABULARY_FILE)
    source, found = open_source(words, COLUMNS), dict[str, bool]()
    for place, record in source.records:
        with blaming(place):
            found |= dict(_entries(record))
    if not found:
        raise ActcacheError(f"{source.name} has no words")
    return found


def make_vocabulary(
    out: Location,
    *,
    top: int = TOP_WORDS,
    extra: Data | None = None,
    ceiling: Data | None = None,
    tokenizer: Location | None = None,
    overwrite: bool = False,
) -> list[dict[str, Any]]:
    """Write the commonest English words and the `extra` ones, and apart from them the `ceiling` phrases.

    `tokenizer` is a model's Hub id or folder, or a cache. Each word then gets its number of tokens.
    """
    require_positive(top=top)
    folder, wordfreq = Folder.at(out), require_package("wordfreq", "words")
    for name in (VOCABULARY_FILE, CEILING_FILE):
        folder.require_vacant(name, overwrite)
    common = list(islice(filter(WORD.fullmatch, wordfreq.iter_wordlist("en")), top))
    if len(common) < top:
        raise ActcacheError(f"wordfreq has {len(common):,} English words, fewer than {top:,}")
    added, phrases = ([] if listed is None else list(read_words(listed)) for listed in (extra, ceiling))
    if phrase := next((word for word in added if " " in word), None):
        raise ActcacheError(f"the extra word {phrase!r} is a phrase, which would leak a topic; pass it as --ceiling")
    words = dict.fromkeys(common + added)
    rows = [{"w": word, "zipf": wordfreq.zipf_frequency(word, "en")} for word in words]
    apart = [{"w": phrase, "ceiling": True} for phrase in phrases if phrase not in words]
    if tokenizer is not None:
        spelling = _load_tokenizer(os.fspath(tokenizer))
        for row in rows + apart:
            row["tokens"] = len(spelling.encode(f" {row['w']}", add_special_tokens=False))
    folder.write(CEILING_FILE, json_lines(apart))
    folder.write(VOCABULARY_FILE, json_lines(rows))
    return rows


def coverage(vocabulary: Data, topics: Data) -> list[Coverage]:
    """A vocabulary can express a topic if it has each of the topic's words. Ceiling phrases do not count."""
    known = {word for word, ceiling in read_words(vocabulary).items() if not ceiling}
    parts = {topic: [topic] if topic in known else re.findall(r"\w+(?:'\w+)*", topic) for topic in read_words(topics)}
    lacking = {topic: [word for word in words if word not in known] for topic, words in parts.items()}
    return [Coverage(topic, missing, bool(parts[topic]) and not missing) for topic, missing in lacking.items()]


def _entries(record: Any) -> Iterator[tuple[str, bool]]:
    fields = lowered({"w": record} if isinstance(record, str) else record)
    text = next((fields[name] for name in (*COLUMNS, "text") if name in fields), None)
    lines = text.splitlines() if isinstance(text, str) else text
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise ActcacheError(f"it needs text under one of {', '.join(COLUMNS)}")
    return ((word_key(line), str(fields.get("ceiling")).lower() == "true") for line in lines if line.strip())


def _load_tokenizer(name: str) -> Tokenizer:
    try:
        file = Path(name, "tokenizer.json")
        tokenizer = Tokenizer.from_file(str(file)) if Path(name).is_dir() else Tokenizer.from_pretrained(name)
    except Exception as error:  # tokenizers raises nothing narrower.
        raise ActcacheError(f"cannot load the tokenizer of {name}: {first_line(error)}") from None
    tokenizer.no_padding()
    return tokenizer
