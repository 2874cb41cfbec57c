"""Lists of words: the vocabulary, the ceiling phrases that are kept apart from it, and what it can express."""

import os
import re
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from actcache.data.fields import lowered
from actcache.data.sources import Data, Source, open_source
from actcache.data.words.settings import TOP_WORDS
from actcache.runtime.errors import ActcacheError, blaming, first_line, require_package, require_positive
from actcache.runtime.folders import Location
from actcache.runtime.options import checks_options
from actcache.runtime.outputs import OutputFile
from actcache.runtime.reports.tables import json_lines
from actcache.runtime.text.spelling import encode_midtext
from actcache.runtime.text.words import WORD, word_key

VOCABULARY_FILE = "vocab.jsonl"
CEILING_FILE = "ceiling_vocab.jsonl"
COLUMNS = ("w", "word", "words", "topic", "topics", "phrase")


class Coverage(NamedTuple):
    topic: str
    missing: list[str]
    """Its words that the vocabulary lacks."""
    expressible: bool


@checks_options
def read_words(words: Data) -> dict[str, bool]:
    """Each word or phrase of a list, in lower case, with whether it is a ceiling phrase.

    Args:
        words: Strings, a text file with one on each line, a table or JSON file with a `w` or `word` column, or a
            folder that `make_vocabulary` wrote.

    Example:
        >>> list(actcache.words.read_words("runs/words"))
    """
    source = open_words(words)
    found: dict[str, bool] = {}
    for record in source.records:
        with blaming(record.place):
            found |= dict(_words_of(record.read()))
    if not found:
        raise ActcacheError(f"{source.name} has no words")
    return found


def open_words(words: Data) -> Source:
    if isinstance(words, str | os.PathLike) and Path(words, VOCABULARY_FILE).exists():
        words = Path(words, VOCABULARY_FILE)
    return open_source(words, COLUMNS)


def word_files(words: Data | None) -> list[Path]:
    """The files that `read_words` reads."""
    return open_words(words).files if isinstance(words, str | os.PathLike) else []


@checks_options
def make_vocabulary(
    out: Location,
    *,
    top: int = TOP_WORDS,
    extra: Data | None = None,
    ceiling: Data | None = None,
    tokenizer: Location | None = None,
    overwrite: bool = False,
) -> list[dict[str, Any]]:
    """Write a vocabulary for the template lens, and return its rows.

    Args:
        out: A local folder, for `vocab.jsonl` and `ceiling_vocab.jsonl`.
        top: How many of the commonest English words to list.
        extra: More words, in any form that `read_words` takes.
        ceiling: Whole phrases, such as topics, which are kept apart from the vocabulary.
        tokenizer: A model's Hub id or folder, or a cache. Each word then gets its number of tokens.
        overwrite: Replace a vocabulary that actcache wrote there.

    Example:
        >>> actcache.words.make_vocabulary("runs/words", top=5000)
    """
    require_positive(top=top)
    wordfreq = require_package("wordfreq", "words")
    inputs = word_files(extra) + word_files(ceiling)
    vocabulary_file = OutputFile.claim(f"{out}/{VOCABULARY_FILE}", overwrite=overwrite, inputs=inputs)
    ceiling_file = OutputFile.claim(f"{out}/{CEILING_FILE}", overwrite=overwrite, inputs=inputs)
    common = list(islice(filter(WORD.fullmatch, wordfreq.iter_wordlist("en")), top))
    if len(common) < top:
        raise ActcacheError(f"wordfreq has {len(common):,} English words, fewer than {top:,}")
    added = [] if extra is None else list(read_words(extra))
    phrases = [] if ceiling is None else list(read_words(ceiling))
    for word in added:
        if " " in word:
            raise ActcacheError(f"the extra word {word!r} is a phrase, which would leak a topic; pass it as --ceiling")
    words = dict.fromkeys(common + added)
    rows = [{"w": word, "zipf": wordfreq.zipf_frequency(word, "en")} for word in words]
    ceiling_rows = [{"w": phrase, "ceiling": True} for phrase in phrases if phrase not in words]
    if tokenizer is not None:
        loaded = _load_tokenizer(os.fspath(tokenizer))
        for row in rows + ceiling_rows:
            row["tokens"] = len(encode_midtext(loaded, f" {row['w']}"))
    ceiling_file.write(json_lines(ceiling_rows))
    vocabulary_file.write(json_lines(rows))
    return rows


@checks_options
def coverage(vocabulary: Data, topics: Data) -> list[Coverage]:
    """For each topic, whether a vocabulary can express it: whether it has each of the topic's words.

    Args:
        vocabulary: Words, or passages, in any form that `read_words` takes. Ceiling phrases do not count.
        topics: Words or phrases, in any such form.

    Example:
        >>> actcache.words.coverage("runs/words", ["machine code", "blackmail"])
    """
    known = {word for word, ceiling in read_words(vocabulary).items() if not ceiling}
    results = []
    for topic in read_words(topics):
        words = [topic] if topic in known else re.findall(r"\w+(?:'\w+)*", topic)
        missing = [word for word in words if word not in known]
        results.append(Coverage(topic, missing, expressible=bool(words) and not missing))
    return results


def _words_of(record: Any) -> list[tuple[str, bool]]:
    """A record's words, each with whether it is a ceiling phrase. A text has one on each line."""
    fields = lowered({"w": record} if isinstance(record, str) else record)
    text = next((fields[name] for name in (*COLUMNS, "text") if name in fields), None)
    lines = text.splitlines() if isinstance(text, str) else text
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise ActcacheError(f"it needs text under one of {', '.join(COLUMNS)}")
    is_ceiling = str(fields.get("ceiling")).lower() == "true"
    return [(word_key(line), is_ceiling) for line in lines if line.strip()]


def _load_tokenizer(name: str) -> Tokenizer:
    try:
        if Path(name).is_dir():
            tokenizer = Tokenizer.from_file(str(Path(name, "tokenizer.json")))
        else:
            tokenizer = Tokenizer.from_pretrained(name)
    except Exception as error:  # tokenizers raises nothing narrower.
        raise ActcacheError(f"cannot load the tokenizer of {name}: {first_line(error)}") from None
    tokenizer.no_padding()
    return tokenizer
