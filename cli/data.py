"""`actcache data`: make datasets."""

from typing import Any

import click

import actcache
from actcache.cli import options
from actcache.data.wordings import ANSWER_READINGS, CONTRASTS, DEFAULT_ALPHABETS, DEFAULT_WORDING, WORDINGS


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
@click.option(
    "--wording",
    default=DEFAULT_WORDING,
    callback=lambda _, __, text: text.replace("\\n", "\n"),
    help=f"{', '.join(WORDINGS)}, or a text with {{question}} and {{options}}.",
)
@click.option(
    "--alphabets", metavar="LIST", default=",".join(DEFAULT_ALPHABETS), help="Also punctuation, or as in WXYZ."
)
@click.option("--as-published", is_flag=True, help="One variant an item, with its options in their own order.")
@click.option("--answer", type=click.Choice(ANSWER_READINGS), default="auto", help="How the answers are written.")
@options.reading
@options.overwrite
def variants(items: str, out: str, **settings: Any) -> None:
    """Vary the answer's position and the labels' alphabet.

    Each of ITEMS has a `question`, its `options` and the `answer`, or is as MMBench, MMMU, ScienceQA or A-OKVQA
    have it.

    Example: actcache data variants items.jsonl -o variants.jsonl
    """
    click.echo(f"Wrote {actcache.data.make_variants(items, out, **settings):,} variants to {out}")


@data.command()
@click.argument("variants")
@options.output("the pairs, as JSONL", "FILE")
@click.option("--contrast", type=click.Choice(CONTRASTS), default=CONTRASTS[0], help="What a pair's members differ in.")
@click.option("--alphabet", help="The `label_scheme` to use.  [default: the file's first]")
@click.option("--seed", type=int, default=0)
@options.overwrite
def pairs(variants: str, out: str, contrast: str, alphabet: str | None, seed: int, overwrite: bool) -> None:
    """Pair multiple-choice variants, for `actcache patch`.

    Example: actcache data pairs variants.jsonl -o pairs.jsonl --contrast position
    """
    count = actcache.data.make_pairs(
        variants, out, contrast=contrast, alphabet=alphabet, seed=seed, overwrite=overwrite
    )
    click.echo(f"Wrote {count:,} pairs to {out}")
