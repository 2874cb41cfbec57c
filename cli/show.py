"""`actcache show`: what a lens reads of one example."""

from typing import TYPE_CHECKING, Any

import click

import actcache
from actcache.cli import options
from actcache.cli.tables import say

if TYPE_CHECKING:
    from actcache.store.cache import Cache


@click.command()
@click.argument("names", metavar="[LENS] CACHE|MODEL", nargs=-1, required=True)
@click.option("--example", metavar="ID", help="[default: the first]")
@click.option("-o", "--out", metavar="FILE", help="A .html page, or a .png, .pdf or .svg figure.  [default: print]")
@options.stages
@options.where
@click.option("--last", type=int, metavar="N", help="Only the final N positions.")
@click.option("--word", "words", multiple=True, help="Rank this word exactly, and map it. Repeat it for several.")
@click.option("--colour", "--color", help="probability, entropy, kl, or a --word.  [default: the first --word]")
@click.option("--map", "as_map", is_flag=True, help="Draw the --word over the picture, or print each one's greatest.")
@click.option("--prompt", help="Trace MODEL on this user's turn, in place of reading a cache.")
@click.option("--text", help="Or on this raw text.")
@click.option("--image", "images", multiple=True, metavar="FILE", help="An image for the --prompt.")
@options.processor
@options.dtype
@options.overwrite
def show(
    names: tuple[str, ...],
    out: str | None,
    where: dict[str, list[str]],
    colour: str | None,
    as_map: bool,
    prompt: str | None,
    text: str | None,
    images: tuple[str, ...],
    processor: dict[str, Any],
    dtype: str,
    overwrite: bool,
    **chosen: Any,
) -> None:
    """Show what LENS reads at each stage and position. It is `logit` by default.

    Example: actcache show runs/lens runs/cache --example 0 -o page.html
    """
    from rich.console import Console

    from actcache.lenses.viewer.drawing import tables

    if len(names) > 2:
        raise click.UsageError("give a cache or a model, and perhaps a lens before it")
    lens, source = ("logit", *names)[-2:]
    if prompt is not None or text is not None:
        record = {"prompt": prompt, "text": text, "images": list(images)}
        model = actcache.load_model(source, dtype=dtype, processor=processor)
        cache = options.selected(model.capture(record, positions="all"), where)
    elif images or processor or dtype != "auto":
        raise click.UsageError("--image, --processor and --dtype are for a MODEL; give it a --prompt")
    else:
        cache = options.selected(source, where)
    if as_map and (colour or chosen["last"]):
        raise click.UsageError("--colour and --last are for a grid, not for a --map")
    if as_map:
        _show_maps(lens, cache, out, overwrite, chosen)
        return
    if not (out or "").lower().endswith(".html"):  # Only a page has patches, and they are most of the work.
        cache = cache.take(cache.tokens["box"].is_null().to_numpy())
    grid = actcache.lenses.show(lens, cache, **chosen)
    if out is not None:
        grid.save(out, colour=colour, overwrite=overwrite)
        click.echo(f"Wrote {out}")
        return
    console = Console()
    for table in tables(grid, colour, console.width):
        console.print(table, "")


def _show_maps(lens: str, cache: "Cache", out: str | None, overwrite: bool, chosen: dict[str, Any]) -> None:
    if not chosen["words"] or (out and len(chosen["words"]) > 1):
        raise click.UsageError("--map needs a --word, and a figure has just one")
    for found in actcache.lenses.word_maps(
        cache, chosen["words"], chosen["example"], lens=lens, stages=chosen["stages"]
    ):
        say(f"{found.word}: at most {found.greatest:.3g}")
        if out is not None:
            found.save(out, overwrite=overwrite)
            click.echo(f"Wrote {out}")
