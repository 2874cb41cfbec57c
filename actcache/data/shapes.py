"""Seeded scenes of coloured shapes, each with a four-option question, in the manner of CLEVR-MCQ-4."""

import io
import random
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from actcache.data.variants import make_variants
from actcache.runtime.errors import require_positive
from actcache.runtime.folders import Folder, Location
from actcache.runtime.options import checks_options
from actcache.runtime.outputs import OutputFile, not_ours
from actcache.runtime.reports.tables import json_lines

EDGE = 384
OVERSAMPLING = 3
COLOURS = {
    "red": "#d62728",
    "green": "#2ca02c",
    "blue": "#1f5fd6",
    "yellow": "#f2cf0c",
    "purple": "#8e3fc2",
    "orange": "#ff8c12",
    "black": "#151515",
    "pink": "#ff8fc7",
}
SHAPES = ("circle", "square", "triangle", "cross")
NUMBERS = ("one", "two", "three", "four")
FAMILIES = ("colour", "shape", "count", "position")
# Each corner's centre, in quarters of the image's edge.
CORNERS = {"top left": (1, 1), "top right": (3, 1), "bottom left": (1, 3), "bottom right": (3, 3)}


class Thing(NamedTuple):
    colour: str
    shape: str
    corner: str


@checks_options
def make_shapes(out: Location, scenes: int, *, seed: int = 0, overwrite: bool = False) -> Path:
    """Draw scenes, write `images/`, `items.jsonl` and `variants.jsonl`, and return the last one's path.

    Args:
        out: A local folder.
        scenes: How many. Each has one question, in 12 variants.
        seed: A scene depends on its number and the seed alone, so a larger set extends a smaller one.
        overwrite: Replace a set that actcache wrote there.

    Example:
        >>> variants = actcache.data.make_shapes("runs/shapes", 32)
    """
    require_positive(scenes=scenes)
    OutputFile.claim(f"{out}/variants.jsonl", overwrite=overwrite)
    items_file = OutputFile.claim(f"{out}/items.jsonl", overwrite=overwrite)
    items = [_make_scene(Folder.at(out), seed, number) for number in range(scenes)]
    items_file.write(json_lines(items))
    root = Path(out).expanduser()
    make_variants(root / "items.jsonl", root / "variants.jsonl", wording="smolvlm", overwrite=True)
    return root / "variants.jsonl"


def _make_scene(folder: Folder, seed: int, number: int) -> dict[str, object]:
    """Draw one scene into the folder, and return its item."""
    name = f"shapes-{seed}-{number:05}"
    rng = random.Random(name)
    family = FAMILIES[number % len(FAMILIES)]
    count = rng.randint(1 if family == "count" else 2, len(CORNERS))
    # No two things share a colour, a shape or a corner, so each question has one answer.
    colours = rng.sample(list(COLOURS), count)
    shapes = rng.sample(SHAPES, count)
    corners = rng.sample(list(CORNERS), count)
    things = list(map(Thing, colours, shapes, corners))
    question, answer, candidates = _ask(family, things)
    wrong = rng.sample([option for option in candidates if option != answer], 3)
    _save(_draw(things, rng), folder, f"images/{name}.png")
    return {
        "item_id": f"{name}-{family}",
        "scene_id": name,
        "image": f"images/{name}.png",
        "question_family": family,
        "question": question,
        "options": rng.sample([answer, *wrong], 4),
        "answer": answer,
        "objects": [" ".join(thing) for thing in things],
    }


def _ask(family: str, things: list[Thing]) -> tuple[str, str, list[str]]:
    """A question, about the first thing if about any, with its answer and all the answers that it could have."""
    colour, shape, corner = things[0]
    by_family = {
        "colour": (f"What color is the {shape}?", colour, list(COLOURS)),
        "shape": (f"What shape is the {colour} object?", shape, list(SHAPES)),
        "count": ("How many shapes are there?", NUMBERS[len(things) - 1], list(NUMBERS)),
        "position": (f"Where is the {colour} {shape}?", corner, list(CORNERS)),
    }
    return by_family[family]


def _save(image: Image.Image, folder: Folder, name: str) -> None:
    """A name decides its picture, so a file that is there already is either this picture or not ours."""
    if folder.has(name) and (content := folder.read(name)):
        with suppress(OSError), Image.open(io.BytesIO(content)) as there:
            if there.tobytes() == image.tobytes():
                return
        raise not_ours(folder / name)
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    folder.write(name, buffer.getvalue(), durable=False)


def _draw(things: list[Thing], rng: random.Random) -> Image.Image:
    """It is drawn large and then reduced, which smooths the edges."""
    quarter = EDGE * OVERSAMPLING / 4
    image = Image.new("RGB", (EDGE * OVERSAMPLING,) * 2, "white")
    pen = ImageDraw.Draw(image)
    for thing in things:
        column, row = CORNERS[thing.corner]
        x = quarter * (column + rng.uniform(-0.2, 0.2))
        y = quarter * (row + rng.uniform(-0.2, 0.2))
        radius = quarter * rng.uniform(0.5, 0.72)
        fill = COLOURS[thing.colour]
        if thing.shape == "circle":
            pen.circle((x, y), radius, fill)
        elif thing.shape == "cross":
            half_bar = radius / 3
            pen.rectangle((x - radius, y - half_bar, x + radius, y + half_bar), fill)
            pen.rectangle((x - half_bar, y - radius, x + half_bar, y + radius), fill)
        else:
            sides = 4 if thing.shape == "square" else 3
            pen.regular_polygon((x, y, 1.1 * radius), sides, fill=fill)
    return image.reduce(OVERSAMPLING)
