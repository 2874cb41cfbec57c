"""Tables in the terminal."""

from collections.abc import Iterable, Sequence


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[str]], *, numeric: bool = False) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(name, justify="right" if numeric else "left", overflow="fold") for name in header or "  "]
    table = Table(*columns, box=box.SIMPLE_HEAD if header else None, show_header=bool(header), show_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False).print(table)  # Users' text stays text.
