"""Options that several commands share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

import actcache

if TYPE_CHECKING:
    from actcache.store.cache import Cache


def pairs(convert: Callable[[str], Any]) -> Callable[[click.Context, click.Parameter, Any], dict[str, Any]]:
    """A callback that turns a repeated KEY=VALUE option into a dict."""

    def parse(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
        parsed = {}
        for pair in given:
            key, equals, value = pair.partition("=")
            if not (key and equals) or key in parsed:
                raise click.BadParameter(f"write {pair!r} as {option.metavar}, and give each name once")
            parsed[key] = convert(value)
        return parsed

    return parse


def output(what: str, metavar: str) -> Any:
    return click.option("-o", "--out", required=True, metavar=metavar, help=f"Where to write {what}.")


def selected(location: str, where: dict[str, list[str]]) -> "Cache":
    return actcache.open(location).select(**where)


device = click.option("--device", help="cpu, cuda, cuda:1, ...  [default: the best one present]")
overwrite = click.option("--overwrite", is_flag=True, help="Replace finished work at the output.")
wandb = click.option("--wandb", is_flag=True, help="Send the history to Weights & Biases, project $WANDB_PROJECT.")
stages = click.option("--stages", metavar="LIST", help="As in 0,8,20-28.  [default: all]")
where = click.option(
    "--where",
    multiple=True,
    metavar="COLUMN=VALUE[,VALUE]",
    callback=pairs(lambda values: values.split(",")),
    help="Use only these examples or tokens. Repeat it to require several columns.",
)
