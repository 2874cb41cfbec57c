"""Which layers does a Laya head's decision depend on? Skip each in turn, by handing its stage on unchanged.

python examples/laya_stages.py HEAD QUESTIONS.jsonl [FIGURE] [COUNT]
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

import actcache


def main(location, data, out="laya_stages.png", count=16):
    head = actcache.heads.load(location)
    records = [json.loads(line) for line in Path(data).read_text(encoding="utf-8").splitlines()]
    records = [record for record in records if record["question"]["type"] == "choice"][: int(count)]
    requests = [({"image": Path(data).parent / record["image"]}, {"q": record["question"]}) for record in records]

    def ask(edit=None):
        return [result["answers"]["q"] for result in head.predict_batch(requests, edit=edit)]

    clean = ask()
    losses = []
    for layer in head.backbone.layers:
        edited = ask(lambda layer=layer: layer.skip(layer.input))  # This runs within the head's own trace.
        pairs = zip(clean, edited, strict=True)
        lost = [old["probabilities"][old["choice"]] - new["probabilities"][old["choice"]] for old, new in pairs]
        losses.append(sum(lost) / len(lost))

    worst = sorted(range(len(losses)), key=lambda layer: -losses[layer])[:5]
    print("probability lost without layer", ", ".join(f"{layer}: {losses[layer]:.2f}" for layer in worst))
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    axes.bar(range(len(losses)), losses)
    axes.set(xlabel="skipped layer", ylabel="probability that the answer loses")
    figure.savefig(out, dpi=130)


if __name__ == "__main__":
    main(*sys.argv[1:])
