"""Groups of a prompt's tokens, by name: its image, question, options and labels, and its spans and regions."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from actcache.data.examples import Example
from actcache.patching.pairs import column
from actcache.runtime.boxes import centred_in, parse_box
from actcache.runtime.errors import ActcacheError
from actcache.runtime.text.roles import ROLES, TEMPLATE, USER
from actcache.tracing.prompts import Prompt
from actcache.tracing.spans import spelling_of
from actcache.tracing.tokenizer import SafeTokenizer

# Those of VLM-MCQA's study.
PARTS = ("image", "question", "options", "labels")
QUARTERS = {
    "top-left": (0, 0, 0.5, 0.5),
    "top-right": (0.5, 0, 1, 0.5),
    "bottom-left": (0, 0.5, 0.5, 1),
    "bottom-right": (0.5, 0.5, 1, 1),
}
BUILT_IN = tuple(dict.fromkeys([*PARTS, *ROLES, *QUARTERS, "last"]))
RESERVED = ("last", "each", "text", "groups", "regions")


def span_texts(example: Example) -> dict[str, str]:
    """A record's `spans`: for each name, a text in its prompt."""
    spans = _named(example, "spans", '{"subject": "Mary"}')
    if not all(isinstance(text, str) for text in spans.values()):
        raise ActcacheError("each of `spans` must be a text")
    return spans


def region_boxes(example: Example) -> dict[str, np.ndarray]:
    """A record's `regions`: for each name, a box in its images."""
    return {name: parse_box(box) for name, box in _named(example, "regions", '{"cat": [0, 0, 0.5, 1]}').items()}


def own_groups(example: Example) -> list[str]:
    return [*span_texts(example), *region_boxes(example)]


def _named(example: Example, field: str, sample: str) -> dict[str, Any]:
    values = column(example, field) or {}
    if isinstance(values, str):  # A table's cell.
        with suppress(json.JSONDecodeError):
            values = json.loads(values)
    if not isinstance(values, Mapping):
        raise ActcacheError(f"`{field}` must be as in {sample}")
    for name in values:
        if name in RESERVED or name.lstrip("-").isdecimal() or "," in name:
            raise ActcacheError(f"one of `{field}` cannot be named {name!r}")
    return {name: value for name, value in values.items() if value is not None}


def token_groups(prompt: Prompt, tokenizer: SafeTokenizer) -> dict[str, np.ndarray]:
    """The positions of each group that the prompt has. A span replaces a built-in group of its name."""
    masks = {role: prompt.roles == number for number, role in enumerate(ROLES)}
    masks["last"] = np.arange(len(prompt)) == len(prompt) - 1
    masks["labels"], masks["options"] = _labels_and_options(prompt, tokenizer)
    masks["question"] = _question(prompt, masks["labels"], tokenizer)
    boxes = prompt.geometry()[1]
    masks |= {name: centred_in(boxes, box) for name, box in (QUARTERS | region_boxes(prompt.example)).items()}
    for name, text in span_texts(prompt.example).items():
        # The user's words come first, since a template has words too, such as "model".
        found = (
            spelling_of(text, prompt.ids, within, tokenizer)
            for within in (prompt.roles == USER, _is_text(prompt, tokenizer))
        )
        masks[name] = next((mask for mask in found if mask.any()), np.zeros(len(prompt), bool))
        if not masks[name].any():
            raise ActcacheError(f"its prompt does not say {text!r}, which is its span {name!r}")
    return {name: np.flatnonzero(mask) for name, mask in masks.items() if mask.any()}


def _is_text(prompt: Prompt, tokenizer: SafeTokenizer) -> np.ndarray:
    return (prompt.roles >= TEMPLATE) & ~np.isin(tokenizer.spell(prompt.ids.tolist()), tokenizer.special_spellings)


def _question(prompt: Prompt, labels: np.ndarray, tokenizer: SafeTokenizer) -> np.ndarray:
    """The text of the `question` column; or else the user's words, up to any first label."""
    is_user = prompt.roles == USER
    text = column(prompt.example, "question")
    if isinstance(text, str) and text.strip():
        return spelling_of(text.strip(), prompt.ids, is_user, tokenizer)
    if prompt.example.raw and not prompt.example.choices:
        return np.zeros(len(prompt), bool)
    return is_user & (labels.cumsum() == 0)


def _labels_and_options(prompt: Prompt, tokenizer: SafeTokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Of the last list in the prompt, since worked examples may come before it. Empty if any label is not listed."""
    nothing = np.zeros(len(prompt), bool)
    choices = prompt.example.choices
    if not choices or prompt.offsets is None:
        return nothing, nothing
    starts, ends = prompt.offsets.T
    is_user = prompt.roles == USER

    def tokens_of(span: tuple[int, int]) -> np.ndarray:
        return is_user & (starts < span[1]) & (ends > span[0])

    labels = options = nothing
    end = len(prompt.text)
    for number, label in reversed(list(enumerate(choices.labels))):
        option = re.escape(tokenizer.escape(choices.options[number])) if choices.options else r"[^\n]+"
        pattern = re.compile(rf"(?<!\w)(?=({re.escape(label)})[.):\]]+[ \t]*({option}))")
        matches = [match for match in pattern.finditer(prompt.text, 0, end) if tokens_of(match.span(1)).any()]
        if not matches:
            return nothing, nothing
        labels = labels | tokens_of(matches[-1].span(1))
        options = options | tokens_of(matches[-1].span(2))
        end = matches[-1].start()
    return labels, options & ~labels
