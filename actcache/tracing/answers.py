"""Where a multiple-choice prompt is answered, with which tokens, and which positions would give that away.

A label's id is found in context, by tokenising the prompt's tail with the label after it: "A" alone and " A"
after a colon are different tokens.
"""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from actcache.data.choices import Choices
from actcache.data.wordings import ALPHABETS
from actcache.runtime.errors import ActcacheError
from actcache.tracing.tokenizer import SafeTokenizer

TAIL_CHARACTERS = 48
# After these, a label follows with no space.
OPENERS = tuple("([{*\"'`>")


class Answers(NamedTuple):
    """As the example table stores them."""

    correct_index: int
    label_ids: list[int]
    content_ids: list[int] | None
    """The first token of each option, if they all differ and could come next."""
    letter_ids: list[int] | None
    """A, B, C, ..., if the labels are other symbols and both could come next."""


def find_answers(choices: Choices, text: str, last_id: int, tokenizer: SafeTokenizer) -> tuple[list[int], Answers]:
    """The tokens that all the labels begin with, which the prompt must take on, and the ids that come after them."""
    tail = text[-TAIL_CHARACTERS:]
    context = tokenizer.encode(tail, add_special_tokens=False).ids
    space = "" if tail[-1].isspace() or tail.endswith(OPENERS) else " "

    def following(word: str) -> list[int]:
        ids = tokenizer.encode(tail + space + tokenizer.escape(word), add_special_tokens=False).ids
        return ids[len(context) :] if ids[: len(context)] == context else []

    def distinct(spellings: list[list[int]]) -> list[int] | None:
        firsts = [ids[0] for ids in spellings if ids]
        return firsts if spellings and len(set(firsts)) == len(spellings) else None

    spellings = [following(label) for label in choices.labels]
    if context[-1] != last_id or not all(spellings):
        raise ActcacheError(f"a label would merge with the prompt's last token ({tail[-12:]!r}); change the --prefill")
    lead = [ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, zip(*spellings, strict=False))]
    labels = distinct([ids[len(lead) :] for ids in spellings])
    if labels is None:
        raise ActcacheError(f"one token cannot tell the labels {', '.join(choices.labels)} apart; use other labels")

    def after_lead(words: Sequence[str]) -> list[int] | None:
        """The words' first tokens, if each could come next and says something."""
        found = distinct([ids[len(lead) :] * (ids[: len(lead)] == lead) for ids in map(following, words)])
        return found if found and all(tokenizer.decode([token]).strip() for token in found) else None

    letters = after_lead(ALPHABETS["letters"][: len(labels)])
    apart = letters if set(labels).isdisjoint(letters or ()) else None
    return lead, Answers(choices.correct, labels, after_lead(choices.options), apart)


def near_labels(labels: list[str], text: str, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Marks each label's tokens in the prompt, the token before them and a full stop after them."""
    near = np.zeros(len(starts), bool)
    for label in map(re.escape, labels):
        listed = list(re.finditer(rf"(?<![\w.]){label}(?=[.):\]]\s)\.?", text))
        for match in listed or re.finditer(rf"(?<!\w){label}(?!\w)\.?", text):
            inside = (starts < match.end()) & (ends > match.start())
            near |= inside | np.append(inside[1:], False)
    return near
