"""How time and memory grow with the data."""

import json
import tempfile
from pathlib import Path

from benchmarks.harness import SMOLLM, measure_command, passages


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
