"""`actcache patch` and `actcache knockout`: causal sweeps."""

from pathlib import Path
from typing import Any

import click

import actcache
from actcache.cli import options
from actcache.cli.tables import print_summary, say
from actcache.patching.settings import SITES, KnockoutSettings, StudySettings

layers = click.option("--layers", metavar="LIST", help="As in 0,8,20-28.  [default: all]")


@click.command()
@click.argument("model")
@click.argument("pairs")
@options.output("the tables and figures", "DIR")
@click.option("--sites", metavar="LIST", help=f"Any of {','.join(SITES)}.  [default: all that the model has]")
@click.option(
    "--positions",
    metavar="LIST",
    default=StudySettings.positions,
    help="last, groups, regions, each, text (each but an image's), a group's name, or a position.",
)
@layers
@click.option("--contrast", help="Which pairs to use, if the file has several contrasts.")
@click.option("--all-pairs", is_flag=True, help="Keep the pairs that the model gets wrong, too.")
@click.option("--skip-bad", is_flag=True, help="Count the pairs that cannot be encoded, and go on.")
@click.option("--seed", type=int, default=StudySettings.seed, help="Of the halves, random donors and random sets.")
@options.tracing
@options.overwrite
def patch(model: str, pairs: str, out: str, **settings: Any) -> None:
    """Patch each pair's donor into its recipient, site by site.

    PAIRS come from `data pairs`, or are VLM-MCQA's contrasts.jsonl, or rows with a `recipient`, a `donor` and
    two `answers`. Both directions are patched, where the model gets both answers right, beside a random donor.
    Run the same command again to resume.

    Example: actcache patch HuggingFaceTB/SmolVLM-256M-Instruct pairs.jsonl -o runs/patch
    """
    print_summary(actcache.patching.study(model, pairs, out, **settings).summary())
    say(f"Wrote {out}/cells.parquet, with its means and figures")


@click.command()
@click.argument("model")
@click.argument("data", nargs=-1, required=True)
@options.output("the tables and the figure", "DIR")
@click.option(
    "--queries",
    metavar="LIST",
    default=KnockoutSettings.queries,
    help="The groups that may not look: last, image, question, options, labels, a role or a span.",
)
@click.option("--keys", metavar="LIST", default=KnockoutSettings.keys, help="The groups that they may not look at.")
@click.option("--window", type=int, default=KnockoutSettings.window, help="How many layers are blocked at once.")
@layers
@options.tracing
@options.overwrite
def knockout(model: str, data: tuple[str, ...], out: str, **settings: Any) -> None:
    """Block attention between groups of tokens, around each layer in turn.

    It reports the change in the probability of each record's correct label, or of its `answer`, or else of the
    model's own likeliest token. Run the same command again to resume.

    Example: actcache knockout HuggingFaceTB/SmolVLM-256M-Instruct variants.jsonl -o runs/knockout --keys image
    """
    files = Path(data[0]) if len(data) == 1 else [Path(name) for name in data]
    print_summary(actcache.patching.knockout(model, files, out, **settings).summary())
    say(f"Wrote {out}/cells.parquet, with its means and figure")
