"""Plain text: one file of paragraphs, or a document in each of several files."""

import json
import re
from itertools import groupby, islice, pairwise
from pathlib import Path

from actcache.data.fields import CONTENT
from actcache.data.files import format_of
from actcache.data.readers.lines import Rows, read_lines
from actcache.data.readers.tables import DELIMITERS, MAX_TITLE_ROWS, is_spaced, split_line
from actcache.runtime.errors import ActcacheError

JSON_LIST_OF_RECORDS = re.compile(r'\s*\[\s*\{\s*"[^"]*"\s*:')
COLUMN_NAME = re.compile(r"[\w -]{0,40}")
KEY_COLUMNS = {*CONTENT, "question", "word", "w"}


def read_paragraphs(path: Path) -> Rows:
    """Blank lines separate the file's documents."""
    _require_prose(path)
    numbered_lines = enumerate(read_lines(path), 1)
    for has_text, run in groupby(numbered_lines, lambda numbered: bool(numbered[1].strip())):
        if has_text:
            numbers, lines = zip(*run, strict=True)
            yield f"{path}, line {numbers[0]}", {"text": "".join(lines).removesuffix("\n")}


def read_document(path: Path, root: Path) -> Rows:
    """The whole file, named by its path within `root`."""
    _require_prose(path)
    if text := "".join(read_lines(path)).strip():
        yield str(path), {"id": path.relative_to(root).as_posix(), "text": text}


def _require_prose(path: Path) -> None:
    """Spreadsheets save tables as `.txt`, and logs of JSON often have that name."""
    if format_of(path) != ".txt":
        return
    lines = list(islice((line.rstrip("\n") for line in read_lines(path) if line.strip()), 2 * MAX_TITLE_ROWS))
    if not lines:
        return
    if JSON_LIST_OF_RECORDS.match("".join(lines[:3])):
        kind, suffix = "a JSON list", ".json"
    elif all(map(_is_json_record, lines[:3])):
        kind, suffix = "JSON lines", ".jsonl"
    elif _is_tab_separated(lines) or _has_header(lines, "\t"):
        kind, suffix = "a tab-delimited table", ".tsv"
    elif any(_has_header(lines, delimiter) for delimiter in DELIMITERS):
        kind, suffix = "a table", ".csv"
    else:
        return
    raise ActcacheError(f"{path} looks like {kind}, not prose; name it {suffix}, or .md to read it as it is")


def _is_json_record(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except ValueError:
        return False


def _is_tab_separated(lines: list[str]) -> bool:
    """Whether every line, after at most a short title, has the same number of tabs, and not as an indent."""
    counts = [line.count("\t") if "\t" in line.strip() else 0 for line in lines]
    rows = counts[next((index for index, count in enumerate(counts[:3]) if count), 0) :]
    return len(rows) > 1 and rows[0] > 0 and len(set(rows)) == 1


def _has_header(lines: list[str], delimiter: str) -> bool:
    """Whether a line names some columns, one of them a field, and the next has as many cells."""
    for line, following in pairwise(lines[: MAX_TITLE_ROWS + 1]):
        if len(line) + len(following) > 1 << 16 or delimiter not in line or is_spaced(line, delimiter):
            continue
        names = [name.lower() for name in split_line(line, delimiter)]
        named = not KEY_COLUMNS.isdisjoint(names) and all(map(COLUMN_NAME.fullmatch, names))
        if named and sum(map(bool, names)) > 1 and len(split_line(following, delimiter)) == len(names):
            return True
    return False
