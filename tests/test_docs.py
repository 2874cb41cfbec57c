"""The docs' commands and Python run as they are written. As a program, this rewrites the command reference."""

import json
import re
import runpy
import shlex
import shutil
from contextlib import chdir
from pathlib import Path
from pydoc_data.topics import topics

import click
import numpy as np
import pytest
import transformers

import actcache
from actcache.cli import main
from tests.cli.test_commands import run
from tests.conftest import sentences
from tests.heads.test_training import write_colours

ROOT = Path(__file__).parent.parent
PAGES = sorted(path.relative_to(ROOT).as_posix() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
MODELS = ("HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def commands(code):
    lines = (shlex.split(line.partition(" > ")[0], comments=True) for line in code.replace("\\\n", "").splitlines())
    return [words[words.index("actcache") + 1 :] for words in lines if "actcache" in words]


def follow(page):
    for language, code in blocks(page):
        if language == "python":
            Path(script := f"{hash(code)}.py").write_text(code, encoding="utf-8")  # nnsight reads a trace's source.
            runpy.run_path(script)
        for words in commands(re.sub(r"--scenes \d+", "--scenes 3", code)) if language == "sh" else ():
            result = run(*words, *["--scenes", 3] * (words == ["demo"]))
            assert result.exit_code == 0, f"{words}: {result.output}"


def shrink(name, folder):
    """A model's real tokenizer, processor and number of layers, on narrow random weights."""
    config = transformers.AutoConfig.from_pretrained(name)
    narrow = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config.get_text_config().update(narrow | {"num_key_value_heads": 2, "head_dim": 8})
    if seeing := hasattr(config, "vision_config"):
        config.vision_config.update(narrow | {"num_hidden_layers": 1})
    auto = transformers.AutoModelForImageTextToText if seeing else transformers.AutoModelForCausalLM
    auto.from_config(config).save_pretrained(folder / name)
    transformers.AutoProcessor.from_pretrained(name).save_pretrained(folder / name)


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The folder that the tutorial leaves, with the files that the pages take a user to have."""
    folder = tmp_path_factory.mktemp("docs")
    for name in MODELS:
        shrink(name, folder)
    for seed, name in enumerate(("train", "test")):
        write_colours(folder, 16, seed).rename(folder / f"{name}.jsonl")
    (folder / "books").mkdir()
    for name, text in list(topics.items())[:40]:
        (folder / f"books/{name}.txt").write_text(text[:1500], encoding="utf-8")
    for name in ("data", "texts"):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, sentences(10))))
    with chdir(folder):
        follow("docs/tutorial.md")
    return folder


@pytest.mark.real
@pytest.mark.parametrize("page", [page for page in PAGES if page != "docs/tutorial.md" and blocks(page)])
def test_a_page_runs(page, tutorial, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tutorial, tmp_path / "copy"))
    if page == "README.md":
        shutil.rmtree("runs")
    follow(page)


@pytest.mark.parametrize(
    ("dtype", "options"), [("float32", {}), ("bfloat16", {"compress": True}), ("float32", {"store": "int8"})]
)
def test_zarr_alone_reads_what_actcache_reads(dtype, options, loaded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for count in (10, 30):
        cache = actcache.extract(
            loaded("llama", dtype), sentences(count), "runs/cache", stages=[2], sites="stage,mlp", **options
        )
    for site, layer in (("stage", 2), ("stage", 4), ("mlp", 2)):
        program = blocks("docs/cache.md")[-1][1].replace('"stage", header["stages"][0]', f"{site!r}, {layer}")
        exec(program, variables := {})
        expected = cache.states(layer, site=site).float().numpy()
        assert np.allclose(variables["states"], expected, rtol=0, atol=1e-5 if "store" in options else 0)
    # Where a program for format 1 looks, so that it fails and does not misread.
    assert not list(Path("runs/cache").glob("parts/*/states"))


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text(encoding="utf-8")):
            target = (ROOT / page).parent / name if name else ROOT / page
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else []
            anchors = [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
            assert target.exists() and anchor in ["", *anchors], (page, name, anchor)


def contexts(command=main, name="actcache", parent=None):
    context = click.Context(command, parent, name, terminal_width=110, **command.context_settings)
    yield context
    for child, each in getattr(command, "commands", {}).items():
        yield from contexts(each, child, context)


def test_examples_in_help_and_commands_that_cannot_run_here_parse():
    examples = [context.command.help.partition("Example: ")[2].replace("\n", " ") for context in contexts()]
    assert all(examples)
    for code in examples + [code for page in PAGES for language, code in blocks(page) if language == "bash"]:
        for words in commands(code):
            command = main
            while isinstance(command, click.Group):
                command = command.commands[words.pop(0)]
            command.make_context("actcache", words, **main.context_settings)


def reference():
    leaves = (context for context in contexts() if not isinstance(context.command, click.Group))
    sections = (f"## {context.command_path}\n\n```\n{context.get_help()}\n```\n" for context in leaves)
    opening = "# Commands\n\nEach command's `--help`. A command exits with 0, or else prints its cause in one line.\n"
    return "\n".join([opening, *sections])


def test_the_command_reference_is_current():
    """Words alone, since click's layout varies with its version."""
    stored = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    assert re.findall(r"\w+", stored) == re.findall(r"\w+", reference()), "run: python -m tests.test_docs"


if __name__ == "__main__":
    (ROOT / "docs/commands.md").write_text(reference(), encoding="utf-8")
