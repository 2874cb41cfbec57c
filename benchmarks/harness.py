"""What the benchmarks share: real text, a clock and a line of results."""

import os
import platform
import random
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import torch

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def describe_machine() -> None:
    device = (
        torch.cuda.get_device_name() if torch.cuda.is_available() else f"{os.cpu_count()} {platform.machine()} cores"
    )
    print(f"{device}, torch {torch.__version__}")


def passages(count: int, words: Callable[[random.Random], int]) -> list[str]:
    """Runs of words from the Python language reference, which comes with every Python."""
    rng, corpus = random.Random(0), " ".join(topics.values()).split()
    starts = rng.sample(range(len(corpus) - 2000), count)
    return [" ".join(corpus[start : start + words(rng)]) for start in starts]


def race(rounds: int, *entrants: Callable[[], object]) -> list[float]:
    """Each entrant's best time. They take turns, so that a slow spell of the machine hits them all."""
    times = [[_seconds(entrant) for entrant in entrants] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def compare(name: str, ours: float, peer: str, theirs: float) -> None:
    print(f"{name}: actcache {ours:.2f} s, {peer} {theirs:.2f} s: {theirs / ours:.2f}x", flush=True)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start
