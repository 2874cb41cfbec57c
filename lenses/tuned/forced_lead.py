"""How likely the model is to say the tokens that extraction added to a multiple-choice prompt.

Where all the labels begin alike, as " 1" and " 2" begin with a space, extraction appends those tokens, the lead, and
the answer is read after them. A digit is almost certain after that space even if the model would never have written
the space. So the labels' probability is the lead's times theirs, and the lead's is read from the rows before it.

A cache of last positions has that probability stored, unless its format is 1. No cache marks the lead itself.
It is whatever follows the prefill, or for a raw `text` the text and the prefill.
"""

from typing import NamedTuple

import torch
from tokenizers import Tokenizer

from actcache.lenses.tuned.vocabulary import Vocabulary
from actcache.runtime.text.spelling import REPLACEMENT_CHARACTER, spell_tokens
from actcache.store.cache import Cache

# How many of a prompt's last rows are searched for the start of its lead.
TAIL_ROWS = 16
# Only this many of a text's last characters are matched with tokens, since a tokenizer may rewrite earlier ones.
MATCHED_CHARACTERS = 8


class ForcedLead(NamedTuple):
    probability: float | None
    """1 where nothing was added. None where the state before the lead is not stored, or cannot be found."""
    instead: str | None = None
    """The model's likeliest token at the first place where that is not the lead's."""


class Token(NamedTuple):
    row: int
    """In the whole cache."""
    position: int
    id: int
    role: str


def forced_leads(last: Cache, vocabulary: Vocabulary) -> list[ForcedLead]:
    """One for each row of `last`, which are answer positions. The rows before them need not be in that view."""
    whole = Cache(last.contents)
    prefill = last.header.settings.get("prefill") or ""
    leads: list[ForcedLead] = []
    lead_tokens: list[tuple[int, Token]] = []
    stored = last.contents.examples.select(["lead_probability", "lead_rival"]).take(last.example_of_row).to_pydict()
    for number, (row, record) in enumerate(zip(last.rows.tolist(), last.records(), strict=True)):
        if (probability := stored["lead_probability"][number]) is not None:
            rival = stored["lead_rival"][number]
            leads.append(ForcedLead(probability, None if rival is None else spell_tokens(last.tokenizer, [rival])[0]))
            continue
        tail = _stored_tail(whole, row)
        length = _lead_length(tail, record.get("text"), prefill, last.tokenizer)
        if length == len(tail):
            leads.append(ForcedLead(probability=None))
        else:
            leads.append(ForcedLead(probability=1.0))
            lead_tokens += [(number, token) for token in tail[len(tail) - length :]]
    if not lead_tokens:
        return leads

    probabilities, likeliest = _predict(whole, [token for _, token in lead_tokens], vocabulary)
    spellings = spell_tokens(last.tokenizer, likeliest)
    for place, (number, token) in enumerate(lead_tokens):
        so_far, instead = leads[number]
        assert so_far is not None
        if instead is None and likeliest[place] != token.id:
            instead = spellings[place]
        leads[number] = ForcedLead(so_far * probabilities[place], instead)
    return leads


def _stored_tail(whole: Cache, last_row: int) -> list[Token]:
    """An example's last tokens, as far back as they are stored without a gap."""
    first_row = max(0, last_row + 1 - TAIL_ROWS)
    columns = whole.contents.tokens.slice(first_row, last_row + 1 - first_row).to_pydict()
    rows = range(first_row, last_row + 1)
    tokens = list(map(Token, rows, columns["position"], columns["token_id"], columns["role"]))
    example_of_row = whole.contents.example_of_row
    return [
        token
        for token in tokens
        if example_of_row[token.row] == example_of_row[last_row]
        and tokens[-1].position - token.position == last_row - token.row
    ]


def _lead_length(tail: list[Token], text: object, prefill: str, tokenizer: Tokenizer) -> int:
    """How many of the tail's tokens were added; all of them, if the lead's start is not within it.

    `text` is the record's field of that name, if it has one.
    """
    role = tail[-1].role
    if role == "assistant":
        given = prefill
    elif role == "user" and isinstance(text, str):
        given = text + prefill
    else:
        return 0
    for length in range(len(tail)):
        kept = tail[: len(tail) - length]
        if kept[-1].role != role:
            return len(tail) if given else length
        if given and _ends_with(kept, given[-MATCHED_CHARACTERS:], tokenizer):
            return length
    return len(tail)


def _ends_with(tokens: list[Token], text: str, tokenizer: Tokenizer) -> bool:
    """Whether the tokens and the text end alike, as far back as the shorter of them goes."""
    # Decoding goes after an anchor, since SentencePiece would drop a first token's space.
    anchor = tokenizer.encode("a", add_special_tokens=False).ids
    spelt = tokenizer.decode(anchor + [token.id for token in tokens], skip_special_tokens=False)
    spelt = spelt.removeprefix(tokenizer.decode(anchor, skip_special_tokens=False))
    spelt = spelt.lstrip(REPLACEMENT_CHARACTER)  # The tail may begin within a character.
    return spelt.endswith(text) or text.endswith(spelt)


def _predict(whole: Cache, tokens: list[Token], vocabulary: Vocabulary) -> tuple[list[float], list[int]]:
    """From the final state before each token: that token's probability, and the likeliest token."""
    before = whole.take([token.row - 1 for token in tokens])
    z = whole.readout.standardise(before.states(whole.final_stage).to(vocabulary.device))
    softmax = vocabulary.softmax(z, statistics=True)
    ids = torch.tensor([token.id for token in tokens], device=vocabulary.device)
    probabilities = (vocabulary.logit_of(ids, z) - softmax.logsumexp).exp()
    return probabilities.tolist(), softmax.top.tolist()
