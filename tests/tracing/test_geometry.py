"""A token's box is where the pixels are that move it.

A tower's attention lets every token know of its whole view. So these towers have their attention switched off, and then
a change of some pixels moves just the tokens that come from there.
"""

import numpy as np
import pytest
import torch
from PIL import Image

import actcache
from actcache import ActcacheError
from actcache.store.selection import boxes_of
from actcache.tracing import geometry
from actcache.tracing.anatomy import find_tower
from tests.families import VISION_FAMILIES

PAN_AND_SCAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 16,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
CASES = [
    *((family, {}) for family in [*VISION_FAMILIES, "qwen3_5_vl"]),
    ("idefics3", {"do_image_splitting": False}),
    ("internvl", {"crop_to_patches": False}),
    ("gemma3", PAN_AND_SCAN),
]
REGIONS = [(0.03, 0.04, 0.1, 0.1), (0.9, 0.05, 0.97, 0.1), (0.56, 0.88, 0.62, 0.96), (0.3, 0.56, 0.36, 0.62)]
# Of the picture, for what resizing smears.
BLUR = 0.11


def picture(path, size, region=None):
    """Saved on its side, with the EXIF tag that turns it upright."""
    pixels = np.random.default_rng(0).integers(0, 100, (*size[::-1], 3), np.uint8)
    if region:
        x0, y0, x1, y1 = np.round(np.tile(size, 2) * region).astype(int)
        pixels[y0:y1, x0:x1] = 255
    tags = Image.Exif()
    tags[0x0112] = 6
    Image.fromarray(pixels).transpose(Image.Transpose.ROTATE_90).save(path, exif=tags)
    return path


def blinkered(folder, settings):
    model = actcache.load_model(folder, processor=settings)
    for name, weight in model.module.get_submodule(find_tower(model.module)).named_parameters():
        if any(part in name for part in ("attn.proj.weight", "out_proj.weight", "projection_layer.weight")):
            weight.zero_()
    return model


def overlap(boxes, region, margin=0.0):
    return ((boxes[:, :2] < np.add(region[2:], margin)) & (boxes[:, 2:] > np.subtract(region[:2], margin))).all(1)


def assert_boxes_hold(model, size, folder, other=None):
    paths = [picture(folder / f"{n}.png", size, region) for n, region in enumerate([None, *REGIONS])]
    cache = model.capture(
        [{"images": [*([other] if other else []), path], "prompt": "?"} for path in paths], positions="all"
    )
    views = [cache.select(example_id=str(n), image=int(bool(other))) for n in range(len(paths))]
    boxes = boxes_of(views[0].tokens["box"])
    assert overlap(boxes, (0, 0, 1, 1)).sum() >= 4
    for view, region in zip(views[1:], REGIONS, strict=True):
        moved = ((view.states(0) - views[0].states(0)).norm(dim=1) > 1e-4).numpy() & ~np.isnan(boxes[:, 0])
        assert moved[overlap(boxes, region, -0.02)].all()
        assert moved.any() and not moved[~overlap(boxes, region, BLUR)].any()
    return views[0]


@pytest.mark.parametrize("size", [(300, 120), (130, 200)])
@pytest.mark.parametrize(("family", "settings"), CASES)
def test_the_tokens_that_move_are_those_of_the_region(family, settings, size, tiny, tmp_path):
    view = assert_boxes_hold(blinkered(tiny(family), settings), size, tmp_path)
    assert bool(view.tokens["box"].null_count) == (family == "llava_onevision")
    assert (len(view) > 4) or settings in ({}, {"do_image_splitting": False}, {"crop_to_patches": False})


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_second_image(family, tiny, images, tmp_path):
    assert_boxes_hold(blinkered(tiny(family), {}), (200, 150), tmp_path, other=images[3])


def test_llavas_grid_when_it_is_resampled(tiny, tmp_path, monkeypatch):
    model = blinkered(tiny("llava_onevision"), {})
    whole = len(assert_boxes_hold(model, (300, 150), tmp_path))
    for config in (model.module.config, model.checkpoint.config, model.checkpoint.encoder.processor):
        monkeypatch.setattr(config, "vision_aspect_ratio", "anyres_max_1")
    assert len(assert_boxes_hold(model, (300, 150), tmp_path)) < whole


def test_positions_and_select_by_box(loaded, images):
    model, record = loaded("paligemma2"), {"image": images[2], "prompt": "?"}
    with model.trace([record, record | {"prompt": "Why?"}]):
        left = model.positions(box=(0, 0, 0.5, 1)).save()
    expected = [0, 1, 4, 5, 8, 9, 12, 13]
    assert [row.nonzero()[:, 0].tolist() for row in left] == [[3 + n for n in expected], expected]
    cache = model.capture(record, positions="all")
    assert cache.select(box=(0, 0, 0.5, 1)).tokens["position"].to_pylist() == expected
    assert len(cache.select(box=None)) == len(cache) - 16 == len(cache.select(image=images[2])) - 16
    with pytest.raises(ActcacheError, match="fractions of the image"):
        cache.select(box=(0, 0, 50, 100))


def test_an_unlisted_family_gets_no_boxes(loaded, images, monkeypatch):
    monkeypatch.delitem(geometry.LAYOUTS, "idefics3")
    model, record = loaded("idefics3"), {"image": images[2], "prompt": "?"}
    tokens = model.capture(record, positions="all").select(role="image").tokens
    assert tokens["box"].null_count == len(tokens) and not tokens["image"].null_count
    with pytest.raises(ActcacheError, match="no token here has a box"), model.trace(record):
        model.positions(box=torch.tensor([0, 0, 1, 1]))


def test_a_region_of_two_different_grids_is_not_patched(loaded, tmp_path):
    wide, tall = (picture(tmp_path / f"{size[0]}.png", size) for size in ((100, 40), (40, 100)))
    pair = {
        "recipient": {"prompt": "?", "image": wide},
        "donor": {"prompt": "?", "image": tall},
        "answer_ids": [70, 71],
    }
    cells = actcache.patching.sweep(loaded("idefics3"), pair, sites="stage", positions="last,top-left").cells
    assert set(cells["where"].to_pylist()) == {"last"}
