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


class ChoiceTokens(NamedTuple):
    correct_index: int
    label_ids: list[int]
    content_ids: list[int] | None
    """The first token of each option, if they all differ and could come next."""
    letter_ids: list[int] | None
    """A, B, C, ..., if the labels are other symbols and both could come next."""
    lead: list[int]
    """The tokens that all the labels begin with. The prompt takes them on, and the ids above come after them."""


def find_choice_tokens(choices: Choices, text: str, last_id: int, tokenizer: SafeTokenizer) -> ChoiceTokens:
    """For a prompt whose text is `text` and whose last token is `last_id`."""
    tail = text[-TAIL_CHARACTERS:]
    context = tokenizer.encode(tail, add_special_tokens=False).ids

    def following(word: str) -> list[int]:
        return tokens_after(text, space_after(text) + word, tokenizer)

    spellings = [following(label) for label in choices.labels]
    if context[-1] != last_id or not all(spellings):
        raise ActcacheError(f"a label would merge with the prompt's last token ({tail[-12:]!r}); change the --prefill")
    lead = shared_lead(spellings)

    def first_tokens(words: Sequence[str]) -> list[int] | None:
        """Each word's first token after the lead, if every word has one and they all differ."""
        firsts = []
        for ids in map(following, words):
            if ids[: len(lead)] != lead or len(ids) == len(lead):
                return None
            firsts.append(ids[len(lead)])
        return firsts if firsts and len(set(firsts)) == len(firsts) else None

    def word_tokens(words: Sequence[str]) -> list[int] | None:
        firsts = first_tokens(words)
        return firsts if firsts and all(text.strip() for text in tokenizer.spell(firsts)) else None

    label_ids = first_tokens(choices.labels)
    if label_ids is None:
        raise ActcacheError(f"one token cannot tell the labels {', '.join(choices.labels)} apart; use other labels")
    letter_ids = word_tokens(ALPHABETS["letters"][: len(label_ids)])
    return ChoiceTokens(
        correct_index=choices.correct,
        label_ids=label_ids,
        content_ids=word_tokens(choices.options),
        letter_ids=letter_ids if set(label_ids).isdisjoint(letter_ids or ()) else None,
        lead=lead,
    )


def shared_lead(spellings: Sequence[list[int]]) -> list[int]:
    """The tokens that all of these begin with."""
    agreeing = takewhile(lambda column: len(set(column)) == 1, zip(*spellings, strict=False))
    return [column[0] for column in agreeing]


def space_after(text: str) -> str:
    """What comes between a text and a word that follows it."""
    return "" if text[-1].isspace() or text.endswith(OPENERS) else " "


def tokens_after(text: str, addition: str, tokenizer: SafeTokenizer) -> list[int]:
    """The tokens of an addition to a text; none, if it would merge with the text's last token."""
    tail = text[-TAIL_CHARACTERS:]
    context = tokenizer.encode(tail, add_special_tokens=False).ids
    ids = tokenizer.encode(tail + tokenizer.escape(addition), add_special_tokens=False).ids
    return ids[len(context) :] if ids[: len(context)] == context else []


def near_labels(labels: list[str], text: str, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Marks each label's tokens in the prompt, the token before them and a full stop after them."""
    near = np.zeros(len(starts), bool)
    for label in map(re.escape, labels):
        listed = list(re.finditer(rf"(?<![\w.]){label}(?=[.):\]]\s)\.?", text))
        for match in listed or re.finditer(rf"(?<!\w){label}(?!\w)\.?", text):
            inside = (starts < match.end()) & (ends > match.start())
            near |= inside | np.append(inside[1:], False)
    return near
