"""A question's tokens, laid out and cut to their budgets exactly as Laya Vision does, so that its checkpoints work.

    causal:         opening, images | state | question, closing | - option \\n | - option \\n ...
    bidirectional:  [CLS]User: images | question [SEP] | [MASK] option | [MASK] option ... [SEP] | state [SEP]

Each piece is tokenised on its own. An option is read at its marker: the newline after it, or the [MASK] before.
"""

import random
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from actcache.heads.questions import Question
from actcache.heads.settings import HeadSettings
from actcache.runtime.errors import ActcacheError
from actcache.tracing.encoder import Encoder
from actcache.tracing.prompts import ProcessedImages

# What a question keeps of the shared budget before its options are cut, the least that it gets, and an option's least.
QUESTION_RESERVE, QUESTION_FLOOR, OPTION_FLOOR = 16, 8, 4
Ids = list[int]
Order = Sequence[int]
"""The indices of a question's options, as the model is shown them."""


class TokenRow(NamedTuple):
    ids: np.ndarray
    starts: np.ndarray
    """Where each option begins, in the order shown, and then where the last one ends."""
    markers: np.ndarray
    """In the labels' own order."""


class Layout(NamedTuple):
    """A question that fits its budgets, before an order of options is chosen."""

    before: Ids
    options: list[Ids]
    after: Ids
    marked_first: bool
    truncated: dict[str, Any] | None

    def row(self, order: Sequence[int]) -> TokenRow:
        starts = np.cumsum([len(self.before), *(len(self.options[label]) for label in order)])
        markers = (starts[:-1] if self.marked_first else starts[1:] - 1)[np.argsort(order)]
        ids = [*self.before, *(token for label in order for token in self.options[label]), *self.after]
        return TokenRow(np.array(ids), starts, markers)


class Sequences:
    def __init__(self, encoder: Encoder, settings: HeadSettings, masked: bool) -> None:
        self.encoder, self.settings, self.masked = encoder, settings, masked
        self.max_len = min(settings.max_len, encoder.max_tokens or settings.max_len)
        self._ids = lru_cache(4096)(lambda text: encoder.tokenizer.encode(text, add_special_tokens=False).ids)
        self._frames = lru_cache(256)(self._find_frame)

    def opening(self, images: ProcessedImages | None) -> Ids:
        return self._frame(images)[0]

    def lay_out(self, images: ProcessedImages | None, state: str, question: Question) -> Layout:
        opening, closing = self._frame(images)
        escape = self.encoder.tokenizer.escape
        asked, texts = f"{question.type} question: {escape(question.instructions)}", map(escape, question.options)
        if self.masked:
            asking, whole = self._ids(f" {asked}"), [self._ids(f" {text}") for text in texts]
        else:
            asking = self._ids(f"\n{asked}{closing}Options:\n")
            whole = [self._ids("- " + text.replace("\n", " ")) for text in texts]
        options = self._cut_options(whole)
        allowance = max(QUESTION_FLOOR, self.settings.head_max_len - sum(len(ids) + 1 for ids in options))
        kept = asking[:allowance]
        if len(asking) > allowance and not self.masked:  # The end has the cue for the options.
            kept = asking[: allowance // 2] + asking[allowance // 2 - allowance :]
        fixed = len(opening) + len(kept) + sum(len(ids) + 1 for ids in options) + 2 * self.masked
        if fixed > self.max_len:
            raise ActcacheError(
                f"its images, question and options take {fixed:,} tokens, and max_len is {self.max_len:,}; "
                "use fewer images or options"
            )
        told = self._ids(escape(state))
        room = told[: max(self.max_len - fixed - self.masked, 0)]
        report = _report(question, whole, options, len(asking) - len(kept), len(told) - len(room))
        if not self.masked:
            return Layout(opening + room + kept, [ids + self._ids("\n")[-1:] for ids in options], [], False, report)
        mask, separator = (self._ids(self._special(name)) for name in ("mask", "sep"))
        after = separator + (room + separator if room else [])
        return Layout(opening + kept + separator, [mask + ids for ids in options], after, True, report)

    def _cut_options(self, whole: list[Ids]) -> list[Ids]:
        options, budget = [ids[: self.settings.option_max_len] for ids in whole], self.settings.head_max_len
        if budget - sum(len(ids) + 1 for ids in options) >= QUESTION_RESERVE:
            return options
        share = (budget - QUESTION_RESERVE) // len(options)
        return [ids[: max(OPTION_FLOOR - self.masked, share - 1)] for ids in options]

    def _frame(self, images: ProcessedImages | None) -> tuple[Ids, str]:
        return self._frames(tuple(images.expansions) if images else ())

    def _find_frame(self, expansions: tuple[str, ...]) -> tuple[Ids, str]:
        """The ids before a user's text, images included, and the text from its end to the start of the reply."""
        if self.masked:
            return self._ids(f"{self._special('cls')}User:{''.join(expansions)}"), ""
        opening, closing = self.encoder.frame(list(expansions))
        return opening, closing + " " * (not closing[-1].isspace()) if closing else "\n"

    def _special(self, name: str) -> str:
        tokenizer = self.encoder.processor.tokenizer
        if not (token := getattr(tokenizer, f"{name}_token")):
            raise ActcacheError(f"{tokenizer.name_or_path} has no {name} token")
        return token


def option_orders(options: int, count: int) -> list[tuple[int, ...]]:
    """The identity, the reversal, then distinct shuffles: Laya's own orders."""
    identity, rng = list(range(options)), random.Random(0)
    orders = dict.fromkeys([tuple(identity), tuple(identity[::-1])])
    for _ in range(100):
        if len(orders) < count:
            rng.shuffle(shuffled := identity.copy())
            orders[tuple(shuffled)] = None
    return list(orders)[:count]


def describe_truncation(report: dict[str, Any]) -> str:
    causes = {
        "options": "options {} lose tokens",
        "indistinguishable": "options {} become the same",
        "instructions_tokens_dropped": "the instructions lose {} tokens",
        "state_tokens_dropped": "the state loses {} tokens",
    }
    return "; ".join(cause.format(report[field]) for field, cause in causes.items() if report[field])


def _report(question: Question, whole: list[Ids], kept: list[Ids], asked: int, told: int) -> dict[str, Any] | None:
    names = question.names
    cut = [name for name, full, ids in zip(names, whole, kept, strict=True) if full != ids]
    if not (cut or asked or told):
        return None
    pairs = combinations(range(len(names)), 2)
    return {
        "options": cut,
        "indistinguishable": sorted(
            sorted([names[a], names[b]]) for a, b in pairs if kept[a] == kept[b] and whole[a] != whole[b]
        ),
        "instructions": bool(asked),
        "instructions_tokens_dropped": asked,
        "state_tokens_dropped": told,
    }
