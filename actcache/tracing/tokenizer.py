"""A tokenizer for which a user's text stays text, even where it spells a special token such as `<image>`.

Special tokens are matched before normalisation. So `escape` puts a Unicode noncharacter inside each spelling,
and an extra normaliser takes it out again: the match is broken, and the text is tokenised as it was written.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer, normalizers

from actcache.runtime.errors import ActcacheError
from actcache.runtime.text.spelling import increments, spell_tokens

BREAK = "\ufdd0"
# A first guess at a window's length. Few texts have more.
CHARACTERS_PER_TOKEN = 6
# A long text is counted in blocks of this many characters. Cutting it there adds at most a few tokens each time.
BLOCK_CHARACTERS = 1 << 16
TOKENS_PER_CUT = 16
TO_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)


class SafeTokenizer:
    def __init__(self, tokenizer: Any, placeholders: Iterable[int]) -> None:
        """`tokenizer` is transformers'. `placeholders` are ids to treat as special, whatever it says of them."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ActcacheError(f"{type(tokenizer).__name__} gives no character offsets, which roles need")
        self._backend = backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        backend.no_truncation()  # A tokenizer file may ask for either, and would get it silently.
        backend.no_padding()
        self.json: str = backend.to_str()
        added = backend.get_added_tokens_decoder()
        extra = set(placeholders)
        if backend.get_vocab_size() - len(added) < 2:
            # transformers builds an empty tokenizer when a folder has no tokenizer files.
            raise ActcacheError(f"{tokenizer.name_or_path} has no tokenizer; save one beside the model")
        special = [token for number, token in added.items() if token.special or number in extra]
        backend.add_special_tokens([_unnormalised(token) for token in special if token.normalized])
        original = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *original])
        self.special_spellings = [token.content for token in special if len(token.content) > 1]
        self._openings = re.compile("|".join({re.escape(text[:2]) for text in self.special_spellings}) or "(?!)")

    def escape(self, text: str) -> str:
        if BREAK in text:
            raise ActcacheError("its text holds the Unicode noncharacter U+FDD0")
        if self._openings.search(text):
            for spelling in self.special_spellings:
                text = text.replace(spelling, spelling[0] + BREAK + spelling[1:])
        return text

    def encode(self, text: str, add_special_tokens: bool) -> Encoding:
        return self._backend.encode(text, add_special_tokens=add_special_tokens)

    def clearly_exceeds(self, texts: list[str], limit: int) -> bool:
        """Whether long texts have more than `limit` tokens. It stops counting once they do."""
        if sum(map(len, texts)) <= max(limit, BLOCK_CHARACTERS):
            return False
        count = 0
        for text in texts:
            for start in range(0, len(text), BLOCK_CHARACTERS):
                block = self.escape(text[start : start + BLOCK_CHARACTERS].strip())
                count += len(self.encode(block, add_special_tokens=False)) - TOKENS_PER_CUT
                if count > limit:
                    return True
        return False

    def ending(self, text: str, tokens: int) -> str:
        """A text, or as much of its end as surely holds its last `tokens` tokens."""
        return text if len(text) <= BLOCK_CHARACTERS else text[-(tokens + TOKENS_PER_CUT) * self._longest_token :]

    def spell(self, ids: list[int]) -> list[str]:
        return spell_tokens(self._backend, ids)

    def increments(self, ids: list[int]) -> list[str]:
        return increments(self._backend, ids)

    def decode(self, ids: list[int]) -> str:
        return self._backend.decode(ids)

    def windows(self, text: str, size: int) -> list[str]:
        """Cut a text into pieces of at most `size` tokens, between words where possible. Nothing is dropped."""
        pieces = []
        start = 0
        while start < len(text):
            pieces.append(self._first_window(text, start, size))
            start += len(pieces[-1])
        return pieces

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._backend.get_vocab()))

    def _first_window(self, text: str, start: int, size: int) -> str:
        length = CHARACTERS_PER_TOKEN * size
        # A piece may tokenise differently once cut, so it is measured again until it fits.
        while True:
            piece = _whole_words(text, start, length)
            escaped = self.escape(piece)
            encoding = self.encode(escaped, add_special_tokens=True)
            if len(encoding) <= size or len(piece) == 1:
                return piece
            fitting = len(escaped[: max(end for _, end in encoding.offsets[:size])].replace(BREAK, ""))
            length = min(max(fitting, 1), len(piece) - 1)


def _whole_words(text: str, start: int, length: int) -> str:
    """That many characters, less a broken word at the end, unless that word is half of them."""
    end = start + length
    words = TO_LAST_WORD_END.match(text, start + length // 2, end + 1) if end < len(text) else None
    return text[start : words.end() if words else end]


def _unnormalised(token: AddedToken) -> AddedToken:
    edges = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip")}
    return AddedToken(token.content, normalized=False, special=True, **edges)
