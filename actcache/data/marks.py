"""Where a text says that its images go. A mark that is not one of these stays text.

in a chat      every `<image>`, if there are as many as images                LLaVA, ShareGPT, LLaMA-Factory
in a prompt    `<image>` on a first or last line of its own                   LLaVA's questions
anywhere       `<image 2>`, if the record has the column `image_2`            MMMU
"""

import re
from collections.abc import Mapping
from typing import Any

from actcache.runtime.errors import ActcacheError

Parts = list[str | None]
"""Texts, with None wherever the next image goes."""
MARK = "<image>"
# The newline only sets a mark apart. A chat template has its own way to do that.
MARK_WITH_NEWLINES = re.compile(r"(?:\r?\n)?<image>(?:\r?\n)?")
FIRST_LINES = re.compile(r"(?:<image>[ \t]*(?:\r?\n|$))*")
NUMBERED_MARK = re.compile(r"<image ([0-9]{1,3})>")
NUMBERED_COLUMN = re.compile(r"image_([0-9]{1,3})")


def split_at_marks(text: str) -> Parts:
    parts: Parts = []
    for piece in MARK_WITH_NEWLINES.split(text):
        parts += [piece, None] if piece else [None]
    return parts[:-1] or [text]


def prompt_parts(text: str, images: int) -> Parts:
    """Images come first, unless there is a mark on a line of its own for each."""
    opening = FIRST_LINES.match(text)
    assert opening
    lines = text[opening.end() :].rstrip().split("\n")
    closing = 0
    while closing < len(lines) - 1 and lines[-1 - closing].strip() == MARK:
        closing += 1
    leading = opening[0].count(MARK)
    if not images or leading + closing != images:
        return [*[None] * images, text]
    rest = "\n".join(lines[:-closing]).removesuffix("\r") if closing else text[opening.end() :]
    return [*[None] * leading, rest, *[None] * closing]


def numbered_images(fields: Mapping[str, Any]) -> dict[int, Any]:
    """The values of the columns `image_1`, `image_2` and so on that have one, in order."""
    matches = ((NUMBERED_COLUMN.fullmatch(name.strip().lower()), value) for name, value in fields.items())
    found = {int(match[1]): value for match, value in matches if match and value is not None}
    return dict(sorted(found.items(), key=lambda entry: entry[0]))


def numbered_parts(text: str, images: Mapping[int, Any]) -> tuple[Parts, list[Any]]:
    """Each image goes where it is first mentioned. Where some are mentioned, the others are left out.

    In MMMU those belong to the explanation, and would give the answer away.
    """
    parts: Parts = []
    used: dict[int, Any] = {}
    start = 0
    for mark in NUMBERED_MARK.finditer(text):
        number = int(mark[1])
        if number not in images:
            raise ActcacheError(f"its text says {mark[0]}, and its column `image_{number}` has no image")
        if number not in used:
            used[number] = images[number]
            parts += [text[start : mark.start()], None]
            start = mark.end()
    if not used:
        return prompt_parts(text, len(images)), list(images.values())
    return [part for part in [*parts, text[start:]] if part != ""], list(used.values())
