"""A box is [x0, y0, x1, y1], in fractions of the upright image. NaN stands for a token that has none."""

from typing import Any

import numpy as np

from actcache.runtime.errors import ActcacheError


def parse_box(given: Any) -> np.ndarray:
    try:
        box = np.array([float(edge) for edge in given])
    except (TypeError, ValueError):
        box = np.empty(0)
    if box.shape != (4,) or not (0 <= box[0] < box[2] <= 1 and 0 <= box[1] < box[3] <= 1):
        raise ActcacheError(f"a box is x0, y0, x1, y1 in fractions of the image, as in 0, 0, 0.5, 1; not {given!r:.80}")
    return box


def centred_in(boxes: np.ndarray, region: Any) -> np.ndarray:
    """For each of `boxes`, whether its centre lies in the region. Regions that only touch share no box."""
    x0, y0, x1, y1 = parse_box(region)
    x, y = np.round((boxes[:, :2] + boxes[:, 2:]).astype(float) / 2, 6).T
    return (x0 <= x) & (x < x1) & (y0 <= y) & (y < y1)
