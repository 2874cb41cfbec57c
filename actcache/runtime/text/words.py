"""What counts as a word, for those who make passages and for the lens that is fitted on them."""

import re
import unicodedata

WORD = re.compile(r"(?<!\w)[^\W\d_]++(?:['\u2019][^\W\d_]++)*+(?!\w)")


def word_key(text: str) -> str:
    """The one spelling under which a word or a phrase is known, in any letter case."""
    return unicodedata.normalize("NFC", " ".join(text.split())).lower().replace("\u2019", "'")


def mentions(text: str, key: str) -> bool:
    """Whether the text says the word or the phrase. "cat's" says "cat", and "catalogue" does not."""
    if text.isascii() and key.partition(" ")[0] not in text.lower():  # The common case, without normalising.
        return False
    text = f" {word_key(text)} "
    at = 0
    while (at := text.find(key, at + 1)) > 0:
        if not (text[at - 1].isalnum() or text[at + len(key)].isalnum()):
            return True
    return False
