"""`actcache fit` and `actcache export`: make a lens, and hand it to other tools."""

from typing import Any

import click

import actcache
from actcache.cli import options
from actcache.lenses.template.settings import SHRINKAGES, TemplateSettings
from actcache.lenses.tuned.settings import FORMATS, RECIPES, FitSettings
from actcache.runtime.stages import format_stages


@click.group()
def fit() -> None:
    """Fit a lens from a cache.

    Example: actcache fit tuned runs/cache -o runs/lens
    """


@fit.command()
@click.argument("cache")
@options.output("the lens", "LENS")
@click.option("--recipe", type=click.Choice(RECIPES), default=FitSettings.recipe, help="sgd is the published one.")
@options.stages
@options.where
@click.option("--steps", type=int, help="[default: the recipe's]")
@click.option("--tokens-per-step", type=int, help="[default: the recipe's]")
@click.option("--seed", type=int, default=FitSettings.seed, help="Decides the split and the batches.")
@click.option("--all-positions", is_flag=True, help="Train on multiple-choice labels and answer positions too.")
@options.split_by_group
@options.wandb
@options.device
@options.overwrite
def tuned(cache: str, out: str, where: dict[str, list[str]], **settings: Any) -> None:
    """Fit a tuned lens: one affine translator per stage.

    A tenth of the groups validates the fit, and another tenth is kept for `actcache eval`.

    Example: actcache fit tuned runs/cache -o runs/lens
    """
    lens = actcache.lenses.fit_tuned(options.selected(cache, where), out, **settings)
    click.echo(f"Wrote {out}: stages {format_stages(lens.stages)}, fitted on {lens.fit['train_tokens']:,} tokens")
    if held_back := lens.fit["tokens_held_back"]:
        click.echo(f"The multiple-choice position rule kept {held_back:,} tokens out of the fit")


@fit.command()
@click.argument("cache", required=False)
@options.output("the lens", "LENS")
@options.stages
@options.where
@click.option("--shrinkage", type=click.Choice(SHRINKAGES), help="[default: auto, or the ridge of the lens --from]")
@click.option("--ridge", type=float, help="In units of the mean variance.")
@click.option("--hold-out", is_flag=True, help="Keep a tenth of the groups for `actcache eval`, as auto always does.")
@click.option("--words", metavar="FILE", help="Fit only these words.")
@click.option("--min-count", type=int, help="The fewest passages that a word needs.  [default: 1; 8 in running text]")
@click.option("--from", "base", metavar="LENS", help="Add CACHE's new words to this lens, or just change its ridge.")
@click.option("--seed", type=int, default=TemplateSettings.seed, help="Decides the split.")
@options.split_by_group
@options.device
@options.overwrite
def template(cache: str | None, out: str, where: dict[str, list[str]], words: str | None, **settings: Any) -> None:
    """Fit a template lens: a direction for each whole word.

    CACHE holds passages, or ordinary text whose positions are labelled with the word that follows.

    Example: actcache fit template runs/passages -o runs/words-lens
    """
    from actcache.runtime.folders import Folder
    from actcache.runtime.outputs import MARKERS, owned_files, require_not_inputs

    listed = None
    if words is not None:
        listed = actcache.words.read_words(words)
        # The fit is given the words and not their file, which may be the words.jsonl of the lens that it replaces.
        folder = Folder.at(out)
        replaced = [folder / name for name in owned_files(folder, MARKERS["lens"])]
        require_not_inputs(replaced, [words])
    if where and not cache:
        raise click.UsageError("--where chooses among a cache's examples, so it needs a CACHE")
    view = options.selected(cache, where) if cache else None
    lens = actcache.lenses.fit_template(view, out, words=listed, **settings)
    click.echo(f"Wrote {out}: {len(lens.words):,} words at stages {format_stages(lens.stages)}")


@click.command()
@click.argument("lens")
@click.option("--format", type=click.Choice(FORMATS), required=True)
@options.output("the translators", "DIR")
@options.overwrite
def export(lens: str, out: str, **settings: Any) -> None:
    """Write a tuned lens in another tool's format.

    Example: actcache export runs/lens --format tuned-lens -o runs/exported
    """
    actcache.lenses.export(lens, out, **settings)
    click.echo(f"Wrote {out}")
