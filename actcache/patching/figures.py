"""Heat maps and curves of patching results."""

from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from actcache.patching.recovery import doubles
from actcache.patching.summaries import place_labels
from actcache.runtime.messages import printable
from actcache.runtime.reports.figures import BLUE, GREEN, GREY, VERMILION, panels

COLOURS = {"stage": BLUE, "attention": VERMILION, "mlp": GREEN}
ROW_INCHES = 0.16
MOST_ROWS = 200
# A token that comes this often in a row, as an image's does, gets one row of a heat map.
LEAST_RUN = 4


def sweep_figures(means: pa.Table, controls: pa.Table | None, pairs: pa.Table) -> dict[str, Figure]:
    figures = {}
    names = pc.unique(means["where"]).to_pylist()
    kinds = [kind for kind in COLOURS if len(_only(means, site=kind))]
    if "last" in names and kinds:
        figures["last"] = _last_token(_only(means, where="last"), controls, kinds)
    if set(names) - {"last"}:
        rows = _rows(place_labels(pairs, names))
        figures |= {kind: _places(_only(means, site=kind), rows, kind) for kind in kinds}
    if len(heads := _only(means, site="head")):
        place = "last" if "last" in names else None
        title = "Recovery by one head, " + ("at the last token" if place else "at its strongest place")
        figures["head"] = _heads(_only(heads, where=place) if place else heads, "recovery", title)
    return figures


def study_figures(top_heads: pa.Table, direct: pa.Table) -> dict[str, Figure]:
    figures = {}
    if len(top_heads):
        figures["top_heads"], ((axes,),) = panels("The top heads together, on other groups", 1, 1, "heads")
        _curve(axes, top_heads, "k", "recovery", label="top heads", color=BLUE)
        for column, label, style in (("random_mean", "random sets", "-"), ("random_max", "the best of those", ":")):
            axes.plot(top_heads["k"], doubles(top_heads[column]), style, label=label, color=GREY)
        axes.set(xscale="log", ylabel="recovery")
        axes.set_xticks(top_heads["k"].to_pylist(), map(str, top_heads["k"].to_pylist()))
        axes.minorticks_off()
        axes.legend(frameon=False)
    kinds = [kind for kind in COLOURS if len(_only(direct, site=kind))]
    if kinds:
        figures["direct"], ((axes,),) = panels("Direct effect on the recipient's answer", 1, 1, "layer")
        for kind in kinds:
            _curve(axes, _only(direct, site=kind), "layer", "logit", label=kind, color=COLOURS[kind])
        axes.set(ylabel="logits")
        axes.legend(frameon=False)
    elif len(direct):
        figures["direct"] = _heads(direct, "logit", "Direct effect on the recipient's answer")
    return figures


def knockout_figure(change: pa.Table, settings: dict[str, Any]) -> Figure:
    figure, ((axes,),) = panels(f"Attention blocked in windows of {settings['window']} layers", 1, 1, "central layer")
    figure.set_figwidth(7)
    for queries, keys in settings["flows"]:
        if len(rows := _only(change, queries=queries, keys=keys)):
            _curve(axes, rows, "layer", "change", label=printable(f"from {queries} to {keys}"))
    axes.set(ylabel=f"relative change in {'probability' if settings['metric'] == 'probability' else 'the metric'}")
    for text in axes.legend(frameon=False).get_texts():
        text.set_parse_math(False)
    return figure


def _last_token(means: pa.Table, controls: pa.Table | None, kinds: list[str]) -> Figure:
    figure, (row,) = panels("Patching the last token", 1, len(kinds), "layer")
    for axes, kind in zip(row, kinds, strict=True):
        _curve(axes, _only(means, site=kind), "layer", "recovery", label="matched donor", color=COLOURS[kind])
        if controls is not None and len(rows := _only(controls, site=kind, where="last")):
            _curve(axes, rows, "layer", "recovery", label="random donor", color=GREY, linestyle=":")
            axes.legend(frameon=False)
        axes.set(title=kind)
        if axes is not row[0]:
            axes.sharey(row[0])
            axes.autoscale()
    row[0].set(ylabel="recovery")
    return figure


def _curve(axes: Any, rows: pa.Table, x: str, y: str, **style: Any) -> None:
    rows = rows.sort_by(x)
    (line,) = axes.plot(rows[x], doubles(rows[y]), marker=".", **style)
    axes.fill_between(
        rows[x], doubles(rows["ci_low"]), doubles(rows["ci_high"]), color=line.get_color(), alpha=0.15, lw=0
    )


def _rows(labels: dict[str, str]) -> dict[str, list[str]]:
    """The label of each row of a heat map, with its places: groups first, and then positions in order."""
    positions = sorted((name for name in labels if name.lstrip("-").isdecimal()), key=int)
    rows = {name: [name] for name in labels if name not in positions}
    runs = []
    for _, same in groupby(positions, lambda name: labels[name].rpartition(" ")[0]):
        run = list(same)
        runs += [run] if len(run) >= LEAST_RUN else [[name] for name in run]
    size = -(-len(runs) // MOST_ROWS)
    for start in range(0, len(runs), size or 1):
        names = [name for run in runs[start : start + size] for name in run]
        rows[labels[names[0]] + (f" to {names[-1]}" if len(names) > 1 else "")] = names
    return rows


def _places(means: pa.Table, rows: dict[str, list[str]], kind: str) -> Figure:
    row_of = {name: number for number, names in enumerate(rows.values()) for name in names}
    numbers = np.array([row_of[name] for name in means["where"].to_pylist()])
    return _heat_map(means, numbers, list(rows), "recovery", f"Recovery by patching the {kind}", "")


def _heads(means: pa.Table, column: str, title: str) -> Figure:
    heads = means["head"].to_numpy()
    return _heat_map(means, heads, list(map(str, range(heads.max() + 1))), column, title, "head")


def _heat_map(means: pa.Table, rows: np.ndarray, labels: list[str], column: str, title: str, y: str) -> Figure:
    """Where several cells fall on one square, it shows the strongest."""
    layers, columns = np.unique(means["layer"].to_numpy(), return_inverse=True)
    values = doubles(means[column])
    order = np.argsort(np.nan_to_num(np.abs(values), nan=-1))
    grid = np.full((len(labels), len(layers)), np.nan)
    grid[rows[order], columns[order]] = values[order]
    limit = np.nanmax(np.abs(values), initial=0) or 1
    figure = Figure(figsize=(7.5, max(2.4, 1.2 + ROW_INCHES * len(labels))), layout="constrained")
    axes = figure.subplots()
    picture = axes.imshow(grid, cmap="RdBu", vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
    figure.colorbar(picture, label=column, aspect=max(12, len(labels) * 0.8))
    axes.set(title=title, xlabel="layer", ylabel=y, facecolor="#bbbbbb")
    axes.set_yticks(range(len(labels)), map(printable, labels), fontsize=8, parse_math=False)
    ticks = [int(at) for at in MaxNLocator(16, integer=True).tick_values(0, len(layers)) if 0 <= at < len(layers)]
    axes.set_xticks(ticks, map(str, layers[ticks]))
    return figure


def _only(table: pa.Table, **values: str) -> pa.Table:
    for column, value in values.items():
        table = table.filter(pc.field(column) == value)
    return table
