"""The tokens whose logits are compared, and the number that a final state is given."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from actcache.patching.pairs import Pair
from actcache.patching.settings import Metric
from actcache.runtime.errors import ActcacheError
from actcache.store.readout import Readout
from actcache.tracing.choices import shared_lead, space_after, tokens_after
from actcache.tracing.encoder import Encoder
from actcache.tracing.prompts import Prompt

# Of final states whose whole vocabulary is read at once.
ROWS_AT_ONCE = 128


class AnswerTokens(NamedTuple):
    ids: list[int]
    """The recipient's and the donor's, and then any other option's."""
    lead: list[int]
    """What both answers begin with. The prompts take it on, as they do a label's."""


def answer_tokens(pair: Pair, recipient: Prompt, encoder: Encoder) -> AnswerTokens | None:
    """None if the pair gives no answers and is not multiple-choice."""
    answers = pair.answers or _own_answers(pair)
    if not answers:
        return None
    if answers[0] == answers[1]:
        raise ActcacheError(f"both of its answers are {answers[0]!r}, so no patch could move one to the other")
    if isinstance(answers[0], str):
        ids, lead = spell_answers(list(map(str, answers)), recipient, encoder)
    else:
        ids, lead = list(map(int, answers)), []
        if max(ids) >= encoder.vocabulary_size:
            raise ActcacheError(f"the model has no token {max(ids):,}; its last is {encoder.vocabulary_size - 1:,}")
    choices = recipient.choices
    for rivals in (choices.label_ids, choices.content_ids or []) if choices else ():
        if set(ids) <= set(rivals):
            return AnswerTokens(list(dict.fromkeys([*ids, *rivals])), lead)
    return AnswerTokens(ids, lead)


def spell_answers(answers: Sequence[str], prompt: Prompt, encoder: Encoder) -> AnswerTokens:
    """The first token that tells each answer from the others, as it would be spelt after the prompt."""
    tokenizer = encoder.tokenizer
    taken = prompt.choices.lead if prompt.choices else []
    spellings = []
    for answer in answers:
        space = "" if answer[0].isspace() else space_after(prompt.text)
        ids = tokens_after(prompt.text, space + answer, tokenizer)
        if not ids or ids[: len(taken)] != taken:
            raise ActcacheError(f"{answer!r} would merge with the prompt's last token; change the prompt's end")
        spellings.append(ids[len(taken) :])
    lead = shared_lead(spellings)
    if len(answers) == 1:  # Only a space of its own goes before it.
        lead = lead[:1] if len(lead) > 1 and not tokenizer.spell(lead[:1])[0].strip() else []
    ids = [spelling[len(lead)] for spelling in spellings if len(spelling) > len(lead)]
    blank = [not text.strip() for text in tokenizer.spell(ids)]
    if len(ids) < len(answers) or (lead and prompt.choices) or blank != [not answer.strip() for answer in answers]:
        named = " from ".join(map(repr, answers))
        raise ActcacheError(f"the next token cannot tell {named}; use other answers, or give `answer_ids`")
    return AnswerTokens(ids, lead)


class Scores(NamedTuple):
    values: np.ndarray
    flipped: np.ndarray | None
    """Whether the donor's answer has the highest logit of the options."""


def score(
    finals: Float[Tensor, "cells d"], readout: Readout, answers: AnswerTokens | None, metric: Metric | None
) -> Scores:
    """The metric, or else the logit of the donor's answer less that of the recipient's."""
    if answers is None:
        assert metric
        return Scores(apply_metric(finals, readout, metric), None)
    logits = readout.of_tokens(answers.ids)(finals).cpu().numpy()
    values = apply_metric(finals, readout, metric) if metric else logits[:, 1] - logits[:, 0]
    return Scores(values, logits.argmax(1) == 1)


def apply_metric(finals: Float[Tensor, "cells d"], readout: Readout, metric: Metric) -> np.ndarray:
    values = []
    for block in finals.split(ROWS_AT_ONCE):
        for logits in readout(block):
            values.append(torch.as_tensor(metric(logits), dtype=torch.float32).clone())
            if values[-1].numel() != 1:
                raise ValueError(f"`metric` must return one number, not a tensor of shape {tuple(values[-1].shape)}")
    return torch.stack([value.reshape(()) for value in values]).cpu().numpy()


def _own_answers(pair: Pair) -> tuple[str, ...]:
    """The correct labels; or the correct options' own words, where the label is the same."""
    ours = pair.recipient.choices
    theirs = pair.donor.choices
    if not (ours and theirs):
        return ()
    labels = ours.labels[ours.correct], theirs.labels[theirs.correct]
    if labels[0] != labels[1] or not (ours.options and theirs.options):
        return labels
    return ours.options[ours.correct], theirs.options[theirs.correct]
