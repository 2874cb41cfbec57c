"""Figures, as PNG bytes. They are drawn without pyplot, so they need no display and touch no global state."""

import io
from typing import TYPE_CHECKING

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

if TYPE_CHECKING:
    from actcache.lenses.evaluation import Evaluation

COLOURS = {"tuned lens": "#0072b2", "logit lens": "#d55e00"}


def draw_evaluation(result: "Evaluation") -> bytes:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    divergences, agreements = figure.subplots(1, 2)
    curves = [(result.stages, "", "-")]
    if not result.causal and result.last_position:
        curves.append((result.last_position, ", last position", "--"))
    for rows, suffix, style in curves:
        for name, prefix in ({"logit lens": "logit_lens_"} | {result.lens: ""}).items():
            for axes, metric in ((divergences, "kl"), (agreements, "top1")):
                points = [row["stage"] for row in rows], [row[prefix + metric] for row in rows]
                axes.plot(*points, style, marker="o", markersize=3, color=COLOURS[name], label=name + suffix)
    divergences.set(yscale="log", ylabel="KL to the final distribution (nats)")
    agreements.set(ylim=(-0.02, 1.02), ylabel="top-1 agreement with the model")
    agreements.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (divergences, agreements):
        axes.set_xlabel("stage")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    agreements.legend(frameon=False)
    unseen = "held-out " if result.groups_left_out else ""
    title = f"{result.model}: {result.tokens:,} tokens of {result.groups:,} {unseen}groups"
    figure.suptitle(title, fontsize=11, parse_math=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()
