"""`actcache laya`: train a decision head, calibrate it, score it and ask it."""

import json
from typing import Any

import click

import actcache
from actcache.cli import options
from actcache.cli.tables import print_table
from actcache.heads.settings import ATTENTIONS, MODES, N_PERMUTATIONS, OBJECTIVES, HeadSettings, TrainSettings

# The rows of `calibrate`'s table, and the columns of `eval`'s with their formats, by their keys in the reports.
VERSION_NAMES = {"raw": "none", "checkpoint": "as they were", "calibrated_oof": "new, out of fold"}
METRIC_COLUMNS = {
    "accuracy": ("accuracy", ".1%"),
    "nll": ("NLL", ".3f"),
    "ece": ("ECE", ".3f"),
    "level_error": ("level error", ".2f"),
    "flip_rate": ("flips", ".1%"),
    "shuffled_image_accuracy": ("wrong image", ".1%"),
    "chance": ("chance", ".1%"),
}


def asking(command: Any) -> Any:
    """The arguments of every command that puts a file of questions to a head."""
    decorators = [
        click.argument("head"),
        click.argument("data"),
        click.option(
            "--n-permutations", type=int, default=N_PERMUTATIONS, help="Average the logits of this many option orders."
        ),
        click.option("--backbone", metavar="MODEL", help="Where the base model is, if it has moved."),
        options.dtype,
        options.device,
    ]
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


@click.group()
def laya() -> None:
    """Typed, calibrated decisions about an image.

    Example: actcache laya train HuggingFaceTB/SmolVLM-256M-Instruct train.jsonl -o runs/head
    """


@laya.command()
@click.argument("model")
@click.argument("data", nargs=-1, required=True)
@options.output("the head", "HEAD")
@click.option("--train", type=click.Choice(MODES), default=TrainSettings.train, help="The vision tower never trains.")
@click.option("--last-n", type=int, default=TrainSettings.last_n)
@click.option("--option-attention", type=click.Choice(ATTENTIONS), help="[default: block]")
@click.option("--objective", type=click.Choice(OBJECTIVES), default=TrainSettings.objective)
@click.option("--epochs", type=float, default=TrainSettings.epochs)
@click.option("--steps", type=int, help="In place of --epochs.")
@click.option("--batch", type=int, default=TrainSettings.batch, help="Questions in one pass.")
@click.option("--accumulate", type=int, default=TrainSettings.accumulate, help="Batches in one step.")
@click.option("--head-rate", type=float, default=TrainSettings.head_rate)
@click.option("--backbone-rate", type=float, default=TrainSettings.backbone_rate)
@click.option("--weight", "weights", type=float, multiple=True, help="Once for each DATA: its share.  [default: equal]")
@click.option("--checkpointing", is_flag=True, help="Recompute activations, to save memory.")
@click.option("--validate-every", type=int, default=TrainSettings.validate_every, help="Steps. It saves its state too.")
@click.option("--head-layers", type=int, default=HeadSettings.head_layers)
@click.option("--max-len", type=int, default=HeadSettings.max_len)
@click.option("--head-max-len", type=int, default=HeadSettings.head_max_len, help="For a question and its options.")
@click.option("--image-size", type=int, help="For SmolVLM and ModernVBERT.  [default: the model's]")
@click.option("--seed", type=int, default=TrainSettings.seed)
@options.split_by_group
@options.processor
@options.revision
@options.dtype
@options.device
@options.wandb
@options.overwrite
def train(model: str, data: tuple[str, ...], out: str, **settings: Any) -> None:
    """Train a head on MODEL with the questions in DATA. Run it again to resume.

    A tenth of the groups validates and calibrates, and another tenth is kept for `actcache laya eval`.

    Example: actcache laya train HuggingFaceTB/SmolVLM-256M-Instruct train.jsonl -o runs/head
    """
    head = actcache.heads.train(model, data, out, **settings)
    click.echo(f"Wrote {out}, with temperatures {_temperatures(head.training.temperatures)}")


@laya.command()
@asking
@options.overwrite
def calibrate(head: str, data: str, **settings: Any) -> None:
    """Refit HEAD's temperatures on DATA, into HEAD/calibration.json.

    Example: actcache laya calibrate runs/head mine.jsonl
    """
    report = actcache.heads.calibrate(head, data, **settings)
    click.echo(f"{_count(report)}. The new temperatures are {_temperatures(report['temperatures'])}.")
    evidence = report["evidence"]
    rows = []
    for key, name in VERSION_NAMES.items():
        rows.append([name, _interval(evidence[key]["ece"]), _interval(evidence[key]["nll"])])
    print_table(["temperatures", "ECE", "NLL"], rows)
    click.echo(f"ECE improves by {_interval(evidence['ece_improvement'])}")


@laya.command("eval")
@asking
@options.output("metrics.json and the figure", "DIR")
@options.overwrite
def evaluate(head: str, data: str, out: str, **settings: Any) -> None:
    """Score HEAD on the questions of DATA that it has not seen.

    Example: actcache laya eval runs/head test.jsonl -o runs/eval
    """
    result = actcache.heads.evaluate(head, data, out, **settings)
    click.echo(f"{_count(result)}; {result['truncated']:,} were truncated.")
    rows = []
    for name, metrics in (result["types"] | {"all": result}).items():
        cells = [
            "" if metrics[key] is None else format(metrics[key], spec) for key, (_, spec) in METRIC_COLUMNS.items()
        ]
        rows.append([name, *cells])
    titles = [title for title, _ in METRIC_COLUMNS.values()]
    print_table(["type", *titles], rows, numeric=True)
    click.echo(f"Wrote {out}/metrics.json and {out}/reliability.png")


@laya.command()
@asking
@click.option("--strict", is_flag=True, help="Refuse a question that would be truncated.")
def predict(head: str, data: str, n_permutations: int, strict: bool, **loading: Any) -> None:
    """Print a line of JSON for each record of DATA.

    Example: actcache laya predict runs/head questions.jsonl > answers.jsonl
    """
    loaded = actcache.heads.load(head, **loading)
    for result in actcache.heads.predict_file(loaded, data, n_permutations, strict=strict):
        click.echo(json.dumps(result))


def _temperatures(temperatures: dict[str, float]) -> str:
    return ", ".join(f"{kind} {value:.2f}" for kind, value in temperatures.items())


def _interval(interval: dict[str, float]) -> str:
    return "{mean:.3f} ({ci_low:.3f} to {ci_high:.3f})".format(**interval)


def _count(report: dict[str, Any]) -> str:
    count = f"{report['questions']:,} questions"
    if left_out := report["questions_left_out"]:
        return f"{count}, leaving out {left_out:,} that the head has seen"
    return count
