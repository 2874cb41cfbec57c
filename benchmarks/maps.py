"""Do maps land on their objects? python -m benchmarks.maps [SCENES] [SCENES WITH SPLITTING]

Each shape's colour and its name are mapped with the logit lens. A hit is a map whose greatest pixel lies in the shape's
bounding box, and chance is that box's share of the picture. Then the greatest probability of the colours and shapes
that are there is set against that of the others.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor
from sklearn.metrics import roc_auc_score

import actcache
from actcache.data.shapes import COLOURS, SHAPES
from benchmarks.harness import SMOLVLM


def bounding_box(path, colour):
    pixels = np.asarray(Image.open(path))
    rows, columns = (pixels == ImageColor.getrgb(COLOURS[colour])).all(-1).nonzero()
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / len(pixels)


def measure(scenes, splitting):
    model = actcache.load_model(SMOLVLM, processor={"do_image_splitting": splitting})
    hits, chances, greatest, present = [], [], [], []
    with tempfile.TemporaryDirectory() as folder:
        actcache.data.make_shapes(folder, scenes, seed=9)
        for item in map(json.loads, Path(folder, "items.jsonl").read_text().splitlines()):
            path = Path(folder, item["image"])
            cache = model.capture({"image": path, "prompt": "What is this?"}, positions="all")
            things = [thing.split()[:2] for thing in item["objects"]]
            boxes = {word: bounding_box(path, colour) for colour, shape in things for word in (colour, shape)}
            for found in actcache.lenses.word_maps(cache, [*COLOURS, *SHAPES]):
                greatest.append(found.greatest)
                present.append(found.word in boxes)
                if found.word in boxes:
                    x0, y0, x1, y1 = boxes[found.word]
                    pixels = found.array()
                    y, x = (np.argwhere(pixels == np.nanmax(pixels)).mean(0) + 0.5) / pixels.shape
                    hits.append(x0 <= x <= x1 and y0 <= y <= y1)
                    chances.append((x1 - x0) * (y1 - y0))
    print(
        f"{scenes} scenes, {'with' if splitting else 'without'} splitting: {sum(hits)} hits in {len(hits)} maps", end=""
    )
    print(
        f"; chance is {np.mean(chances):.0%}; AUROC of being there: {roc_auc_score(present, greatest):.2f}", flush=True
    )


if __name__ == "__main__":
    whole, split = map(int, [*sys.argv[1:], *(12, 2)[len(sys.argv) - 1 :]])
    measure(whole, False)
    measure(split, True)
