"""`actcache words`: vocabularies and passages for the template lens."""

import json
from typing import TYPE_CHECKING, Any

import click

import actcache
from actcache.cli import options
from actcache.cli.tables import print_table
from actcache.data.words.settings import CONTEXT_WORDS, PER_WORD, SEED, TOP_WORDS, GenerateSettings

if TYPE_CHECKING:
    from actcache.data.words.passages import Written

per_word = click.option("--per-word", type=int, default=PER_WORD, help="Words that fall a tenth short are left out.")


@click.group()
def words() -> None:
    """Make vocabularies and passages for the template lens.

    Example: actcache words vocab -o runs/words
    """


@words.command()
@options.output("vocab.jsonl and ceiling_vocab.jsonl", "DIR")
@click.option("--top", type=int, default=TOP_WORDS, help="How many of the commonest English words.")
@click.option("--extra", metavar="FILE", help="More words.")
@click.option("--ceiling", metavar="FILE", help="Whole topic strings, which are kept apart from the vocabulary.")
@click.option("--tokenizer", metavar="MODEL", help="Count each word's tokens for this model or cache.")
@options.overwrite
def vocab(out: str, **settings: Any) -> None:
    """List the commonest words, and your own.

    Example: actcache words vocab -o runs/words --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct
    """
    rows = actcache.words.make_vocabulary(out, **settings)
    message = f"Wrote {out}: {len(rows):,} words"
    if "tokens" in rows[0]:
        several = sum(row["tokens"] > 1 for row in rows)
        message += f", {several:,} of several tokens"
    click.echo(message)


@words.command()
@click.argument("corpus")
@click.argument("words")
@options.output("the passages, as JSONL", "FILE")
@per_word
@click.option("--context", type=int, default=CONTEXT_WORDS, help="The most words in a passage.")
@click.option("--seed", type=int, default=SEED)
@options.overwrite
def mine(out: str, **settings: Any) -> None:
    """Find passages for WORDS in CORPUS: text files, or records with `text`.

    Example: actcache words mine books/ runs/words -o runs/passages.jsonl --per-word 20
    """
    _report(actcache.words.mine(out=out, **settings), out)


@words.command()
@click.argument("words")
@options.output("the passages, as JSONL", "FILE")
@click.option("--base-url", required=True, help="An OpenAI-compatible endpoint.")
@click.option("--model", required=True)
@click.option("--max-requests", type=int, required=True, help="This run's budget, failed requests included.")
@per_word
@click.option("--per-request", type=int, default=GenerateSettings.per_request)
@click.option("--concurrency", type=int, default=GenerateSettings.concurrency)
@click.option("--key-env", default=GenerateSettings.key_env, help="The environment variable that holds the key.")
@options.overwrite
def generate(out: str, **settings: Any) -> None:
    """Have a language model write passages for WORDS. Run it again to go on.

    Example: actcache words generate runs/words -o runs/passages.jsonl --base-url http://localhost:8000/v1
    --model Qwen/Qwen3-32B --max-requests 1000
    """
    _report(actcache.words.generate(out=out, **settings), out)


@words.command()
@click.argument("passages")
def check(passages: str) -> None:
    """Audit a file of passages against the method's rules.

    Example: actcache words check runs/passages.jsonl
    """
    audit = actcache.words.check(passages)
    click.echo(f"{audit.passages:,} passages for {audit.words:,} words, {audit.fewest:,} to {audit.most:,} each")
    for problem in audit.problems:
        click.echo(problem)
    if audit.problems:
        raise click.ClickException(f"{passages} breaks the rules above")


@words.command()
@click.argument("vocabulary")
@click.argument("topics")
@click.option("--json", "as_json", is_flag=True, help="Print every topic, as JSON.")
def coverage(vocabulary: str, topics: str, as_json: bool) -> None:
    """Report which of TOPICS a vocabulary, or a file of passages, has the words for.

    Example: actcache words coverage runs/words topics.txt
    """
    found = actcache.words.coverage(vocabulary, topics)
    if as_json:
        click.echo(json.dumps([row._asdict() for row in found], indent=2))
        return
    click.echo(f"{sum(row.expressible for row in found):,} of {len(found):,} topics can be expressed")
    if lacking := [(row.topic, ", ".join(row.missing)) for row in found if not row.expressible]:
        print_table(["topic", "missing words"], lacking)


def _report(written: "Written", out: str) -> None:
    click.echo(f"Wrote {out}: {written.passages:,} passages for {written.words:,} words")
    if written.short:
        examples = ", ".join(map(repr, written.short[:5]))
        click.echo(f"Left out {len(written.short):,} words with too few, such as {examples}")
