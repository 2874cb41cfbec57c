"""Every command as a whole process, and the Python calls that no command shows, on an input and on ten times as much.

A floor is what the same job cannot go below: starting Python, importing torch, loading the model, or moving the bytes.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import torch

import actcache
from actcache.runtime.products import multiply
from benchmarks.harness import SMOLLM, SMOLVLM, measure_command, passages, race
from benchmarks.laya import QUESTIONS
from benchmarks.synthetic import random_readout, write_cache

FLOORS = {
    "Python": "pass",
    "import pyarrow": "import pyarrow.parquet, pyarrow.compute",
    "import torch": "import torch",
    "load SmolVLM with transformers": f"import transformers as t; t.AutoModel.from_pretrained({SMOLVLM!r}); "
    f"t.AutoProcessor.from_pretrained({SMOLVLM!r})",
}
# `parts` is a cache of 100 or 1,000 parts, `texts` 100 or 1,000 texts, and there are 10 or 100 scenes.
COMMANDS = f"""
--help
data shapes shapes --scenes {{scenes}}
data variants shapes/items.jsonl -o variants.jsonl
extract {SMOLVLM} variants.jsonl --processor do_image_splitting=false --dry-run
extract {SMOLLM} texts.jsonl -o cache --stages 10,20
info parts
verify parts
copy parts copied
fit tuned cache -o lens
eval lens cache -o eval
show lens cache
show lens cache -o page.html
export lens --format vlm-mcqa -o exported
words vocab -o words --top {{words}}
words coverage words words
words mine texts.jsonl words -o passages.jsonl --per-word 5
words check passages.jsonl
fit template cache -o template --min-count 3
eval template cache -o diagnostic
laya train {SMOLVLM} train.jsonl -o head --image-size 128
laya predict head test.jsonl
laya eval head test.jsonl -o scores
laya calibrate head test.jsonl
""".strip().splitlines()


def commands():
    for name, program in FLOORS.items():
        (seconds,) = race(2, lambda: subprocess.run([sys.executable, "-c", program], check=True, capture_output=True))  # noqa: B023
        print(f"floor, {name}: {seconds:.2f} s")
    for size in (1, 10):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            _write_inputs(size)
            for command in COMMANDS:
                seconds, peak = measure_command(*command.format(scenes=10 * size, words=1270 * size).split())
                print(f"x{size} {command}: {seconds:.2f} s, {peak / 1e9:.2f} GB", flush=True)
            for name, call in _calls(size).items():
                print(f"x{size} {name}: {race(3, call)[0]:.3f} s", flush=True)


def _write_inputs(size):
    def write(name, records):
        Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))

    write("texts.jsonl", ({"text": text} for text in passages(100 * size, lambda rng: rng.randint(20, 80))))
    for seed, name in enumerate(("train", "test"), 1):
        actcache.data.make_shapes(name, 10 * size, seed=seed)
        paths = sorted(Path(name, "images").iterdir())
        write(f"{name}.jsonl", ({"image": str(p), "question": each, "label": 1} for p in paths for each in QUESTIONS))
    block = torch.randn(512, 576)
    options = {"columns": lambda number: json.dumps({"split": "abc"[number % 3]}), "part_tokens": len(block)}
    options["settings"] = {"positions": "text", "prefill": "", "processor": {}}
    write_cache("parts", random_readout(8, 576), 3, 51_200 * size, lambda count: [block[:count]] * 4, **options)


def _calls(size):
    cache = actcache.open("parts")
    model = actcache.load_model(SMOLLM)
    lens = actcache.lenses.load("lens")
    template = actcache.lenses.load("template")
    head = actcache.heads.load("head")
    h = actcache.open("cache").states(20)[: 100 * size]
    texts = passages(size, lambda _: 40)
    ids = model.tokenizer(texts, padding=True, return_tensors="pt")
    requests = [({"image": path}, dict(enumerate(QUESTIONS))) for path in Path("test/images").iterdir()][:size]

    unembedding = lens.readout.weight.float()

    def read(pattern):
        return lambda: [len(path.read_bytes()) for path in Path("parts").glob(pattern) if path.is_file()]

    def trace():
        with model.trace(texts):
            model.stages[20] = actcache.steer(model.stages[20], torch.ones(576))

    return {
        "floor, read every file of parts": read("**/*"),
        "floor, copy them": lambda: (shutil.rmtree("copied"), shutil.copytree("parts", "copied")),
        "open": lambda: actcache.open("parts"),
        "open and select": lambda: actcache.open("parts").select(split="a", role="user"),
        "floor, read one stage's files": read("parts/*/stage/c.1.*"),
        "states": lambda: cache.states(1),
        "lenses.load": lambda: actcache.lenses.load("lens"),
        "floor, the unembedding's product": lambda: multiply(h, unembedding.T),
        "tuned top": lambda: lens.top(h, 20),
        "template top": lambda: template.top(h, 20),
        "direction": lambda: lens.direction("blue", 20),
        "floor, a plain forward pass": lambda: model.module(**ids, use_cache=False),
        "trace and steer": trace,
        "capture": lambda: model.capture(texts),
        "predict_batch": lambda: head.predict_batch(requests),
    }
