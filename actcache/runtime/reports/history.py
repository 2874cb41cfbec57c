"""A training history: entries with a `step` and metrics, and for lenses a `stage`. As files, and sent to W&B."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from actcache.runtime.errors import ActcacheError, first_line, require_package
from actcache.runtime.reports.tables import json_lines

HISTORY_FILE = "history.jsonl"
HISTORY_FIGURE = "history.png"
Entry = dict[str, Any]


def history_files(history: list[Entry], metrics: dict[str, str]) -> dict[str, bytes]:
    """The entries, and a figure with a panel for each of `metrics`, which gives the axis labels."""
    files = {HISTORY_FILE: json_lines(history)}
    if history:
        files[HISTORY_FIGURE] = _draw(history, metrics)
    return files


@contextmanager
def tracking(enabled: bool, config: dict[str, Any]) -> Iterator[Callable[[Entry], None]]:
    """Yield a function that sends an entry to Weights & Biases, or that does nothing."""
    if not enabled:
        yield lambda _: None
        return
    wandb = require_package("wandb", "wandb")
    try:
        run = wandb.init(project=os.environ.get("WANDB_PROJECT", "actcache"), config=config)
    except wandb.Error as error:
        raise ActcacheError(f"cannot start a W&B run: {first_line(error)}") from None

    def log(entry: Entry) -> None:
        prefix = f"stage {entry['stage']}/" if "stage" in entry else ""
        metrics = {prefix + name: value for name, value in entry.items() if name not in ("stage", "step")}
        run.log(metrics | {"step": entry["step"]})

    with run:
        run.define_metric("*", step_metric="step")
        yield log


def _draw(history: list[Entry], metrics: dict[str, str]) -> bytes:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    from actcache.runtime.reports.figures import BLUE, panels, to_bytes

    figure, (row,) = panels("Training history", 1, len(metrics), "step")
    shades = ScalarMappable(Normalize(0, max(entry.get("stage", 0) for entry in history)), "viridis")
    for axes, (metric, label) in zip(row, metrics.items(), strict=True):
        known = (entry for entry in history if entry.get(metric) is not None)
        for stage, entries in groupby(known, lambda entry: entry.get("stage")):
            steps, values = zip(*((entry["step"], entry[metric]) for entry in entries), strict=True)
            axes.plot(steps, values, marker="o", markersize=2, color=BLUE if stage is None else shades.to_rgba(stage))
        axes.set(ylabel=label, yscale="log" if metric.endswith("kl") else "linear")
    if "stage" in history[0]:
        figure.colorbar(shades, ax=row, label="stage")
    return to_bytes(figure)
