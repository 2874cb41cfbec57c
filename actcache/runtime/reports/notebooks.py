"""A summary and its figures, as a notebook shows them. Users' text stays text."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING

from actcache.runtime.reports.tables import Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def as_html(summary: Summary, figures: Iterable["Figure"]) -> str:
    from actcache.runtime.reports.figures import to_bytes

    pieces = []
    for part in summary:
        if isinstance(part, str):
            pieces.append(f"<p>{escape(part)}</p>")
        else:
            rows = [_row("th", part.header), *(_row("td", row) for row in part.rows)]
            pieces.append(f"<table>{''.join(rows)}</table>")
    for figure in figures:
        content = base64.b64encode(to_bytes(figure)).decode()
        pieces.append(f'<img style="max-width: 100%" src="data:image/png;base64,{content}">')
    # Jupyter would typeset whatever stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(pieces)}</div>'


def _row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
