"""Passages, as the lines `{"w": word, "s": its spelling there, "t": the text before it}`, and their two rules.

A passage ends exactly where its word would come, and never says it: a model that has read the word would be
copying, not predicting. And every word has about as many passages as every other.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeGuard

from actcache.data.fields import lowered
from actcache.data.sources import Data, open_source
from actcache.runtime.errors import ActcacheError, blaming
from actcache.runtime.options import checks_options
from actcache.runtime.outputs import OutputFile
from actcache.runtime.reports.tables import json_lines
from actcache.runtime.text.words import mentions, word_key

MIN_WORDS = 6
# Counts are balanced when the smallest is at least this share of the largest.
BALANCE = 0.9
Passages = Mapping[str, Mapping[str, str]]
"""For each word, its passages, each with the word's spelling there."""


class Written(NamedTuple):
    words: int
    passages: int
    short: list[str]
    """The words that were left out, for want of passages."""


class Audit(NamedTuple):
    words: int
    passages: int
    fewest: int
    most: int
    problems: list[str]
    """A line for each kind of fault, with its count and its first place."""


def usable(text: str, word: str) -> bool:
    """Whether the text before a word makes a passage for it. The word must follow a space, as its token does."""
    return text[-1:].isspace() and len(text.split()) >= MIN_WORDS and not mentions(text, word)


def write_passages(
    out: OutputFile,
    passages: Passages,
    words: Mapping[str, bool],
    per_word: int,
    documents: Mapping[tuple[str, str], str] | None = None,
) -> Written:
    """`words` says which are ceiling phrases. Those with too few passages are left out.

    `documents` has the digest of each word and passage's source, which becomes its group.
    """
    kept = {word: list(passages.get(word, {}).items())[:per_word] for word in words}
    short = [word for word, found in kept.items() if len(found) < BALANCE * per_word]
    for word in short:
        del kept[word]
    rows = []
    for word, found in kept.items():
        for text, spelling in found:
            row: dict[str, object] = {"w": word, "s": spelling, "t": text}
            if words[word]:
                row["ceiling"] = True
            if documents:
                row["document"] = documents[word, text]
            rows.append(row)
    if rows:
        out.write(json_lines(rows))
    return Written(words=len(kept), passages=len(rows), short=short)


@checks_options
def check(passages: Data) -> Audit:
    """Audit passages against the template lens's rules. The result's `problems` is empty if they keep them.

    Args:
        passages: A file or records, each with a word `w`, its spelling `s` and the text `t` before it.

    Example:
        >>> actcache.words.check("runs/passages.jsonl").problems
    """
    source = open_source(passages, ["t"])
    counts = Counter[str]()
    seen = set[int]()
    fault_counts = Counter[str]()
    first_places: dict[str, str] = {}
    for record in source.records:
        with blaming(record.place):
            word, spelling, text = _fields(record.read())
        counts[word] += 1
        found = {
            "say their own word": mentions(text, word),
            "end in white space": text != text.rstrip(),
            "have an `s` that does not spell `w`": word_key(spelling) != word,
            "repeat an earlier passage": hash((word, text)) in seen,
        }
        seen.add(hash((word, text)))
        for fault, is_found in found.items():
            if is_found:
                fault_counts[fault] += 1
                first_places.setdefault(fault, record.place)
    if not counts:
        raise ActcacheError(f"{source.name} is empty")
    problems = [
        f"{count:,} passages {fault}; the first is {first_places[fault]}" for fault, count in fault_counts.items()
    ]
    most = max(counts.values())
    rarest, fewest = counts.most_common()[-1]
    if few := sum(count < BALANCE * most for count in counts.values()):
        problems.append(f"counts are unbalanced: {few:,} words are well short of {most:,}; {rarest!r} has {fewest:,}")
    return Audit(words=len(counts), passages=counts.total(), fewest=fewest, most=most, problems=problems)


def _fields(record: Any) -> tuple[str, str, str]:
    fields = lowered(record)
    word = fields.get("w")
    spelling = fields.get("s") or word
    text = fields.get("t")
    if not (_is_text(word) and _is_text(text) and isinstance(spelling, str)):
        raise ActcacheError("a passage needs a word `w` and a text `t`")
    return word_key(word), spelling, text


def _is_text(value: Any) -> TypeGuard[str]:
    return isinstance(value, str) and bool(value.strip())
