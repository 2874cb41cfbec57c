"""Rows, as the bytes of a JSONL or CSV file, or for a terminal."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

FORMULA_OPENINGS = tuple("=+-@\t\r")


def json_lines(rows: Iterable[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def csv_table(rows: Sequence[dict[str, Any]]) -> bytes:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_OPENINGS) else value

    text = io.StringIO()
    csv.writer(text).writerows([rows[0].keys(), *(map(inert, row.values()) for row in rows)])
    return text.getvalue().encode()


class Table(NamedTuple):
    """For a terminal."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


Summary = list[str | Table]
"""A result as a person should read it: lines, and tables of numbers."""
