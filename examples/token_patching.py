"""Which tokens carry what the image shows: the image's own, the question's, the options' or the last?

Two runs differ only in the colour of a circle. Each group of tokens is patched from one into the other. Then one
of the sweep's cells is made again by hand, as an nnsight intervention.

python examples/token_patching.py [MODEL] [FIGURE] [EVERY]
"""

import sys

from PIL import Image, ImageDraw

import actcache

QUESTION, OPTIONS = "What color is the circle?", "A. red\nB. blue\nC. green\nD. yellow"


def record(colour):
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).circle((128, 128), 80, colour)
    prompt = f"Question: {QUESTION}\nChoices:\n{OPTIONS}\nAnswer with the letter."
    return {"image": image, "prompt": prompt, "question": QUESTION, "labels": list("ABCD"), "correct_index": 0}


def main(name="HuggingFaceTB/SmolVLM-256M-Instruct", out="token_patching.png", every=2):
    model = actcache.load_model(name, processor={"do_image_splitting": False})
    recipient, donor = record("red"), record("blue")
    pair = {"recipient": recipient, "donor": donor, "answers": ["A", "B"]}
    stages = range(0, len(model.stages), int(every))
    result = actcache.patching.sweep(model, pair, sites="stage", positions="groups", layers=stages)
    for group, rows in result.recovery.to_pandas().groupby("where", sort=False):
        print(f"{group}: at most {rows.recovery.max():.2f}; over half at {rows.layer[rows.recovery > 0.5].tolist()}")
    result.figures["stage"].savefig(out, dpi=130)

    stage = stages[len(stages) // 3]
    with model.trace(donor):
        donated = model.stages[stage].save()
    with model.trace(recipient):
        model.stages[stage] = actcache.patch(model.stages[stage], donated, where=model.positions("image"))
        logits = model.logits[0, -1].save()
    red, blue, *_ = model.batch.label_ids[0]
    (swept,) = result.cells.to_pandas().query("where == 'image' and layer == @stage").value
    print(f"the image at stage {stage}: {logits[blue] - logits[red]:.2f} logits by hand, {swept:.2f} in the sweep")


if __name__ == "__main__":
    main(*sys.argv[1:])
