"""Between tokens and text, as they stand in the middle of a text.

Alone, a token misleads. SentencePiece decodes `▁blue` without its space, and puts a space before whatever it encodes.
So both directions work after an anchor, which is then taken off.
"""

import re
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

REPLACEMENT_CHARACTER = "\ufffd"
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A text is encoded after the first of these that does not merge with it.
ANCHORS = ("\n", "a", "0", ".")


def spell_tokens(tokenizer: "Tokenizer", ids: list[int]) -> list[str]:
    r"""Each token's own text, with its space. A byte that is only part of a character is written as `\xe4`."""
    anchor = tokenizer.encode("a", add_special_tokens=False).ids
    anchor_text = tokenizer.decode(anchor, skip_special_tokens=False)
    texts = tokenizer.decode_batch([[*anchor, token] for token in ids], skip_special_tokens=False)
    spellings = []
    for token, text in zip(ids, texts, strict=True):
        if REPLACEMENT_CHARACTER in text and (content := _bytes_of(tokenizer.id_to_token(token) or "")):
            spellings.append(content.decode(errors="backslashreplace"))
        else:
            spellings.append(text.removeprefix(anchor_text))
    return spellings


def encode_midtext(tokenizer: "Tokenizer", text: str) -> list[int]:
    """The tokens of a text where it follows other text: " blue" begins a word, and "blue" goes on with one."""
    for anchor in ANCHORS[1:] if text[:1].isspace() else ANCHORS:
        before = tokenizer.encode(anchor, add_special_tokens=False).ids
        ids = tokenizer.encode(anchor + text, add_special_tokens=False).ids
        if before and ids[: len(before)] == before and len(ids) > len(before):
            return ids[len(before) :]
    return tokenizer.encode(text, add_special_tokens=False).ids


def increments(tokenizer: "Tokenizer", ids: list[int]) -> list[str]:
    """The text that each token of a sequence adds. A character of several tokens comes with the last of them."""
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer, token) or "" for token in ids]


def _bytes_of(token: str) -> bytes | None:
    """The bytes of a token from a vocabulary of bytes, in SentencePiece's notation or in GPT-2's."""
    if match := BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(match[1])
    alphabet = _byte_alphabet()
    if all(character in alphabet for character in token):
        return bytes(alphabet[character] for character in token)
    return None


@cache
def _byte_alphabet() -> dict[str, int]:
    """GPT-2 writes a visible Latin-1 byte as itself, and the others, in order, as the characters from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + place): byte for place, byte in enumerate(hidden)}
