"""What a command prints. Users' text stays text: no markup is read in it, and no control character is sent."""

from collections.abc import Iterable, Sequence

import click

from actcache.runtime.messages import printable
from actcache.runtime.reports.tables import Summary


def say(line: str) -> None:
    click.echo(printable(line))


def print_summary(summary: Summary) -> None:
    for part in summary:
        if isinstance(part, str):
            say(part)
        else:
            print_table(part.header, part.rows, numeric=True)


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[str]], *, numeric: bool = False) -> None:
    """Without a header, it has two columns."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    justify = "right" if numeric else "left"
    columns = [Column(printable(name), justify=justify, overflow="fold") for name in header or ["", ""]]  # type: ignore[arg-type]
    table = Table(*columns, box=box.SIMPLE_HEAD if header else None, show_header=bool(header), show_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False).print(table)
