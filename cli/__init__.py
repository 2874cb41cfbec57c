"""The command line. Each command parses its options, calls one public function and prints the result."""

import os
from typing import Any

import click

import actcache
from actcache.cli.caches import info, verify
from actcache.cli.data import data
from actcache.cli.demo import demo
from actcache.cli.evaluate import evaluate
from actcache.cli.extract import extract
from actcache.cli.fit import export, fit
from actcache.cli.laya import laya
from actcache.cli.show import show
from actcache.cli.words import words
from actcache.runtime.errors import ActcacheError


class Program(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        # We draw our own bar, and turn what these libraries merely warn of into errors.
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ActcacheError, OSError) as error:
            raise click.ClickException(" ".join(str(error).splitlines())) from None
        except KeyboardInterrupt:
            click.echo("Interrupted. Finished work is kept; the same command goes on from there.", err=True)
            ctx.exit(130)


@click.group(
    cls=Program,
    commands=[demo, data, words, extract, info, verify, fit, evaluate, show, export, laya],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True},
)
@click.version_option(actcache.__version__)
def main() -> None:
    """Trace a vision-language model once, then fit and read lenses from the cache alone.

    Example: actcache demo
    """
