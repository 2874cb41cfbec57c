"""Find the tokens that spell a text."""

import re

import numpy as np

from actcache.tracing.tokenizer import SafeTokenizer


def spelling_of(text: str, ids: np.ndarray, within: np.ndarray, tokenizer: SafeTokenizer) -> np.ndarray:
    """A mask of the last place that says the text as whole words, or else of the last that says it at all.

    Only tokens in the mask `within` count. If none of those says the text, the mask is empty.
    """
    pieces = tokenizer.increments(ids.tolist())
    ends = np.cumsum([len(piece) for piece in pieces])
    starts = np.r_[0, ends[:-1]]
    ends = np.maximum(ends, starts + 1)  # A token that adds no text is the first bytes of the next character.
    for pattern in (rf"(?<!\w){re.escape(text)}(?!\w)", re.escape(text)) if text else ():
        for match in reversed(list(re.finditer(pattern, "".join(pieces)))):
            found = within & (starts < match.end()) & (ends > match.start())
            if found.any():
                return found
    return np.zeros(len(ids), bool)
