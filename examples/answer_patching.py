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


def main(name="HuggingFaceTB/SmolVLM-256M-Instruct", out="answer_patching.png", scenes=8):
    model = actcache.load_model(name, processor={"do_image_splitting": False})
    stages, patched, read = range(len(model.stages)), [], []
    with tempfile.TemporaryDirectory() as folder:
        variants = list(map(json.loads, actcache.data.make_shapes(folder, int(scenes)).read_text().splitlines()))
        for first in range(0, len(variants), 12):  # The answer is A for the recipient and C for the donor.
            recipient, donor = (
                variants[first + at] | {"image": Path(folder, variants[first]["image"])} for at in (0, 2)
            )
            cache = model.capture([recipient, donor], positions="last", prefill=" Answer:")
            a, _, c, _ = cache.choices["label_ids"][0].as_py()
            logits = torch.stack([cache.readout(cache.states(stage)) for stage in stages])
            margins = logits[..., c] - logits[..., a]
            read.append(margins[:, 1] - margins[:, 0])

            results = []  # One copy of the recipient for each stage, in one batch.
            with model.trace([recipient] * len(stages), prefill=" Answer:"):
                for stage in stages:
                    model.stages[stage][stage, -1] = cache.states(stage)[1]
                results.append(model.logits[:, -1].float().cpu())
            patched.append(results[0][:, c] - results[0][:, a] - margins[-1, 0])

    gap, zero = torch.stack(read).mean(0)[-1], torch.tensor(0.0)  # Means first: one pair's gap may be near zero.
    curves = {"patching the last token": patched, "logit lens": read}
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for label, rows in curves.items():
        curve = actcache.recovery(torch.stack(rows).mean(0), zero, gap)
        axes.plot(stages, curve, marker=".", label=label)
        print(f"{label}: half of the {gap:.1f}-logit gap from stage {int((curve >= 0.5).int().argmax())}")
    axes.set(xlabel="stage", ylabel="share of the donor's margin")
    axes.legend()
    figure.savefig(out, dpi=130)


if __name__ == "__main__":
    main(*sys.argv[1:])
