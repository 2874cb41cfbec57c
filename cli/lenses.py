"""`actcache fit` and `actcache eval`: make a lens, and score it."""

from typing import TYPE_CHECKING, Any

import click

import actcache
from actcache.cli import options
from actcache.cli.tables import print_table
from actcache.lenses.settings import FORMATS, RECIPES, FitSettings
from actcache.runtime.stages import format_stages

if TYPE_CHECKING:
    from actcache.lenses.tuned.behavior import Behavior


@click.group()
def fit() -> None:
    """Fit a lens from a cache.

    Example: actcache fit tuned runs/cache -o runs/lens
    """


@fit.command()
@click.argument("cache")
@options.output("the lens", "LENS")
@click.option("--recipe", type=click.Choice(RECIPES), default=FitSettings.recipe, help="sgd is the published one.")
@options.stages
@options.where
@click.option("--steps", type=int, help="[default: the recipe's]")
@click.option("--tokens-per-step", type=int, help="[default: the recipe's]")
@click.option("--seed", type=int, default=FitSettings.seed, help="Decides the split and the batches.")
@click.option("--all-positions", is_flag=True, help="Train on multiple-choice labels and answer positions too.")
@options.wandb
@options.device
@options.overwrite
def tuned(cache: str, out: str, where: dict[str, list[str]], **settings: Any) -> None:
    """Fit a tuned lens: one affine translator per stage.

    A tenth of the groups validates the fit, and another tenth is kept for `actcache eval`.

    Example: actcache fit tuned runs/cache -o runs/lens
    """
    lens = actcache.lenses.fit_tuned(options.selected(cache, where), out, **settings)
    click.echo(f"Wrote {out}: stages {format_stages(lens.stages)}, fitted on {lens.fit['train_tokens']:,} tokens")
    if held_back := lens.fit["tokens_held_back"]:
        click.echo(f"The multiple-choice position rule kept {held_back:,} tokens out of the fit")


@click.command("eval")
@click.argument("lens")
@click.argument("cache")
@options.output("metrics.json and the figure", "DIR")
@options.stages
@options.where
@options.device
@options.overwrite
def evaluate(lens: str, cache: str, out: str, where: dict[str, list[str]], **settings: Any) -> None:
    """Score LENS beside the logit lens. LENS may be `logit`.

    Groups that the lens was fitted or validated on are left out.

    Example: actcache eval runs/lens runs/cache -o runs/eval
    """
    result = actcache.lenses.evaluate(lens, options.selected(cache, where), out, **settings)
    left_out = f", leaving out {result.groups_left_out:,} that the lens has seen" if result.groups_left_out else ""
    click.echo(f"{result.tokens:,} tokens of {result.groups:,} groups{left_out}. KL is in nats.")
    _print_stages(result.stages)
    if not result.causal and result.last_position:
        click.echo("Some of those positions see later tokens. The last position alone, which sees none:")
        _print_stages(result.last_position)
    if result.behavior:
        _print_behavior(result.behavior)
    click.echo(f"Wrote {out}/metrics.json, with its figures")


@click.command()
@click.argument("lens")
@click.option("--format", type=click.Choice(FORMATS), required=True)
@options.output("the translators", "DIR")
@options.overwrite
def export(lens: str, out: str, **settings: Any) -> None:
    """Write a tuned lens in another tool's format.

    Example: actcache export runs/lens --format tuned-lens -o runs/exported
    """
    actcache.lenses.export(lens, out, **settings)
    click.echo(f"Wrote {out}")


def _print_behavior(behavior: "Behavior") -> None:
    click.echo(f"The answer position of {behavior.variants:,} variants in {behavior.groups:,} groups:")
    final = {row["scheme"]: row for row in behavior.summary if row["metric"] == "accuracy"}
    rows = []
    for scheme, row in final.items():
        stages = [behavior.milestones[f"{lens}/{scheme}/label_readable_stage"] for lens in behavior.rows]
        missing = "too few groups" if row["ci_low"] is None else "never"
        rows.append([scheme, f"{row['mean']:.1%}", *(missing if stage is None else str(stage) for stage in stages)])
    print_table(
        ["labels", "model's accuracy", *(f"readable from, {lens}" for lens in behavior.rows)], rows, numeric=True
    )


def _print_stages(stages: list[dict[str, Any]]) -> None:
    layout = "{stage} {kl:.4f} {top1:.1%} {logit_lens_kl:.4f} {logit_lens_top1:.1%}"
    header = "stage", "KL", "top-1", "logit lens KL", "logit lens top-1"
    print_table(header, [layout.format(**row).split() for row in stages], numeric=True)
