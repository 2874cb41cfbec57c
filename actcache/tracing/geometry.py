"""Which part of its picture each image token stands for, on every listed family.

A processor cuts a picture into views, and the tower cuts each view into a grid, row by row. A box says where a token
comes from. The tower's attention then lets it know of the rest of its view.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from actcache.tracing.prompts import ProcessedImages

WHOLE = (0.0, 0.0, 1.0, 1.0)
NO_BOX = np.full((1, 4), np.nan)
TILE_MARK = re.compile(r"<row_(\d+)_col_(\d+)>")


class Picture(NamedTuple):
    """One of a prompt's images, with all that a family's layout may depend on."""

    width: int
    height: int
    tokens: int
    number: int
    images: ProcessedImages
    settings: dict[str, Any]
    """The image processor's."""
    config: Any


def image_boxes(images: ProcessedImages, counts: Sequence[int], settings: dict[str, Any], config: Any) -> np.ndarray:
    """[image tokens, 4], from how many tokens each image has. All are NaN unless the layout gives just that many."""
    layout = LAYOUTS.get(config.model_type)
    pieces = []
    for number, (picture, count) in enumerate(zip(images.pictures, counts, strict=True)):
        boxes = NO_BOX[:0]
        if layout and not settings.get("do_center_crop"):
            width, height = picture.size
            boxes = layout(Picture(width, height, count, number, images, settings, config)).clip(0, 1)
            boxes[(boxes[:, :2] >= boxes[:, 2:]).any(1)] = np.nan  # It lies in the padding.
        pieces.append(boxes if len(boxes) == count else NO_BOX.repeat(count, 0))
    return np.concatenate(pieces).astype(np.float32)


def _between(xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """The boxes between these edges, row by row."""
    x0, y0 = np.meshgrid(xs[:-1], ys[:-1])
    x1, y1 = np.meshgrid(xs[1:], ys[1:])
    return np.stack([x0, y0, x1, y1], -1).reshape(-1, 4)


def _grid(view: Sequence[float], rows: int, columns: int) -> np.ndarray:
    x0, y0, x1, y1 = view
    return _between(np.linspace(x0, x1, columns + 1), np.linspace(y0, y1, rows + 1))


def _in_views(views: Sequence[Any], tokens: int) -> np.ndarray:
    """Each view has a square grid, with an equal share of the tokens."""
    side = math.isqrt(tokens // len(views))
    return np.concatenate([_grid(view, side, side) for view in views])


def _qwen(picture: Picture) -> np.ndarray:
    _, rows, columns = picture.images.tensors["image_grid_thw"][picture.number].tolist()
    merged = picture.config.vision_config.spatial_merge_size
    return _grid(WHOLE, rows // merged, columns // merged)


def _idefics(picture: Picture) -> np.ndarray:
    """Any tiles, whose marks the prompt spells out, and then the whole picture."""
    marks = TILE_MARK.findall(picture.images.expansions[picture.number])
    rows, columns = map(int, marks[-1]) if marks else (0, 0)
    return _in_views([*_grid(WHOLE, rows, columns), WHOLE], picture.tokens)


def _internvl(picture: Picture) -> np.ndarray:
    """Any tiles, and then a thumbnail."""
    from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

    settings = picture.settings
    views = picture.tokens // picture.config.image_seq_length
    if views == 1:
        return _in_views([WHOLE], picture.tokens)
    tile = settings["size"]["height"], settings["size"]["width"]
    limits = settings["min_patches"], settings["max_patches"]
    columns, rows = get_optimal_tiled_canvas((picture.height, picture.width), tile, *limits)
    return (
        _in_views([*_grid(WHOLE, rows, columns), WHOLE], picture.tokens) if rows * columns + 1 == views else NO_BOX[:0]
    )


def _gemma3(picture: Picture) -> np.ndarray:
    """The whole picture, and then any crops of pan and scan, along its longer side."""
    crops = picture.tokens // picture.config.mm_tokens_per_image - 1
    length = max(picture.width, picture.height)
    edges = np.minimum(np.arange(crops + 1) * math.ceil(length / max(crops, 1)) / length, 1)
    across = np.array([0.0, 1.0])
    views = _between(edges, across) if picture.width >= picture.height else _between(across, edges)
    return _in_views([WHOLE, *views], picture.tokens)


def _llava_onevision(picture: Picture) -> np.ndarray:
    """The whole picture, and then one grid over all its tiles, less their padding, with a newline after each row.

    Beside other images, it is only padded to a square.
    """
    from transformers.image_processing_utils import select_best_resolution
    from transformers.models.llava_onevision.modeling_llava_onevision import unpad_image

    vision = picture.config.vision_config
    side = vision.image_size // vision.patch_size

    def edges(tiles: int, covered: float) -> np.ndarray:
        """Of the tokens along a canvas, whose middle share `covered` is the picture. Tiles have unused pixels."""
        tile, within = np.divmod(np.arange(tiles * side + 1), side)
        on_canvas = (tile + within * vision.patch_size / vision.image_size) / tiles
        return (on_canvas - (1 - covered) / 2) / covered

    if len(picture.images.pictures) > 1:
        longest = max(picture.width, picture.height)
        return np.concatenate([_between(edges(1, picture.width / longest), edges(1, picture.height / longest)), NO_BOX])
    size = picture.height, picture.width
    height, width = select_best_resolution(size, picture.config.image_grid_pinpoints)
    scale = min(width / picture.width, height / picture.height)
    xs = edges(width // vision.image_size, scale * picture.width / width)
    ys = edges(height // vision.image_size, scale * picture.height / height)
    _, rows, columns = unpad_image(np.empty((0, len(ys) - 1, len(xs) - 1)), size).shape
    most_tiles = int(picture.config.vision_aspect_ratio.removeprefix("anyres_max_"))
    excess = math.sqrt(rows * columns / (most_tiles * side**2))

    def kept(all_edges: np.ndarray, count: int) -> np.ndarray:
        """A grid that is too large is resampled."""
        start = (len(all_edges) - 1 - count) / 2
        places = np.linspace(start, start + count, (int(count // excess) if excess > 1.1 else count) + 1)
        return np.interp(places, np.arange(len(all_edges)), all_edges)

    ys = kept(ys, rows)
    lines = np.split(_between(kept(xs, columns), ys), len(ys) - 1)
    return np.concatenate([_between(edges(1, 1), edges(1, 1)), *(np.concatenate([line, NO_BOX]) for line in lines)])


QWEN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
LAYOUTS: dict[str, Callable[[Picture], np.ndarray]] = dict.fromkeys(QWEN, _qwen) | {
    "idefics3": _idefics,
    "smolvlm": _idefics,
    "internvl": _internvl,
    "llava_onevision": _llava_onevision,
    "paligemma": lambda picture: _in_views([WHOLE], picture.tokens),
    "gemma3": _gemma3,
}
