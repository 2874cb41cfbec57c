"""A grid as a figure for a paper, and as coloured tables for a terminal."""

from collections.abc import Iterator

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from rich.table import Column, Table
from rich.text import Text

from actcache.lenses.viewer.grid import Grid, visible
from actcache.runtime.errors import ActcacheError
from actcache.runtime.messages import printable

MOST_DRAWN = 128
CELL_CHARACTERS = 9
DARK = 0.6


def draw(grid: Grid, colour: str | None) -> Figure:
    if len(grid.tokens) > MOST_DRAWN:
        raise ActcacheError(
            f"a figure holds {MOST_DRAWN} positions, not {len(grid.tokens):,}; pass --last, or save a page"
        )
    (values, name, ends), depths = grid.shades(colour), _depths(grid, colour)
    figure = Figure(figsize=(2 + 0.75 * len(grid.tokens), 1.8 + 0.2 * len(grid.stages)), layout="constrained")
    axes = figure.subplots()
    mesh = axes.pcolormesh(values, cmap="Blues" if ends[0] < ends[1] else "Blues_r", vmin=min(ends), vmax=max(ends))
    for row, tokens in enumerate(grid.readings[0].best()):
        for column, token in enumerate(tokens):
            style = {"color": "white" if depths[row, column] > DARK else "black", "fontsize": 7, "parse_math": False}
            axes.text(column + 0.5, row + 0.5, visible(token), style, ha="center", va="center", in_layout=False)
    labels = [visible(token["text"]) for token in grid.tokens]
    axes.set_xticks(np.arange(len(labels)) + 0.5, labels, fontsize=8, rotation=30, ha="right", parse_math=False)
    axes.set_yticks(np.arange(len(grid.stages)) + 0.5, list(map(str, grid.stages)), fontsize=8)
    axes.set_ylabel("stage")
    axes.set_title(f"{grid.readings[0].lens.name}: {grid.title}", fontsize=9, parse_math=False)
    figure.colorbar(mesh, pad=0.01).set_label(printable(name), parse_math=False)
    return figure


def tables(grid: Grid, colour: str | None, width: int) -> Iterator[Table]:
    """As many positions in each as fit the width. Every token is a `Text`, which rich never reads as markup."""
    depths, best, count = _depths(grid, colour), grid.readings[0].best(), max(1, (width - 6) // (CELL_CHARACTERS + 1))
    for start in range(0, len(grid.tokens), count):
        shown = range(start, min(start + count, len(grid.tokens)))
        columns = (Column(Text(visible(grid.tokens[at]["text"], CELL_CHARACTERS)), no_wrap=True) for at in shown)
        table = Table(Column("stage", justify="right"), *columns, box=None, padding=(0, 1, 0, 0))
        for row in reversed(range(len(grid.stages))):
            cells = (
                Text(visible(best[row][at], CELL_CHARACTERS).ljust(CELL_CHARACTERS), _style(depths[row, at]))
                for at in shown
            )
            table.add_row(str(grid.stages[row]), *cells)
        yield table


def _depths(grid: Grid, colour: str | None) -> np.ndarray:
    values, _, (palest, darkest) = grid.shades(colour)
    return ((values - palest) / (darkest - palest)).clip(0, 1)


def _style(depth: float) -> str:
    return f"{'white' if depth > DARK else 'black'} on {to_hex(colormaps['Blues'](float(depth)))}"
