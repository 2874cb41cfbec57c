"""Fit a template lens with no cache on disk, by feeding its moments from `model.capture`, batch by batch.

python examples/streamed_templates.py PASSAGES.jsonl [MODEL] [LENS]
"""

import json
import sys
from collections import Counter
from pathlib import Path

import actcache
from actcache.lenses import Moments, TemplateLens

BATCH = 512


def main(passages, name="HuggingFaceTB/SmolLM2-135M-Instruct", out="runs/streamed-lens"):
    records = [json.loads(line) for line in Path(passages).read_text(encoding="utf-8").splitlines()]
    counts = Counter(record["w"] for record in records)  # A passage weighs 1 / count, so count first.
    numbers = {word: number for number, word in enumerate(counts)}
    model = actcache.load_model(name)
    stages = [model.identity.layers // 2, model.identity.layers - 1]
    moments = {stage: Moments.expecting(list(counts.values()), model.identity.width) for stage in stages}

    for start in range(0, len(records), BATCH):
        batch = records[start : start + BATCH]
        captured = model.capture(batch, stages=stages)
        for stage in stages:
            moments[stage].add(captured.states(stage), [numbers[record["w"]] for record in batch])

    lens = TemplateLens.from_moments(moments, list(counts), like=captured, ridge="ledoit-wolf")
    lens.save(out)
    print(f"...{batch[-1]['t'][-60:]} [{batch[-1]['w']}]")
    for stage in stages:
        print(f"stage {stage}: {', '.join(lens.top(captured.states(stage)[-1], stage, k=5).tokens)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
