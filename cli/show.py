"""`actcache show`: what a lens reads of one example."""

from typing import Any

import click

import actcache
from actcache.cli import options


@click.command()
@click.argument("lens")
@click.argument("cache")
@click.option("--example", metavar="ID", help="[default: the first]")
@click.option("-o", "--out", metavar="FILE", help="A .html page, or a .png, .pdf or .svg figure.  [default: print]")
@options.stages
@options.where
@click.option("--last", type=int, metavar="N", help="Only the final N positions.")
@click.option("--word", "words", multiple=True, help="Rank this word exactly. Repeat it for several.")
@click.option("--colour", "--color", help="probability, entropy, kl, or a --word.  [default: the first --word]")
@options.overwrite
def show(
    lens: str,
    cache: str,
    out: str | None,
    where: dict[str, list[str]],
    colour: str | None,
    overwrite: bool,
    **chosen: Any,
) -> None:
    """Show what LENS reads at each stage and position. LENS may be `logit`.

    Example: actcache show runs/lens runs/cache --example 0 -o page.html
    """
    from rich.console import Console

    from actcache.lenses.viewer.drawing import tables

    grid = actcache.lenses.show(lens, options.selected(cache, where), **chosen)
    if out is not None:
        grid.save(out, colour=colour, overwrite=overwrite)
        click.echo(f"Wrote {out}")
        return
    console = Console()
    for table in tables(grid, colour, console.width):
        console.print(table, "")
