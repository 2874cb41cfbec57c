"""`actcache info`, `verify` and `copy`: look at a cache."""

import json
from typing import Any

import click

import actcache
from actcache.cli import options
from actcache.cli.tables import print_table
from actcache.runtime.stages import STORES, describe_sites, format_stages

SKIPPED_SHOWN = 5


@click.command()
@click.argument("cache")
@click.option("--json", "as_json", is_flag=True, help="Print everything, as JSON.")
def info(cache: str, as_json: bool) -> None:
    """Describe a cache.

    Example: actcache info runs/cache
    """
    from rich.filesize import decimal

    facts = actcache.open(cache).info()
    if as_json:
        click.echo(json.dumps(facts, indent=2))
        return
    settings = facts["settings"]
    skipped = facts["skipped"]
    prefill_origin = ", the model's own lead-in" if facts["prefill_found"] else ""
    template = (settings.get("template options") or {}) | (settings.get("template arguments") or {})
    replies = settings.get("generate")
    size = decimal(facts["state_bytes"])
    stored_as = facts["dtype"] + (", stored as int8" if facts["store"] == "int8" else "")
    roles = ", ".join(f"{count:,} {role}" for role, count in facts["roles"].items())
    rows = {
        "model": facts["model"],
        "revision": facts["revision"],
        "adapter": settings.get("adapter") and "LoRA of rank {rank}, alpha {alpha}".format(**settings["adapter"]),
        "quantised": settings.get("quantisation"),
        "attention": "causal" if facts["causal"] else "not causal: some text positions see later tokens",
        "examples": f"{facts['examples']:,} in {facts['groups']:,} groups",
        "unfinished": facts["missing"] and f"{facts['missing']:,} examples to go; run extract again",
        "tokens": f"{facts['tokens']:,} ({roles})",
        "positions": settings["positions"],
        "prefill": settings["prefill"] and repr(settings["prefill"]) + prefill_origin,
        "template": template and json.dumps(template),
        "replies": replies and f"{json.dumps(replies)}; {facts['finished_replies'] or 0:,} finished",
        "processor": settings["processor"] and json.dumps(settings["processor"]),
        "stages": format_stages(facts["stages"]),
        **{site: f"layers {format_stages(stored['layers'])}" for site, stored in facts["sites"].items()},
        "states": f"{facts['nodes']:,} distinct, {facts['width']:,} wide in {stored_as}: {size}",
        "skipped": skipped and f"{len(skipped):,} (--json lists all)",
    }
    shown = [(name, value) for name, value in rows.items() if value]
    print_table(None, shown + [("", cause) for cause in skipped[:SKIPPED_SHOWN]])


@click.command()
@click.argument("cache")
@click.option("--repair", is_flag=True, help="Set what is damaged aside, so that extract refills it.")
def verify(cache: str, repair: bool) -> None:
    """Check every byte of a cache against its checksums.

    Example: actcache verify runs/cache --repair
    """
    verdict = actcache.verify(cache, repair=repair)
    for problem in verdict.problems:
        click.echo(problem)
    if verdict.problems and not repair:
        raise click.ClickException(f"{cache} is damaged; --repair sets the above aside, and extract then refills it")
    if verdict.problems:
        click.echo(f"The above are set aside in {cache}/set-aside. Run the same extract command to refill the cache.")
    else:
        unfinished = f"; {verdict.missing:,} examples are not extracted yet" if verdict.missing else ""
        click.echo(f"{cache} is sound: {verdict.parts:,} parts{unfinished}")


@click.command()
@click.argument("source", metavar="SRC")
@click.argument("target", metavar="DST")
@options.stages
@click.option("--sites", metavar="LIST", help="Any of stage,attention,mlp,head.  [default: all that are stored]")
@click.option("--store", type=click.Choice(STORES), help="int8 halves the size.  [default: as the source]")
@options.overwrite
def copy(source: str, target: str, **settings: Any) -> None:
    """Copy a cache, or what a fit of some stages needs, and verify it. Run it again to resume.

    Example: actcache copy s3://bucket/cache runs/cache --stages 20,24
    """
    cache = actcache.copy(source, target, **settings)
    click.echo(f"{target} holds {len(cache):,} tokens at {describe_sites(cache.sites)}")
    click.echo("A cache holds the model's unembedding and the dataset's text. Share it only where you may share those.")
