"""The command line. Each command parses its options, calls one public function and prints the result."""

import io
import os
import signal
from contextlib import ExitStack, redirect_stdout
from typing import Any

import click

import actcache
from actcache.cli.caches import copy, info, verify
from actcache.cli.data import data
from actcache.cli.demo import demo
from actcache.cli.evaluate import evaluate
from actcache.cli.extract import extract
from actcache.cli.fit import export, fit
from actcache.cli.laya import laya
from actcache.cli.patch import knockout, patch
from actcache.cli.show import show
from actcache.cli.words import words
from actcache.runtime.errors import ActcacheError
from actcache.runtime.messages import command_line_terms, presentable
from actcache.runtime.ranks import launched_rank
from actcache.runtime.signals import Terminated, stopping_on_sigterm

# Under torchrun, these divide their work. Any other command is left to rank 0.
DIVIDED = (["extract"], ["fit"], ["patch"], ["knockout"], ["laya", "train"])


class Program(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args[:1] == ["demo"] and launched_rank() is not None:
            raise click.UsageError("the demo is one process; launch its extract and fit commands with torchrun")
        if launched_rank() and not any(args[: len(words)] == words for words in DIVIDED):
            ctx.exit()
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        # We draw our own bar, and turn what these libraries merely warn of into errors.
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
        with command_line_terms(), stopping_on_sigterm(), ExitStack() as stack:
            if launched_rank():  # Only rank 0 speaks.
                stack.enter_context(redirect_stdout(io.StringIO()))
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise
            except (ActcacheError, OSError) as error:
                raise click.ClickException(presentable(str(error))) from None
            except KeyboardInterrupt as stop:
                click.echo("Interrupted. Finished work is kept; the same command goes on from there.", err=True)
                ctx.exit(128 + (signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT))


@click.group(
    cls=Program,
    commands=[demo, data, words, extract, info, verify, copy, fit, evaluate, show, export, patch, knockout, laya],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True},
)
@click.version_option(actcache.__version__)
def main() -> None:
    """Trace a vision-language model once, then fit and read lenses from the cache alone.

    Example: actcache demo
    """
