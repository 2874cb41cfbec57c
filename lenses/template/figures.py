"""The figure of the next-word diagnostic, as PNG bytes."""

from typing import Any

from matplotlib.ticker import PercentFormatter

from actcache.runtime.reports.figures import BLUE, GREEN, VERMILION, panels, to_bytes


def draw_top_tens(title: str, subsets: dict[str, list[dict[str, Any]]], methods: dict[str, str]) -> bytes:
    """A panel for each subset of the words. `methods` gives each curve's name, and its prefix in the rows."""
    figure, (line,) = panels(title, 1, len(subsets), "stage")
    for axes, (name, rows) in zip(line, subsets.items(), strict=True):
        stages = [row["stage"] for row in rows]
        for (method, prefix), colour in zip(methods.items(), (BLUE, GREEN, VERMILION), strict=True):
            hit_rates = [row[f"{prefix}top10"] for row in rows]
            axes.plot(stages, hit_rates, marker="o", markersize=3, color=colour, label=method)
        axes.set_title(f"{name} ({rows[0]['words']:,})", fontsize=10)
        axes.sharey(line[0])
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    line[0].set(ylabel="in the top ten", ylim=(0, None))
    line[0].legend(frameon=False)
    return to_bytes(figure)
