"""What every reader yields, and the readers of text that holds JSON.

A record that cannot be read is yielded as its error, so that the caller can stop or skip it.
"""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from actcache.data.files import open_file
from actcache.runtime.errors import ActcacheError, first_line

Rows = Iterator[tuple[str, Any]]
"""Each record, after the place where it stands."""
MAX_LINE_CHARACTERS = 1 << 26
NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def numbered(name: str, rows: Iterable[Any]) -> Rows:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def read_lines(path: Path) -> Iterator[str]:
    # Bad bytes pass the decoder, which works in blocks, so that the error can name their line.
    with open_file(path) as binary:
        file = io.TextIOWrapper(binary, encoding="utf-8-sig", errors="surrogateescape")
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise ActcacheError(f"{path}, line {number}: it has over {MAX_LINE_CHARACTERS:,} characters")
            if NOT_TEXT.search(line):
                raise ActcacheError(f"{path}, line {number}: it is not UTF-8 text; save the file as UTF-8")
            yield line


def read_json_lines(path: Path) -> Rows:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            try:
                record = json.loads(line.rstrip())
            except json.JSONDecodeError as error:
                record = ActcacheError(f"it is not valid JSON: {error.msg} (column {error.colno})")
            yield f"{path}, line {number}", record


def read_json(path: Path) -> Rows:
    """A list of records, or records one after another, without holding the file in memory."""
    import ijson

    with open_file(path) as file:
        head = file.read(4096)
        file.seek(len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0)
        opening = head.removeprefix(codecs.BOM_UTF8).lstrip()[:1]
        if not opening:
            return
        records = ijson.items(file, "item" if opening == b"[" else "", use_float=True, multiple_values=True)
        number = 0
        try:
            for number, record in enumerate(records, 1):
                yield f"{path}, record {number}", record
        except (ijson.JSONError, UnicodeError) as error:
            cause = f"it is not valid UTF-8 JSON: {first_line(error)}"
            raise ActcacheError(f"{path}, record {number + 1}: {cause}") from None
