"""The docs' Python runs as it is written."""

import re
from pathlib import Path

import numpy as np
import pytest

import actcache
from tests.conftest import sentences

ROOT = Path(__file__).parent.parent


def run_snippets(page):
    """The variables that each of the page's snippets leaves behind."""
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL):
        variables = {}
        exec(code, variables)
        yield variables


@pytest.fixture(params=[("float32", False), ("bfloat16", True)])
def cache(request, loaded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dtype, compress = request.param
    for count in (10, 30):
        made = actcache.extract(loaded("llama", dtype), sentences(count), "runs/cache", stages=[2], compress=compress)
    return made


def test_zarr_alone_reads_what_actcache_reads(cache):
    ours, theirs = run_snippets("docs/cache.md")
    assert np.array_equal(theirs["states"], ours["states"].float().numpy())
    assert len(theirs["states"]) == len(cache)


@pytest.mark.usefixtures("cache")
def test_the_lens_page():
    (variables,) = run_snippets("docs/tuned-lens.md")
    assert variables["lens"].stages == [2]
