"""A question's tokens, laid out and cut to their budgets exactly as Laya Vision does, so that its checkpoints work.

    causal:         opening, images | state | question, closing | - option \\n | - option \\n ...
    bidirectional:  [CLS]User: images | question [SEP] | [MASK] option | [MASK] option ... [SEP] | state [SEP]

Each piece is tokenised on its own. An option is read at its marker: the newline after it, or the [MASK] before.
"""

import random
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, combinations
from typing import Any, NamedTuple

import numpy as np

from actcache.heads.questions import Question
from actcache.heads.settings import HeadSettings
from actcache.runtime.errors import ActcacheError
from actcache.tracing.encoder import Encoder
from actcache.tracing.prompts import ProcessedImages

# Options are cut until the question has this many tokens of the budget that they share.
QUESTION_RESERVE = 16
# The fewest tokens that cutting leaves a question, and an option.
QUESTION_FLOOR = 8
OPTION_FLOOR = 4
SHUFFLE_ATTEMPTS = 100
Ids = list[int]
Order = Sequence[int]
"""The indices of a question's options, as the model is shown them."""


class TokenRow(NamedTuple):
    """One question in one order of its options, as the model reads it."""

    ids: np.ndarray
    starts: np.ndarray
    """Where each option begins, in the order shown, and then where the last one ends."""
    markers: np.ndarray
    """Where each option is read, in the labels' own order."""


class Layout(NamedTuple):
    """A question that fits its budgets, before an order of options is chosen."""

    before: Ids
    options: list[Ids]
    """Each with its marker."""
    after: Ids
    marker_first: bool
    truncated: dict[str, Any] | None

    def row(self, order: Order) -> TokenRow:
        shown = [self.options[label] for label in order]
        ids = list(chain(self.before, *shown, self.after))
        starts = np.cumsum([len(self.before), *map(len, shown)])
        shown_markers = starts[:-1] if self.marker_first else starts[1:] - 1
        return TokenRow(np.array(ids), starts, markers=shown_markers[np.argsort(order)])


