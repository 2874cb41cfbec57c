"""Where does a VLM decide a multiple-choice answer? Patch the last token between two variants, stage by stage.

The variants ask one question and put its answer at different letters. Once the patch carries the donor's letter
over, the last token holds the decision. The logit lens shows when that letter can be read there.

python examples/answer_patching.py [MODEL] [FIGURE] [SCENES]
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from matplotlib.figure import Figure

import actcache

VARIANTS_OF_A_SCENE = 12


def main(name="HuggingFaceTB/SmolVLM-256M-Instruct", out="answer_patching.png", scenes=8):
    model = actcache.load_model(name, processor={"do_image_splitting": False})
    with tempfile.TemporaryDirectory() as folder:
        lines = actcache.data.make_shapes(folder, int(scenes)).read_text().splitlines()
        variants = [variant | {"image": Path(folder, variant["image"])} for variant in map(json.loads, lines)]
        # The answer is A for each recipient, and C for its donor.
        recipients, donors = variants[::VARIANTS_OF_A_SCENE], variants[2::VARIANTS_OF_A_SCENE]
        pairs = [{"recipient": recipient, "donor": donor} for recipient, donor in zip(recipients, donors, strict=True)]
        patched = actcache.patching.sweep(model, pairs, sites="stage").recovery
        cache = model.capture(recipients + donors, positions="last")

    a, _, c, _ = cache.choices["label_ids"][0].as_py()
    logits = torch.stack([cache.readout(cache.states(stage)) for stage in cache.stages])
    of_recipients, of_donors = (logits[..., c] - logits[..., a]).chunk(2, dim=1)
    gaps = (of_donors - of_recipients).mean(1)
    curves = {"patching the last token": patched["recovery"].to_numpy(), "logit lens": (gaps / gaps[-1]).numpy()}

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for label, curve in curves.items():
        axes.plot(cache.stages, curve, marker=".", label=label)
        print(f"{label}: half of the {gaps[-1]:.1f}-logit gap from stage {(curve >= 0.5).argmax()}")
    axes.set(xlabel="stage", ylabel="share of the donor's margin")
    axes.legend()
    figure.savefig(out, dpi=130)


if __name__ == "__main__":
    main(*sys.argv[1:])
