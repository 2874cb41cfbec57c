"""Fashion-MNIST as questions for a Laya head, and SmolVLM's zero-shot answers: python -m benchmarks.fashion DIR

The images and their classes are Zalando Research's (Xiao et al., 2017), from Debian's `dataset-fashion-mnist`.
"""

import gzip
import json
import random
import sys
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from PIL import Image

import actcache
from benchmarks.harness import SMOLVLM

SOURCE = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ["t-shirt", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]
CHOICE = {"type": "choice", "instructions": "What is this?", "criteria": CLASSES}
SCORE = {"type": "score", "instructions": "How bright is it?", "criteria": ["dark", "grey", "bright"]}


def read_idx(name, header_bytes):
    return np.frombuffer(gzip.decompress((SOURCE / name).read_bytes()), np.uint8, offset=header_bytes)


def write_split(folder, name, count, every):
    """The choice for each image, and all three questions for one in `every`. Brightness is the item's own."""
    pixels = read_idx(f"{name}-images-idx3-ubyte.gz", header_bytes=16)
    images = rearrange(pixels, "(images height width) -> images height width", height=28, width=28)
    labels = read_idx(f"{name}-labels-idx1-ubyte.gz", header_bytes=8)
    rng = random.Random(name)
    records = []
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for number, (image, label) in enumerate(zip(images[:count], labels[:count].tolist(), strict=True)):
        path = f"images/{name}-{number}.png"
        Image.fromarray(image).save(folder / path)
        named = label if rng.random() < 0.5 else rng.choice([other for other in range(10) if other != label])
        noul = {
            "type": "noul",
            "instructions": f"Is this a {CLASSES[named]}?",
            "criteria": {"false": "no", "true": "yes"},
        }
        level = int(np.digitize(image[image > 10].mean(), [135, 175]))
        asked = [(CHOICE, label)]
        if number % every == 0:
            asked += [(SCORE, level), (noul, int(named == label))]
        records += [{"image": path, "question": question, "label": answer} for question, answer in asked]
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return [record for record in records if record["question"] == CHOICE]


def zero_shot(folder, records):
    """At the model's own 512 pixels, in two wordings: by letter, and by the first token of the name."""
    model = actcache.load_model(SMOLVLM, processor={"do_image_splitting": False})
    letters = list("ABCDEFGHIJ")
    listed = "\n".join(f"{letter}. {name}" for letter, name in zip(letters, CLASSES, strict=True))
    wordings = {
        "letter": (f"Question: What is this?\nChoices:\n{listed}\nAnswer with the letter.", letters),
        "name": (f"What is this? Answer with one of: {', '.join(CLASSES)}.", [name.capitalize() for name in CLASSES]),
    }
    asked = [
        {"image": folder / record["image"], "prompt": prompt, "wording": name, "label": record["label"]}
        for record in records
        for name, (prompt, _) in wordings.items()
    ]
    cache = model.capture(asked, positions="last", stages=[model.identity.layers], prefill=" Answer:")
    for name, (_, answers) in wordings.items():
        ids = [cache.tokenizer.encode(f" {answer}").ids[0] for answer in answers]
        view = cache.select(wording=name)
        logits = cache.readout(view.states(cache.final_stage))[:, ids]
        labels = torch.tensor(view.examples["label"].to_pylist())
        plain = (logits.argmax(1) == labels).float().mean()
        centred = ((logits - logits.mean(0)).argmax(1) == labels).float().mean()
        print(f"zero-shot by {name}, {len(labels)} images: {plain:.1%}; less each answer's mean logit, {centred:.1%}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_split(Path(sys.argv[1]), "train", 6000, 4)
    zero_shot(Path(sys.argv[1]), write_split(Path(sys.argv[1]), "t10k", 1000, 3)[:100])
