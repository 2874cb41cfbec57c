"""Fitting a template lens, beside scikit-learn's discriminant analysis and beside the bare Gram product."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from actcache.lenses import fit_template
from benchmarks.harness import compare, measure_command, passages, race
from benchmarks.synthetic import random_readout, write_cache


def passage_cache(folder, width, words, each):
    texts = passages(1000, lambda _: 24)

    def columns(number):
        word = f"w{number % words}"
        return json.dumps({"w": word, "s": word, "t": texts[number % len(texts)]})

    def states(count):
        return [torch.randn(count, width) + 5]

    return write_cache(
        folder, random_readout(8, width), 1, words * each, states, 1, columns, {"passages": {"window": None}}
    )


def template(width=576, words=2000, each=50):
    with tempfile.TemporaryDirectory() as folder:
        cache = passage_cache(folder, width, words, each)
        h, labels = cache.states(0).double().numpy(), np.arange(len(cache)) % words
        peer = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto")
        ours, theirs = race(3, lambda: fit_template(cache, shrinkage="ledoit-wolf"), lambda: peer.fit(h, labels))
    compare(f"{words:,} words x {each} passages, d = {width}, from the cache", ours, "scikit-learn, in memory", theirs)


def template_scale(width=2560, words=12_744):
    """Qwen3-4B's size. The Gram product is NumPy's, which computes one triangle."""
    rows = np.random.default_rng(0).normal(size=(16_384, width))
    for each in (10, 40):
        with tempfile.TemporaryDirectory() as folder:
            cache = passage_cache(Path(folder, "cache"), width, words, each)
            ours, gram = race(2, lambda: fit_template(cache, shrinkage="ledoit-wolf"), lambda: rows.T @ rows)  # noqa: B023
            seconds, peak = measure_command("fit", "template", cache.folder, "-o", Path(folder, "lens"))
        limit = gram * len(cache) / len(rows)
        print(f"{len(cache):,} passages, d = {width}: {ours:.1f} s, {limit / ours:.0%} of the Gram product's rate")
        print(
            f"  the command, with its default validation: {seconds:.1f} s, {peak / 2**30:.2f} GiB at peak", flush=True
        )
