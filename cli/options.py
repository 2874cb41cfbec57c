"""Options that several commands share."""

import json
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

import actcache
from actcache.tracing.settings import DTYPES, ModelSettings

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


def selected(location: "str | Cache", where: dict[str, list[str]]) -> "Cache":
    """`NAME!=VALUE` leaves rows out, and `LOW..HIGH` is a range that includes both ends."""
    conditions = {name: _range(values) or values for name, values in where.items()}
    view = actcache.open(location).select(**{name: each for name, each in conditions.items() if name[-1] != "!"})
    for name, wanted in conditions.items():
        if name[-1] == "!":
            view = view.exclude(**{name[:-1]: wanted})
    return view


def _range(values: list[str]) -> slice | None:
    number = r"(-?[0-9]+(?:\.[0-9]+)?)?"
    bounds = re.fullmatch(rf"{number}\.\.{number}", ",".join(values))
    if not bounds or not any(bounds.groups()):
        return None
    low, high = (bound and float(bound) for bound in bounds.groups())
    return slice(low, None if high is None else math.nextafter(float(high), math.inf))


def _setting(text: str) -> Any:
    """JSON where the text is JSON, with Python's spelling of its constants too."""
    try:
        return json.loads({"true": "true", "false": "false", "none": "null"}.get(text.lower(), text))
    except json.JSONDecodeError:
        return text


processor = click.option(
    "--processor",
    multiple=True,
    metavar="KEY=VALUE",
    callback=pairs(_setting),
    help="A setting of the image processor, as in do_image_splitting=false.",
)
template = click.option(
    "--template",
    multiple=True,
    metavar="KEY=VALUE",
    callback=pairs(_setting),
    help="An argument of the chat template, as in enable_thinking=false.",
)
adapter = click.option("--adapter", help="A LoRA adapter's folder or id. One may also stand in for MODEL.")
bits = click.option("--bits", type=click.Choice([4, 8]), help="Load the weights in this many bits, with bitsandbytes.")
dtype = click.option("--dtype", type=click.Choice(DTYPES), default=ModelSettings.dtype)
revision = click.option("--revision", help="The model's branch, tag or commit.")
device = click.option("--device", help="cpu, cuda, cuda:1, ...  [default: the best one present]")
device_map = click.option("--device-map", help="Spread a model over several GPUs: auto, balanced or sequential.")
batch_tokens = click.option("--batch-tokens", type=int, help="The batch size, in tokens. Halved if memory runs out.")
prefill = click.option(
    "--prefill",
    help="Text that opens the model's reply.  [default: for multiple-choice records, the model's own lead-in]",
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace what actcache wrote at the output.")
split_by_group = click.option(
    "--split-by-group", is_flag=True, help="Let an image or a text be on several sides of the split, if its groups are."
)
wandb = click.option("--wandb", is_flag=True, help="Send the history to Weights & Biases, project $WANDB_PROJECT.")
stages = click.option("--stages", metavar="LIST", help="As in 0,8,20-28; -1 is the final stage.  [default: all]")
where = click.option(
    "--where",
    multiple=True,
    metavar="COLUMN=VALUE[,VALUE]",
    callback=pairs(lambda values: values.split(",")),
    help="Use only these examples or tokens; repeat it for more columns. Also COLUMN!=VALUE, COLUMN=3..9, COLUMN=null.",
)


def reading(command: Any) -> Any:
    """The options of every command that reads a dataset as it was published."""
    columns = click.option(
        "--column",
        "columns",
        multiple=True,
        metavar="FIELD=COLUMN",
        callback=pairs(str),
        help="Read a field from another column, as in image=picture.",
    )
    subset = click.option("--subset", help="A Hugging Face dataset's configuration.")
    split = click.option("--split", help="A Hugging Face dataset's split.")
    root = click.option("--image-root", metavar="DIR", help="The folder or zip that image paths are relative to.")
    fetch = click.option("--fetch-urls", is_flag=True, help="Download the images that are given by URL.")
    for option in reversed([columns, subset, split, root, fetch]):
        command = option(command)
    return command


def tracing(command: Any) -> Any:
    """The options of every command that loads a model and traces records."""
    for option in reversed(
        [prefill, dtype, processor, template, adapter, bits, revision, device, device_map, batch_tokens]
    ):
        command = option(command)
    return command
