"""Caption photographs, and map each word of the caption onto its picture with the logit lens.

A word that no patch reads strongly is one that the model may only have imagined. Without paths, it takes the two
photographs that come with scikit-learn.

python examples/caption_maps.py [MODEL] [FIGURE] [PHOTOGRAPH]...
"""

import re
import sys

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

import actcache

QUESTION = "Describe the picture in one short sentence."
ABOUT_THE_PICTURE = {"image", "picture", "photo", "shows", "background", "foreground"}
MOST_WORDS = 6


def main(name="HuggingFaceTB/SmolVLM-256M-Instruct", out="caption_maps.png", *photographs):
    model = actcache.load_model(name, processor={"do_image_splitting": False})
    pictures = photographs or [Image.fromarray(pixels) for pixels in load_sample_images().images]
    cache = model.capture(
        [{"image": picture, "prompt": QUESTION} for picture in pictures], positions="all", generate=24
    )
    lens = actcache.lenses.logit_lens(cache)

    figure = Figure(figsize=(2.2 * MOST_WORDS, 2 * len(pictures)), layout="constrained")
    rows = figure.subplots(len(pictures), MOST_WORDS, squeeze=False)
    for example, row in zip(cache.examples.to_pylist(), rows, strict=True):
        print(ascii(example["reply"]))
        words = dict.fromkeys(re.findall(r"[a-z]+", example["reply"].lower()))
        words = [word for word in words if word not in ENGLISH_STOP_WORDS | ABOUT_THE_PICTURE]
        words = [word for word in words if lens.columns_of(word)]  # The logit lens has only words of one token.
        for found, axes in zip(actcache.lenses.word_maps(cache, words, example["example_id"]), row, strict=False):
            print(f"  {found.word}: at most {found.greatest:.3f}")
            brightness = 0.2 + 0.8 * np.nan_to_num(found.array()) / found.greatest
            axes.imshow(np.asarray(found.picture) / 255 * brightness[..., None].clip(0, 1))
            axes.set_title(f"{found.word}: {found.greatest:.2f}")
    for axes in rows.flat:
        axes.axis("off")
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
