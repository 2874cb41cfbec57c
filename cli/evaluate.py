"""`actcache eval`: score a lens."""

from typing import TYPE_CHECKING, Any

import click

import actcache
from actcache.cli import options
from actcache.cli.tables import print_table

if TYPE_CHECKING:
    from actcache.lenses.template.diagnostic import Diagnostic
    from actcache.lenses.tuned.behavior import Behavior
    from actcache.lenses.tuned.evaluation import Evaluation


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
    (_print_words if hasattr(result, "fixtures") else _print_tokens)(result, f"{result.groups:,} groups{left_out}")
    click.echo(f"Wrote {out}/metrics.json, with its figures")


def _print_words(result: "Diagnostic", groups: str) -> None:
    click.echo(f"The next of {result.vocabulary:,} words, at {result.passages:,} positions of {groups}.")
    layout = "{top1:.1%} {top10:.1%} {mrr:.3f} {unwhitened_top10:.1%} {logit_lens_top10:.1%}"
    header = "top-1", "top-10", "MRR", "unwhitened top-10", "logit lens top-10"
    print_table(
        ["stage", *header], [("{stage} " + layout).format(**row).split() for row in result.stages], numeric=True
    )
    best = max(range(len(result.stages)), key=lambda at: result.stages[at]["top10"])
    stage, lengths = result.stages[best]["stage"], result.by_token_count
    click.echo(f"At stage {stage}, by the word's number of tokens:")
    rows = [[length, *("{words} " + layout).format(**rows[best]).split()] for length, rows in lengths.items()]
    print_table(["tokens", "words", *header], rows, numeric=True)
    fixtures = [f"{row['word']!r} {row['share']:.0%}" for row in result.fixtures if row["stage"] == stage]
    click.echo(f"Words in its top ten regardless of the input: {', '.join(fixtures[:10]) or 'none'}")


def _print_tokens(result: "Evaluation", groups: str) -> None:
    click.echo(f"{result.tokens:,} tokens of {groups}. KL is in nats.")
    _print_stages(result.stages)
    if not result.causal and result.last_position:
        click.echo("Some of those positions see later tokens. The last position alone, which sees none:")
        _print_stages(result.last_position)
    if result.behavior:
        _print_behavior(result.behavior)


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
