"""Which tokens carry what the image shows: the image's own, the question's, the options' or the last?

Two runs differ only in the colour of a circle. Each group of tokens is patched from one into the other.

python examples/token_patching.py [MODEL] [FIGURE] [EVERY]
"""

import sys

import torch
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

import actcache

QUESTION, OPTIONS = "What color is the circle?", "A. red\nB. blue\nC. green\nD. yellow"


def record(colour):
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).circle((128, 128), 80, colour)
    prompt = f"Question: {QUESTION}\nChoices:\n{OPTIONS}\nAnswer with the letter."
    return {"image": image, "prompt": prompt, "labels": list("ABCD"), "correct_index": 0}


def main(name="HuggingFaceTB/SmolVLM-256M-Instruct", out="token_patching.png", every=2):
    model = actcache.load_model(name, processor={"do_image_splitting": False})
    stages, recipient, donor = range(0, len(model.stages), int(every)), record("red"), record("blue")
    donated, logits = {}, []
    with model.trace([recipient, donor], prefill=" Answer:"):
        for stage in stages:
            donated[stage] = model.stages[stage][1:]
        logits.append(model.logits[:, -1])
    groups = {
        "image": model.positions("image"),
        "question": model.positions(text=QUESTION),
        "options": model.positions(text=OPTIONS),
        "last token": model.positions("last"),
    }
    where = torch.stack([mask[0] for mask in groups.values()])  # One copy of the recipient for each group.
    for stage in stages:
        with model.trace([recipient] * len(groups), prefill=" Answer:"):
            h = model.stages[stage]
            model.stages[stage] = actcache.patch(h, donated[stage].expand_as(h), where)
            logits.append(model.logits[:, -1])

    red, blue, *_ = model.batch.label_ids[0]
    clean, *patched = ((row[:, blue] - row[:, red]).float().cpu() for row in logits)
    scores = actcache.recovery(torch.stack(patched, 1), *clean)
    for group, row in zip(groups, scores, strict=True):
        print(
            f"{group}: at most {row.max():.2f}; over half at {[s for s, v in zip(stages, row, strict=True) if v > 0.5]}"
        )
    figure = Figure(figsize=(7, 2.4), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.pcolormesh(stages, list(groups), scores, cmap="RdBu", vmin=-1, vmax=1), label="recovery")
    axes.set(xlabel="stage")
    figure.savefig(out, dpi=130)


if __name__ == "__main__":
    main(*sys.argv[1:])