class Sequences:
    def __init__(self, encoder: Encoder, settings: HeadSettings, masked: bool) -> None:
        """`masked` is for a bidirectional backbone, which was trained to fill in [MASK]."""
        self.encoder = encoder
        self.settings = settings
        self.masked = masked
        self.max_len = min(settings.max_len, encoder.max_tokens or settings.max_len)
        self._ids = lru_cache(4096)(lambda text: encoder.tokenizer.encode(text, add_special_tokens=False).ids)
        self._frames = lru_cache(256)(self._find_frame)

    def opening(self, images: ProcessedImages | None) -> Ids:
        """The ids before a user's text, images included."""
        opening, _ = self._frame(images)
        return opening

    def lay_out(self, images: ProcessedImages | None, state: str, question: Question) -> Layout:
        """Cut the options, then the question, then the state's text, each to the room that is left for it."""
        opening, closing = self._frame(images)
        whole_question, whole_options = self._tokenise(question, closing)
        options = self._cut_options(whole_options)
        question_ids = self._cut_question(whole_question, self.settings.head_max_len - _with_markers(options))

        separators = 2 if self.masked else 0
        length = len(opening) + len(question_ids) + _with_markers(options) + separators
        if length > self.max_len:
            raise ActcacheError(
                f"its images, question and options take {length:,} tokens, and max_len is {self.max_len:,}; "
                "use fewer images or options"
            )
        room = self.max_len - length
        if self.masked:  # The state ends with one more separator.
            room = max(room - 1, 0)
        whole_state = self._ids(self.encoder.tokenizer.escape(state))
        state_ids = whole_state[:room]

        truncated = _truncation_report(
            question.names,
            whole_options,
            options,
            instructions_dropped=len(whole_question) - len(question_ids),
            state_dropped=len(whole_state) - len(state_ids),
        )
        if self.masked:
            mask = self._ids(self._special("mask"))
            separator = self._ids(self._special("sep"))
            return Layout(
                before=opening + question_ids + separator,
                options=[mask + ids for ids in options],
                after=separator + state_ids + separator if state_ids else separator,
                marker_first=True,
                truncated=truncated,
            )
        newline = self._ids("\n")[-1:]
        return Layout(
            before=opening + state_ids + question_ids,
            options=[ids + newline for ids in options],
            after=[],
            marker_first=False,
            truncated=truncated,
        )

    def _tokenise(self, question: Question, closing: str) -> tuple[Ids, list[Ids]]:
        """The question's ids, and each option's without its marker."""
        escape = self.encoder.tokenizer.escape
        heading = f"{question.type} question: {escape(question.instructions)}"
        options = [escape(option) for option in question.options]
        if self.masked:
            return self._ids(f" {heading}"), [self._ids(f" {option}") for option in options]
        lines = ["- " + option.replace("\n", " ") for option in options]
        return self._ids(f"\n{heading}{closing}Options:\n"), [self._ids(line) for line in lines]

    def _cut_options(self, whole: list[Ids]) -> list[Ids]:
        options = [ids[: self.settings.option_max_len] for ids in whole]
        budget = self.settings.head_max_len - QUESTION_RESERVE
        if _with_markers(options) <= budget:
            return options
        share = budget // len(options) - 1  # Less the marker.
        floor = OPTION_FLOOR - 1 if self.masked else OPTION_FLOOR  # Laya counts a [MASK] towards it, but no newline.
        return [ids[: max(floor, share)] for ids in options]

    def _cut_question(self, whole: Ids, room: int) -> Ids:
        room = max(room, QUESTION_FLOOR)
        if len(whole) <= room or self.masked:
            return whole[:room]
        # The middle goes, since the end has the cue for the options.
        from_start = room // 2
        from_end = room - from_start
        return whole[:from_start] + whole[-from_end:]

    def _frame(self, images: ProcessedImages | None) -> tuple[Ids, str]:
        return self._frames(tuple(images.expansions) if images else ())

    def _find_frame(self, expansions: tuple[str, ...]) -> tuple[Ids, str]:
        """The ids before a user's text, images included, and the text from its end to the start of the reply."""
        if self.masked:
            return self._ids(f"{self._special('cls')}User:{''.join(expansions)}"), ""
        opening, closing = self.encoder.frame(list(expansions))
        if not closing:
            closing = "\n"
        elif not closing[-1].isspace():
            closing += " "
        return opening, closing

    def _special(self, name: str) -> str:
        tokenizer = self.encoder.processor.tokenizer
        token = getattr(tokenizer, f"{name}_token")
        if not token:
            raise ActcacheError(f"{tokenizer.name_or_path} has no {name} token")
        return token


def option_orders(options: int, count: int) -> list[tuple[int, ...]]:
    """At most `count` distinct orders: the identity, the reversal, then shuffles. They are Laya's own."""
    identity = tuple(range(options))
    orders = dict.fromkeys([identity, identity[::-1]])
    rng = random.Random(0)
    for _ in range(SHUFFLE_ATTEMPTS):
        if len(orders) >= count:
            break
        shuffled = list(identity)
        rng.shuffle(shuffled)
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


def _with_markers(options: list[Ids]) -> int:
    """How many tokens the options take, with a marker each."""
    return sum(len(ids) + 1 for ids in options)


def _truncation_report(
    names: Sequence[str], whole: list[Ids], kept: list[Ids], instructions_dropped: int, state_dropped: int
) -> dict[str, Any] | None:
    """An answer's `truncated` field, or None if nothing was cut. `whole` and `kept` are the options' ids."""
    cut = [name for name, before, after in zip(names, whole, kept, strict=True) if before != after]
    if not (cut or instructions_dropped or state_dropped):
        return None
    indistinguishable = []
    for first, second in combinations(range(len(names)), 2):
        if kept[first] == kept[second] and whole[first] != whole[second]:
            indistinguishable.append(sorted([names[first], names[second]]))
    return {
        "options": cut,
        "indistinguishable": sorted(indistinguishable),
        "instructions": bool(instructions_dropped),
        "instructions_tokens_dropped": instructions_dropped,
        "state_tokens_dropped": state_dropped,
    }
