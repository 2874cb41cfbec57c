"""An example's readings as one HTML page. Its data goes in as JSON, and its script writes only text nodes."""

import io
from base64 import b64encode
from importlib.resources import files
from typing import Any

import numpy as np
from einops import rearrange
from jinja2 import Environment
from PIL.Image import Image

from actcache.lenses.viewer.readings import ExampleReadings, Reading


def render(example: ExampleReadings) -> str:
    template = Environment(autoescape=True).from_string(_resource("page.html"))
    readings = [_reading_data(reading) for reading in example.readings]
    return template.render(
        title=example.title,
        images=[_jpeg(image) for image in example.images],
        data={"stages": example.stages, "tokens": example.tokens, "readings": readings},
        css=_resource("page.css"),
        js=_resource("page.js"),
    )


def _resource(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _reading_data(reading: Reading) -> dict[str, Any]:
    """Cells are flattened, stage by stage. `order` indexes the `names` that occur, in 2 or 4 bytes each."""
    columns, order = np.unique(reading.order, return_inverse=True)
    wide = len(columns) > 1 << 16
    return {
        "name": reading.lens.name,
        "names": reading.lens.spell_all(columns.tolist()),
        "order": b64encode(order.astype("<u4" if wide else "<u2").tobytes()).decode(),
        "wide": wide,
        "depth": reading.order.shape[-1],
        "strengths": _by_cell(reading.strengths.astype(float).round(4)),
        "measures": [(name, _by_cell(values.astype(float).round(4))) for name, values in reading.measures.items()],
        "ranks": [(word, _by_cell(ranks)) for word, ranks in reading.ranks.items()],
    }


def _by_cell(values: np.ndarray) -> list[Any]:
    return rearrange(values, "stages positions ... -> (stages positions) ...").tolist()


def _jpeg(image: Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return b64encode(buffer.getvalue()).decode()
