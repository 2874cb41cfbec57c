"""Make a message fit to print: one short line, with no control character, in the caller's own terms.

Messages quote users' files, which may hold a terminal's escape codes or a megabyte of base64. They also name
options. The source spells those as the command line does, and a Python caller reads them as keywords.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

LONGEST_WORD = 300
LONGEST_MESSAGE = 1500
# Python's spelling of each option that is not simply its name with underscores.
KEYWORDS = {
    "--overwrite": "overwrite=True",
    "--skip-bad": "skip_bad=True",
    "--all-positions": "all_positions=True",
    "--all-pairs": "all_pairs=True",
    "--as-published": "as_published=True",
    "--fetch-urls": "fetch_urls=True",
    "--hold-out": "hold_out=True",
    "--split-by-group": "split_by_group=True",
    "--repair": "repair=True",
    "--column": "columns",
    "--from": "base",
    "--word": "words",
    "--weight": "weights",
    "--where": "cache.select",
}
QUOTED = r"`[^`]*`|(?<!\w)'[^']*'"
OPTION = r"(?<![\w/-])(?P<name>--[a-z][a-z-]*)"
COLUMN_VALUE = r" (?P<field>\w+)=(?P<column>\w*)"
PLAIN_VALUE = r" (?P<value>auto|float32|bfloat16|float16|text|index|letter|last-n)(?=[,;.]|$| or )"

_on_command_line = False


@contextmanager
def command_line_terms() -> Iterator[None]:
    """Within the block, messages name options as they are typed in a shell."""
    global _on_command_line
    before = _on_command_line
    _on_command_line = True
    try:
        yield
    finally:
        _on_command_line = before


def presentable(message: str) -> str:
    """An error or a notice, as the caller should read it."""
    message = re.sub(rf"\S{{{LONGEST_WORD + 1},}}", lambda word: _shorten(word[0], LONGEST_WORD), message)
    message = printable(_shorten(message, LONGEST_MESSAGE))
    if _on_command_line:
        return message
    return re.sub(f"{QUOTED}|{OPTION}(?:{COLUMN_VALUE}|{PLAIN_VALUE})?", _as_keyword, message)


def printable(text: str) -> str:
    """The text with each control character written as its escape, so that no terminal or XML parser acts on it."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _shorten(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    kept = (limit - 1) // 2
    return f"{text[:kept]}…{text[-kept:]}"


def _as_keyword(match: re.Match[str]) -> str:
    name = match["name"]
    if name is None:  # Quoted text is the user's, or a whole command.
        return match[0]
    keyword = KEYWORDS.get(name, name.removeprefix("--").replace("-", "_"))
    if match["field"]:
        return f'{keyword}={{"{match["field"]}": "{match["column"]}"}}'
    if match["value"]:
        return f'{keyword}="{match["value"]}"'
    return keyword if "=" in keyword else f"`{keyword}`"
