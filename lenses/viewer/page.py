"""An example's readings as one HTML page. Its data goes in as JSON, and its script writes only text nodes."""

import io
from base64 import b64encode
from importlib.resources import files
from itertools import zip_longest
from typing import Any

import numpy as np
from einops import rearrange
from jinja2 import Environment
from PIL.Image import Image

from actcache.lenses.viewer.readings import ExampleReadings, Reading


def render(example: ExampleReadings) -> str:
    template = Environment(autoescape=True).from_string(_resource("page.html"))
    readings = [
        {
            "name": text.lens.name,
            "readsImages": text.lens.reads_images,
            "text": _reading_data(text),
            "patches": patches and _reading_data(patches),
        }
        for text, patches in zip_longest(example.readings, example.patch_readings)
    ]
    data = {
        "stages": example.stages,
        "tokens": example.tokens,
        "prompt": example.prompt,
        "patches": _with_views(example.patches),
        "aspects": [image.width / image.height for image in example.images],
        "word": next(iter(example.readings[0].ranks), ""),
        "readings": readings,
    }
    return template.render(
        title=example.title,
        images=[_jpeg(image) for image in example.images],
        data=data,
        css=_resource("page.css"),
        js=_resource("page.js"),
    )


def _resource(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _with_views(patches: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Where tiles and a view of the whole picture both cover an image, the latter's patches are `coarse`."""
    images = np.array([patch["image"] for patch in patches])
    boxes = np.array([patch["box"] for patch in patches]).reshape(-1, 4)
    coarse = np.zeros(len(patches), bool)
    for image in np.unique(images):
        own = np.flatnonzero(images == image)
        starts_again = np.diff(boxes[own, 1]) < 0
        views = np.split(own, np.flatnonzero(starts_again) + 1)
        whole = [view for view in views if _is_whole_view(boxes[view])]
        if whole and len(views) > 1:
            coarse[min(whole, key=len)] = True
    return [patch | {"coarse": bool(flag)} for patch, flag in zip(patches, coarse, strict=True)]


def _is_whole_view(boxes: np.ndarray) -> bool:
    """Such a view is a square grid, whatever the picture's shape."""
    area = (boxes[:, 2:] - boxes[:, :2]).prod(1).sum()
    return bool(area > 0.99 and len(np.unique(boxes[:, 0])) == len(np.unique(boxes[:, 1])))


def _reading_data(reading: Reading) -> dict[str, Any]:
    """Cells are flattened, stage by stage. `order` indexes the `names` that occur, in 2 or 4 bytes each."""
    columns, order = np.unique(reading.order, return_inverse=True)
    wide = len(columns) > 1 << 16
    return {
        "strength": reading.lens.strength_name,
        "count": reading.order.shape[1],
        "names": reading.lens.spell_all(columns.tolist()),
        "order": b64encode(order.astype("<u4" if wide else "<u2").tobytes()).decode(),
        "wide": wide,
        "depth": reading.order.shape[-1],
        "strengths": _by_cell(reading.strengths.astype(float).round(4)),
        "measures": [(name, _by_cell(values.astype(float).round(4))) for name, values in reading.measures.items()],
        "ranks": [(word, _by_cell(ranks)) for word, ranks in reading.ranks.items()],
        "words": [(word, [float(f"{value:.3g}") for value in values.flat]) for word, values in reading.words.items()],
    }


def _by_cell(values: np.ndarray) -> list[Any]:
    return rearrange(values, "stages positions ... -> (stages positions) ...").tolist()


def _jpeg(image: Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return b64encode(buffer.getvalue()).decode()
