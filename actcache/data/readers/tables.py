"""CSV and TSV files, as people save them: with any usual separator, and perhaps a title above the header."""

import csv
import re
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from actcache.data.fields import FIELDS
from actcache.data.readers.lines import MAX_LINE_CHARACTERS, Rows, read_lines
from actcache.runtime.errors import ActcacheError

# Without a `question`, these do not make a header.
BESIDE_A_QUESTION = {"choices", "answer"}
MAX_TITLE_ROWS = 20
DELIMITERS = ",;\t|"
# What a column's name does not look like: a number, or the end of a sentence.
VALUE = re.compile(r"[\d.,-]+|.*[.?!]", re.DOTALL)


class Header(NamedTuple):
    line: int
    """Counted from 1."""
    delimiter: str
    names: list[str]
    spaced: bool
    """Whether a space follows each separator."""


def read_table(path: Path, key_columns: Collection[str]) -> Rows:
    """The header is the first row that has one of `key_columns`."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    header = _find_header(path, key_columns)
    lines = islice(read_lines(path), header.line, None)
    rows = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    while True:
        place = f"{path}, line {header.line + rows.line_num + 1}"
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            raise ActcacheError(f"{place}: a quotation mark is misplaced or never closed ({error})") from None
        filled = [column for column, cell in enumerate(cells) if cell.strip()]
        # pandas leaves the first column, its index, without a name.
        if any(column >= len(header.names) or (column and not header.names[column]) for column in filled):
            cause = f"it has a cell under no column name; quote text that holds {header.delimiter!r}"
            yield place, ActcacheError(cause)
        elif header.delimiter == "\t" and any(
            "\n" in cell and cell.count("\t") >= max(len(header.names) - 1, 1) for cell in cells
        ):
            raise ActcacheError(f"{place}: a quotation mark opens a cell that swallows the following rows")
        elif _count_known(cells, key_columns) > max(1, len(filled) // 3):
            raise ActcacheError(f"{place}: it looks like a header, and so does line {header.line}; keep one of them")
        elif filled:
            cells += [""] * (len(header.names) - len(cells))
            yield place, {name: cell or None for name, cell in zip(header.names, cells, strict=False) if name}


def split_line(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def is_spaced(line: str, delimiter: str) -> bool:
    return 0 < line.count(f"{delimiter} ") == line.count(delimiter)


def _find_header(path: Path, key_columns: Collection[str]) -> Header:
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else DELIMITERS
    lines = list(islice(read_lines(path), MAX_TITLE_ROWS + 1))
    for index, line in enumerate(lines):
        for delimiter in delimiters:
            names = [cell.lower() for cell in split_line(line, delimiter)]
            keys = set(names).intersection(key_columns)
            if not keys or (keys <= BESIDE_A_QUESTION and "question" not in names):
                continue
            header = Header(index + 1, delimiter, names, is_spaced(line, delimiter))
            if earlier := _earlier_header(lines[:index], header, key_columns):
                raise _no_header(path, key_columns, earlier)
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise ActcacheError(f"{path}, line {header.line}: two columns are named {twice[0]!r}")
            return header
    widest = max((split_line(line, delimiter) for line in lines for delimiter in delimiters), key=len, default=[])
    raise _no_header(path, key_columns, widest)


def _earlier_header(above: list[str], header: Header, key_columns: Collection[str]) -> list[str] | None:
    """The table's first row, if the supposed header is only a later row with a value such as "text"."""
    if _count_known(header.names, key_columns) > 1:
        return None
    width = sum(map(bool, header.names))
    rows = [split_line(line, header.delimiter) for line in above]
    alike = [
        cells
        for cells, line in zip(rows, above, strict=True)
        if sum(map(bool, cells)) >= width and is_spaced(line, header.delimiter) == header.spaced
    ]
    if not alike:
        return None
    has_values = any(VALUE.fullmatch(name) for name in header.names)
    set_apart = not any(rows[-1]) and all(map(any, rows[:-1]))
    # Above a single column, a title is told from an entry by having several words.
    titled = width == 1 and all(" " in " ".join(cells) or cells[0].startswith(("#", "sep=")) for cells in alike)
    return None if (set_apart or titled) and not has_values else alike[0]


def _count_known(cells: list[str], key_columns: Collection[str]) -> int:
    """How many cells name a field. "image" is left out, since it is a common value beside "text"."""
    return len({cell.strip().lower() for cell in cells} & {*FIELDS, *key_columns} - {"image"})


def _no_header(path: Path, key_columns: Collection[str], found: list[str]) -> ActcacheError:
    remedy = "choose one with --column prompt=NAME" if "prompt" in key_columns else "add or correct the header"
    return ActcacheError(
        f"{path}: found no header row with a column named {' or '.join(key_columns)}; "
        f"its columns seem to be {', '.join(found) or 'none':.200}; {remedy}"
    )
