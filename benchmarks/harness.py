"""What the benchmarks share: real text, a clock and a line of results."""

import os
import platform
import random
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import torch

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The process reports its own peak: getrusage would inherit this one's.
MEASURED = "from actcache.cli import main; main(standalone_mode=False); print(open('/proc/self/status').read())"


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


def measure_command(*words: object) -> tuple[float, int]:
    """Seconds and peak bytes of one whole `actcache` process, on Linux."""
    start = time.perf_counter()
    command = [sys.executable, "-c", MEASURED, *map(str, words)]
    status = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return time.perf_counter() - start, 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def compare(name: str, ours: float, peer: str, theirs: float) -> None:
    print(f"{name}: actcache {ours:.2f} s, {peer} {theirs:.2f} s: {theirs / ours:.2f}x", flush=True)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start
