"""The figures of a tuned lens's evaluation, as PNG bytes."""

from typing import TYPE_CHECKING

from matplotlib.ticker import PercentFormatter

from actcache.runtime.messages import printable
from actcache.runtime.reports.figures import BLUE, GREY, VERMILION, panels, to_bytes

if TYPE_CHECKING:
    from actcache.lenses.tuned.behavior import Behavior
    from actcache.lenses.tuned.evaluation import Evaluation

MAX_ALPHABETS = 6
# Each metric's label, and the level that it is read against.
PANELS = {
    "accuracy": ("accuracy", None),
    "margin": ("label margin (logits)", 0),
    "correct_restricted_prob": ("P(correct | a label)", None),
    "label_mass_full": ("P(a label)", None),
    "content_margin": ("content margin (logits)", 0),
}


def draw_evaluation(result: "Evaluation") -> bytes:
    unseen = "held-out " if result.groups_left_out else ""
    title = f"{result.model}: {result.tokens:,} tokens of {result.groups:,} {unseen}groups"
    figure, ((divergences, agreements),) = panels(title, 1, 2, "stage")
    curves = [(result.stages, "", "-")]
    if not result.causal and result.last_position:
        curves.append((result.last_position, ", last position", "--"))
    lenses = {result.lens: ("", BLUE)} | {"logit lens": ("logit_lens_", VERMILION)}
    for rows, suffix, style in curves:
        for name, (prefix, colour) in lenses.items():
            for axes, metric in ((divergences, "kl"), (agreements, "top1")):
                points = [row["stage"] for row in rows], [row[prefix + metric] for row in rows]
                axes.plot(*points, style, marker="o", markersize=3, color=colour, label=name + suffix)
    divergences.set(yscale="log", ylabel="KL to the final distribution (nats)")
    agreements.set(ylim=(-0.02, 1.02), ylabel="top-1 agreement with the model")
    agreements.yaxis.set_major_formatter(PercentFormatter(1))
    agreements.legend(frameon=False)
    return to_bytes(figure)


def draw_behavior(behavior: "Behavior", model: str, lens_name: str) -> bytes:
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
            for lens, colour, name in (("logit", VERMILION, "logit lens"), ("tuned", BLUE, lens_name)):
                wanted = {"lens": lens, "scheme": scheme, "metric": metric}.items()
                if rows := [row for row in behavior.summary if wanted <= row.items()]:
                    stages, mean, low, high = (
                        [row[key] for row in rows] for key in ("stage", "mean", "ci_low", "ci_high")
                    )
                    axes.plot(stages, mean, color=colour, label=name)
                    if low[0] is not None:
                        axes.fill_between(stages, low, high, color=colour, alpha=0.2, linewidth=0)
                readable = behavior.milestones.get(f"{lens}/{scheme}/label_readable_stage")
                if metric == "margin" and readable is not None:
                    axes.axvline(readable, color=colour, linestyle=":")
    for scheme, axes in zip(schemes, grid[0], strict=True):
        axes.set_title(printable(scheme), fontsize=10, parse_math=False)
    grid[0, 0].legend(frameon=False)
    return to_bytes(figure)
