"""How time and memory grow with the data, and how fast a cache reads back."""

import json
import tempfile
from pathlib import Path

import actcache
from benchmarks.harness import SMOLLM, measure_command, passages, race


def command_line(count, folder):
    """Seconds and peak bytes of one whole `actcache extract` process."""
    data, cache = Path(folder, f"{count}.jsonl"), Path(folder, str(count))
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in passages(count, lambda r: r.randint(20, 80))))
    return measure_command("extract", SMOLLM, data, "-o", cache)


def scale(count=100):
    with tempfile.TemporaryDirectory() as folder:
        (short, small), (long, large) = command_line(count, folder), command_line(10 * count, folder)
        print(f"{count} texts: {short:.1f} s, {small / 1e9:.2f} GB at peak")
        print(f"ten times as many: {long / short:.2f}x the time, {large / small:.2f}x the memory")
        cache = actcache.open(Path(folder, str(10 * count)))

        def read():
            return sum(states.nbytes for stage in cache.stages for _, states in cache.batches(stage, 4096))

        size = read()
        print(f"shuffled batches of {size / 1e9:.1f} GB, checksums on: {size / race(2, read)[0] / 1e9:.2f} GB/s")
