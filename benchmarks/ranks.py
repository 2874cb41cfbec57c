"""Extraction by two one-thread ranks beside one, as whole launches and as the tracing alone."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import SMOLLM, compare, passages


def launch(count, data, out):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
    start, environment = time.perf_counter(), os.environ | {"OMP_NUM_THREADS": "1"}
    command = [*torchrun, "-m", "actcache", "extract", SMOLLM, data, "-o", out]
    log = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stderr
    return time.perf_counter() - start, float(re.search(r"extract: .* in ([\d.]+) s", log)[1])


def ranks(count=1500):
    with tempfile.TemporaryDirectory() as folder:
        data, texts = Path(folder, "data.jsonl"), passages(count, lambda rng: rng.randint(20, 80))
        data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        one, two = (launch(size, data, Path(folder, str(size))) for size in (1, 2))
    for at, span in enumerate(("the whole launch", "tracing and writing")):
        compare(f"{count:,} texts on two ranks, {span}", two[at], "one rank", one[at])
