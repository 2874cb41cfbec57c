"""The one look of every figure. They are drawn without pyplot, so they need no display and touch no global state."""

import io
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from actcache.runtime.messages import printable

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE = "#0072b2"
VERMILION = "#d55e00"
GREEN = "#009e73"
GREY = "#777777"


def panels(title: str, rows: int, columns: int, x: str) -> tuple[Figure, Any]:
    """A figure with a grid of axes, indexed [row, column]."""
    row_inches = 3.2 if rows == 1 else 2.3
    figure = Figure(figsize=(min(5 * columns, 13), 0.6 + row_inches * rows), layout="constrained")
    figure.suptitle(printable(title), fontsize=11, parse_math=False)
    grid = figure.subplots(rows, columns, squeeze=False, sharex=True)
    for axes in grid.flat:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in grid[-1]:
        axes.set_xlabel(x)
    return figure, grid


def to_bytes(figure: Figure, kind: str = "png") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=130)
    return buffer.getvalue()
