"""`actcache demo`: the main job, as the four commands that a user would type."""

import shlex
from pathlib import Path

import click

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@click.command()
@click.argument("folder", metavar="[DIR]", default="runs/demo", type=click.Path(file_okay=False, path_type=Path))
@click.option("--scenes", type=click.IntRange(min=3), default=32, help="Each is asked about in 12 ways.")
@click.pass_context
def demo(ctx: click.Context, folder: Path, scenes: int) -> None:
    """Draw scenes, trace SmolVLM-256M, fit a tuned lens and evaluate it.

    Steps that are finished in DIR (runs/demo) are not repeated.

    Example: actcache demo
    """
    shapes, cache, lens, report = (folder / name for name in ("shapes", "cache", "lens", "eval"))
    variants = shapes / "variants.jsonl"
    if variants.exists() and (drawn := len(list((shapes / "images").iterdir()))) != scenes:
        raise click.ClickException(f"{folder} holds a demo of {drawn} scenes; name another folder")
    reading = ["--processor", "do_image_splitting=false"]
    replacing = ["--overwrite"] if report.exists() else []
    steps: list[tuple[list[object], Path | None]] = [
        (["data", "shapes", shapes, "--scenes", scenes], variants),
        (["extract", MODEL, variants, "-o", cache, *reading], lens / "lens.json"),
        (["fit", "tuned", cache, "-o", lens], lens / "lens.json"),
        (["eval", lens, cache, "-o", report, *replacing], None),
    ]
    for command, result in steps:
        words = [str(word) for word in command]
        if result is not None and result.exists():
            click.secho(f"\n$ actcache {shlex.join(words)}  # done already", bold=True)
            continue
        click.secho(f"\n$ actcache {shlex.join(words)}", bold=True)
        status = ctx.find_root().command.main(words, "actcache", standalone_mode=False)
        if status:
            ctx.exit(status)
