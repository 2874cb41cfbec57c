"""A grid as one HTML page. Its data goes in as JSON, and its script writes only text nodes."""

import io
from base64 import b64encode
from importlib.resources import files
from typing import Any

import numpy as np
from jinja2 import Environment
from PIL.Image import Image

from actcache.lenses.viewer.grid import Grid, Reading


def render(grid: Grid) -> str:
    data = {"stages": grid.stages, "tokens": grid.tokens, "readings": [_reading(each) for each in grid.readings]}
    parts = {name: (files(__package__) / f"page.{name}").read_text(encoding="utf-8") for name in ("html", "css", "js")}
    page = Environment(autoescape=True).from_string(parts.pop("html"))
    return page.render(title=grid.title, images=[_jpeg(image) for image in grid.images], data=data, **parts)


def _reading(reading: Reading) -> dict[str, Any]:
    """Cells are flattened, stage by stage. `order` indexes the `names` that occur, in 2 or 4 bytes each."""
    columns, order = np.unique(reading.order, return_inverse=True)
    kind = "<u2" if len(columns) <= 1 << 16 else "<u4"
    return {
        "name": reading.lens.name,
        "names": reading.lens.spell_all(columns.tolist()),
        "order": b64encode(order.astype(kind).tobytes()).decode(),
        "wide": kind == "<u4",
        "depth": reading.order.shape[-1],
        "strengths": reading.strengths.reshape(-1, reading.strengths.shape[-1]).astype(float).round(4).tolist(),
        "measures": [
            (name, values.astype(float).round(4).ravel().tolist()) for name, values in reading.measures.items()
        ],
        "ranks": [(word, values.ravel().tolist()) for word, values in reading.ranks.items()],
    }


def _jpeg(image: Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return b64encode(buffer.getvalue()).decode()
