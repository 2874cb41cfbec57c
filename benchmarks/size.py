"""What shared nodes and int8 save, and how fast each encoding reads back."""

import tempfile
from pathlib import Path

import torch

import actcache
from benchmarks.harness import SMOLLM, passages, race
from benchmarks.synthetic import random_readout, write_cache

READ_ROWS = 1 << 17


def on_disk(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def shared_prefix(questions=60, prefix_tokens=1000):
    model = actcache.load_model(SMOLLM)
    (document,) = passages(1, lambda _: prefix_tokens)
    prefix = model.tokenizer.decode(model.tokenizer.encode(document)[:prefix_tokens])
    records = [f"{prefix}\nQuestion: {text}?" for text in passages(questions + 1, lambda _: 28)[1:]]
    with tempfile.TemporaryDirectory() as folder:
        facts = actcache.extract(model, records, folder).info()
        size = on_disk(folder)
    unshared = size + facts["state_bytes"] * (facts["tokens"] / facts["nodes"] - 1)
    print(
        f"{questions} questions behind {prefix_tokens:,} tokens: {facts['nodes']:,} nodes for {facts['tokens']:,} rows"
    )
    print(f"  {size / 1e6:,.0f} MB, which is {size / unshared:.1%} of the {unshared / 1e6:,.0f} MB with a node a row")


def reading():
    for width in (576, 3584):
        rows = READ_ROWS * 576 // width * 4

        def states(count, width=width):
            return [torch.randn(count, width)] * 2

        with tempfile.TemporaryDirectory() as folder:
            exact = write_cache(Path(folder, "exact"), random_readout(8, width), 1, rows, states)
            for cache in (exact, actcache.copy(exact, Path(folder, "int8"), store="int8")):
                size = len(cache) * width * 2
                (seconds,) = race(3, lambda cache=cache: sum(1 for _ in cache.batches(0)))
                rate = size / seconds / 1e9
                print(f"shuffled batches, {width:,} wide, {cache.header.store}: {rate:.2f} GB/s of bfloat16")


def size():
    shared_prefix()
    reading()
