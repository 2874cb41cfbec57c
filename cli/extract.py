"""`actcache extract`: trace a model into a cache."""

from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import actcache
from actcache.cli import options
from actcache.cli.tables import print_table
from actcache.extraction.settings import DOCUMENT_WINDOW, POSITIONS, ExtractSettings
from actcache.runtime.stages import STORES, describe_sites

if TYPE_CHECKING:
    from actcache.extraction.sizing import Preview


@click.command()
@click.argument("model")
@click.argument("data", nargs=-1, required=True)
@click.option("-o", "--out", metavar="CACHE", help="Where to write the cache.  [required unless --dry-run]")
@click.option("--positions", type=click.Choice(POSITIONS), default=ExtractSettings.positions)
@options.stages
@click.option("--sites", metavar="LIST", default=ExtractSettings.sites, help="Any of stage,attention,mlp,head.")
@click.option("--store", type=click.Choice(STORES), default=ExtractSettings.store, help="int8 halves bfloat16.")
@click.option("--generate", type=int, metavar="N", help="Let the model reply in up to N tokens, and store those too.")
@click.option("--temperature", type=float, default=ExtractSettings.temperature, help="Of the reply. 0 is greedy.")
@click.option("--top-p", type=float, default=ExtractSettings.top_p, help="Sample among this much of the probability.")
@click.option("--seed", type=int, default=ExtractSettings.seed, help="Of sampling.")
@options.reading
@click.option("--prompt", help="What to ask of records that have only images.")
@click.option(
    "--window",
    type=int,
    help=f"Cut raw texts into windows of this many tokens.  [default: {DOCUMENT_WINDOW} for plain-text files]",
)
@options.tracing
@click.option("--skip-bad", is_flag=True, help="Record bad rows in the cache and go on.")
@click.option("--compress", is_flag=True, help="Compress the states, which makes reading them slower.")
@click.option("--dry-run", is_flag=True, help="Show one example's tokens and the cache's size; load no weights.")
@options.overwrite
def extract(model: str, data: tuple[str, ...], out: str | None, dry_run: bool, **settings: Any) -> None:
    """Trace MODEL over DATA and store its states.

    MODEL is a Hub id or a folder. DATA is JSONL, JSON, CSV, TSV, Parquet, text or image files, a folder, a zip, or a
    Hugging Face dataset. Run the same command again to resume, or to append new rows. The final stage is
    always stored.

    Example: actcache extract openai-community/gpt2 texts.jsonl -o runs/cache
    """
    files = data[0] if len(data) == 1 else [Path(name) for name in data]
    if dry_run:
        _print_preview(actcache.preview(model, files, **settings))
    elif out is None:
        raise click.UsageError("Missing option '-o' / '--out'.")
    else:
        cache = actcache.extract(model, files, out, **settings)
        click.echo(f"{out} holds {len(cache):,} tokens at {describe_sites(cache.sites)}")


def _print_preview(preview: "Preview") -> None:
    from rich.filesize import decimal

    rows = []
    for (role, stored), run in groupby(preview.example, lambda token: token[1:]):
        repeats = ((text, len(list(same))) for text, same in groupby(token[0] for token in run))
        tokens = " ".join(repr(text) + (f" x{count}" if count > 1 else "") for text, count in repeats)
        rows.append([role, "yes" if stored else "no", tokens])
    click.echo(f"Example {preview.example_id!r} has {len(preview.example):,} tokens:")
    print_table(["role", "stored", "tokens"], rows)
    click.echo(
        f"{preview.examples:,} examples, about {preview.tokens:,} tokens at "
        f"{describe_sites({'stage': preview.stages} | preview.sites)} in {preview.dtype}: "
        f"about {decimal(preview.bytes)} on disk"
    )
    if preview.note:
        click.echo(preview.note)
