"""`actcache data`: make datasets."""

import click

import actcache
from actcache.cli import options
from actcache.data.wordings import ANSWER_READINGS, DEFAULT_WORDING, WORDINGS


@click.group()
def data() -> None:
    """Make datasets.

    Example: actcache data shapes runs/shapes --scenes 100
    """


@data.command()
@click.argument("out", metavar="DIR")
@click.option("--scenes", type=int, default=100, help="Each has one question, in 12 variants.")
@click.option("--seed", type=int, default=0)
@options.overwrite
def shapes(out: str, scenes: int, seed: int, overwrite: bool) -> None:
    """Draw scenes of coloured shapes, with four-option questions.

    Example: actcache data shapes runs/shapes --scenes 100
    """
    click.echo(f"Wrote {actcache.data.make_shapes(out, scenes, seed=seed, overwrite=overwrite)}")


@data.command()
@click.argument("items")
@options.output("the variants, as JSONL", "FILE")
@click.option("--wording", type=click.Choice(list(WORDINGS)), default=DEFAULT_WORDING)
@click.option(
    "--answer", type=click.Choice(ANSWER_READINGS), default="auto", help="Whether it is an option's text or its index."
)
@options.overwrite
def variants(items: str, out: str, wording: str, answer: str, overwrite: bool) -> None:
    """Vary the answer's position and the labels' alphabet.

    Each of ITEMS has a `question`, its `options` and the `answer`.

    Example: actcache data variants items.jsonl -o variants.jsonl
    """
    count = actcache.data.make_variants(items, out, wording=wording, answer=answer, overwrite=overwrite)
    click.echo(f"Wrote {count:,} variants to {out}")
