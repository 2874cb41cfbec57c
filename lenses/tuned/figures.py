"""The figures of a tuned lens's evaluation, as PNG bytes."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from actcache.lenses.tuned.behavior import Behavior
from actcache.runtime.messages import printable
from actcache.runtime.reports.figures import BLUE, GREY, VERMILION, panels, to_bytes

MAX_ALPHABETS = 6
# Each metric's label, and the level that it is read against.
PANELS = {
    "accuracy": ("accuracy", None),
    "margin": ("label margin (logits)", 0),
    "correct_restricted_prob": ("P(correct | a label)", None),
    "label_mass_full": ("P(a label)", None),
    "content_margin": ("content margin (logits)", 0),
}


def draw_stages(title: str, lens_name: str, means: list[dict[str, Any]], last_position: list[dict[str, Any]]) -> bytes:
    """KL and top-1 agreement by stage. `last_position` is drawn dashed, and may be empty."""
    figure, ((divergences, agreements),) = panels(title, 1, 2, "stage")
    # Each lens's prefix in the rows, and its colour. For the logit lens itself, the two are one entry.
    lenses = {lens_name: ("", BLUE)} | {"logit lens": ("logit_lens_", VERMILION)}
    curves = [(means, "", "-")]
    if last_position:
        curves.append((last_position, ", last position", "--"))
    for rows, suffix, style in curves:
        stages = [row["stage"] for row in rows]
        for name, (prefix, colour) in lenses.items():
            for axes, metric in ((divergences, "kl"), (agreements, "top1")):
                values = [row[prefix + metric] for row in rows]
                axes.plot(stages, values, style, marker="o", markersize=3, color=colour, label=name + suffix)
    divergences.set(yscale="log", ylabel="KL to the final distribution (nats)")
    agreements.set(ylim=(-0.02, 1.02), ylabel="top-1 agreement with the model")
    agreements.yaxis.set_major_formatter(PercentFormatter(1))
    agreements.legend(frameon=False)
    return to_bytes(figure)


def draw_behavior(behavior: Behavior, model: str, lens_name: str) -> bytes:
    """A column for each alphabet of labels. Bands are 95% intervals, and a dotted line marks a milestone."""
    schemes = list(dict.fromkeys(row["scheme"] for row in behavior.summary))[:MAX_ALPHABETS]
    metrics = [metric for metric in PANELS if any(row["metric"] == metric for row in behavior.summary)]
    title = f"{model} at the answer position: {behavior.variants:,} variants of {behavior.groups:,} groups"
    figure, grid = panels(title, len(metrics), len(schemes), "stage")
    for metric, line in zip(metrics, grid, strict=True):
        label, level = PANELS[metric]
        line[0].set_ylabel(label)
        for scheme, axes in zip(schemes, line, strict=True):
            axes.sharey(line[0])
            if level is not None:
                axes.axhline(level, color=GREY, linewidth=0.8)
            _draw_panel(axes, behavior, scheme, metric, lens_name)
    for scheme, axes in zip(schemes, grid[0], strict=True):
        remark = " (not what the model says here)" if scheme in behavior.unanswered else ""
        axes.set_title(printable(scheme) + remark, fontsize=10, parse_math=False)
    grid[0, 0].legend(frameon=False)
    return to_bytes(figure)


def _draw_panel(axes: Axes, behavior: Behavior, scheme: str, metric: str, lens_name: str) -> None:
    panel_rows = [row for row in behavior.summary if row["scheme"] == scheme and row["metric"] == metric]
    for lens, colour, name in (("logit", VERMILION, "logit lens"), ("tuned", BLUE, lens_name)):
        rows = [row for row in panel_rows if row["lens"] == lens]
        if not rows:
            continue
        stages = [row["stage"] for row in rows]
        axes.plot(stages, [row["mean"] for row in rows], color=colour, label=name)
        if rows[0]["ci_low"] is not None:
            lows = [row["ci_low"] for row in rows]
            highs = [row["ci_high"] for row in rows]
            axes.fill_between(stages, lows, highs, color=colour, alpha=0.2, linewidth=0)
        readable = behavior.milestones.get(f"{lens}/{scheme}/label_readable_stage")
        if metric == "margin" and readable is not None:
            axes.axvline(readable, color=colour, linestyle=":")
