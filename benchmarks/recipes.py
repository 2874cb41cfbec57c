"""The fast recipe beside the published one: python -m benchmarks.recipes DIR

The texts are Debian's `jargon-text` and `perl-doc`. Nothing was tuned on them, or on these scenes.
Caches and SGD lenses that are finished in DIR are not made again.
"""

import gzip
import re
import sys
import time
from pathlib import Path

import torch

import actcache
from actcache.lenses import evaluate, fit_tuned, load
from actcache.lenses.tuned import sgd
from benchmarks.harness import GPT2, SMOLLM, SMOLVLM, describe_machine, race
from benchmarks.loss import TOKENS, autograd_step


def documents(text, words, size=600):
    found = text.split()[:words]
    return [" ".join(found[start : start + size]) for start in range(0, len(found), size)]


def jargon():
    text = gzip.decompress(Path("/usr/share/doc/jargon-text/jargon.txt.gz").read_bytes()).decode()
    return documents(re.sub("[─-╿]", " ", text), None)  # Less its ruled lines.


def perl_faq():
    pages = sorted(Path("/usr/share/perl").glob("*.*.*/pod/perlfaq[1-9].pod"))
    return documents(" ".join(page.read_text(encoding="utf-8") for page in pages), 30_000, size=150)


def shapes(folder):
    return actcache.data.make_shapes(folder / "shapes", 120, seed=11, overwrite=True)


def compare_recipes(name, data, stages, folder, **options):
    place = folder / name.partition("/")[2]
    cache = actcache.extract(name, data, place / "cache", stages=stages, **options)
    if not (place / "sgd/lens.json").exists():
        fit_tuned(cache, place / "sgd", recipe="sgd", tokens_per_step=TOKENS)
    slow, start = load(place / "sgd"), time.perf_counter()
    fast = fit_tuned(cache)
    seconds = (time.perf_counter() - start) / len(stages)
    with torch.enable_grad():
        (step,) = race(3, autograd_step(cache, stages[1]))
    print(f"{name}: {len(cache):,} tokens, {fast.fit['train_tokens']:,} used, {fast.fit['steps']} steps")
    held = cache.select(trainable=True)
    ratios = []
    for ours, theirs in zip(evaluate(fast, held).stages, evaluate(slow, held).stages, strict=True):
        ratios.append(ours["kl"] / theirs["kl"])
        kls = f"logit lens {ours['logit_lens_kl']:.3f}, sgd {theirs['kl']:.4f}, fast {ours['kl']:.4f}"
        print(f"  stage {ours['stage']}: {kls}: {ratios[-1]:.3f}")
    published = step * sgd.STEPS * sgd.TOKENS_PER_STEP / TOKENS
    stand_in = sum(row["seconds"] for row in slow.fit["stages"]) / len(stages)
    print(f"  mean ratio {sum(ratios) / len(ratios):.3f}; fast takes {seconds:.1f} s a stage")
    print(f"  published in autograd {published:.0f} s: {published / seconds:.0f}x", end="; ")
    print(f"stand-in in autograd {step * sgd.STEPS:.0f} s: {step * sgd.STEPS / seconds:.0f}x", end="; ")
    print(f"stand-in on the fused loss {stand_in:.0f} s: {stand_in / seconds:.1f}x", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    describe_machine()
    root, reading = Path(sys.argv[1]), {"processor": {"do_image_splitting": False}, "prefill": " Answer:"}
    compare_recipes(GPT2, perl_faq(), [3, 6, 10], root, window=256)
    compare_recipes(SMOLVLM, shapes(root), [5, 15, 29], root, **reading)
    compare_recipes(SMOLLM, jargon(), [5, 15, 29], root, window=256)
