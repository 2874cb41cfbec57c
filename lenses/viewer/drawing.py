"""An example's readings as a figure for a paper, and as coloured tables for a terminal."""

from collections.abc import Iterator

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from rich.table import Column, Table
from rich.text import Text

from actcache.lenses.viewer.readings import ExampleReadings
from actcache.runtime.errors import ActcacheError
from actcache.runtime.messages import printable

MAX_FIGURE_POSITIONS = 128
# The most characters of a token that a cell shows.
FIGURE_CHARACTERS = 12
TERMINAL_CHARACTERS = 9
STAGE_COLUMN_CHARACTERS = 6
# A cell that is darker than this has white text.
DARK = 0.6


def draw(example: ExampleReadings, colour: str | None) -> Figure:
    positions = len(example.tokens)
    if positions > MAX_FIGURE_POSITIONS:
        raise ActcacheError(
            f"a figure holds {MAX_FIGURE_POSITIONS} positions, not {positions:,}; pass --last, or save a page"
        )
    reading = example.readings[0]
    shading = example.shading(colour)
    darkness = shading.darkness
    figure = Figure(figsize=(2 + 0.75 * positions, 1.8 + 0.2 * len(example.stages)), layout="constrained")
    axes = figure.subplots()
    lowest, highest = sorted([shading.palest, shading.darkest])
    colour_map = "Blues" if shading.palest < shading.darkest else "Blues_r"
    mesh = axes.pcolormesh(shading.values, cmap=colour_map, vmin=lowest, vmax=highest)
    for row, tokens in enumerate(reading.best()):
        for column, token in enumerate(tokens):
            style = {"color": _text_colour(darkness[row, column]), "fontsize": 7, "parse_math": False}
            label = _label(token, FIGURE_CHARACTERS)
            axes.text(column + 0.5, row + 0.5, label, style, ha="center", va="center", in_layout=False)
    labels = [_label(token["text"], FIGURE_CHARACTERS) for token in example.tokens]
    axes.set_xticks(np.arange(positions) + 0.5, labels, fontsize=8, rotation=30, ha="right", parse_math=False)
    axes.set_yticks(np.arange(len(example.stages)) + 0.5, list(map(str, example.stages)), fontsize=8)
    axes.set_ylabel("stage")
    axes.set_title(f"{reading.lens.name}: {example.title}", fontsize=9, parse_math=False)
    figure.colorbar(mesh, pad=0.01).set_label(printable(shading.name), parse_math=False)
    return figure


def tables(example: ExampleReadings, colour: str | None, width: int) -> Iterator[Table]:
    """As many positions in each as fit the width. Every token is a `Text`, which rich never reads as markup."""
    darkness = example.shading(colour).darkness
    best = example.readings[0].best()
    per_table = max(1, (width - STAGE_COLUMN_CHARACTERS) // (TERMINAL_CHARACTERS + 1))
    for start in range(0, len(example.tokens), per_table):
        shown = range(start, min(start + per_table, len(example.tokens)))
        headers = [Text(_label(example.tokens[position]["text"], TERMINAL_CHARACTERS)) for position in shown]
        columns = [Column(header, no_wrap=True) for header in headers]
        table = Table(Column("stage", justify="right"), *columns, box=None, padding=(0, 1, 0, 0))
        for row in reversed(range(len(example.stages))):
            cells = [_terminal_cell(best[row][position], darkness[row, position]) for position in shown]
            table.add_row(str(example.stages[row]), *cells)
        yield table


def _terminal_cell(token: str, darkness: float) -> Text:
    background = to_hex(colormaps["Blues"](float(darkness)))
    label = _label(token, TERMINAL_CHARACTERS).ljust(TERMINAL_CHARACTERS)
    return Text(label, f"{_text_colour(darkness)} on {background}")


def _text_colour(darkness: float) -> str:
    return "white" if darkness > DARK else "black"


def _label(token: str, limit: int) -> str:
    """A token in at most `limit` characters, with its white space and control characters shown."""
    text = printable(token)
    if not text.strip():
        text = "·" * len(text)
    return text if len(text) <= limit else text[: limit - 1] + "…"
