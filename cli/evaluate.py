"""`actcache eval`: score a lens."""

from typing import Any

import click

import actcache
from actcache.cli import options
from actcache.cli.tables import print_summary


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

    Examples and prefixes that the lens was fitted or validated on are left out.

    Example: actcache eval runs/lens runs/cache -o runs/eval
    """
    result = actcache.lenses.evaluate(lens, options.selected(cache, where), out, **settings)
    print_summary(result.summary())
    click.echo(f"Wrote {out}/metrics.json, with its figures")
