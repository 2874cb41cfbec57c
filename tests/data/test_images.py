import numpy as np
import pytest
from PIL import Image

from actcache import ActcacheError
from actcache.data.images import ImageFinder, load_image


def reloaded(image, path, **options):
    image.save(path, **options)
    return load_image(ImageFinder(path.parent).find(path))


def palette():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("image", "name", "options", "colour"),
    [
        (Image.new("L", (4, 4), 100), "a.png", {}, (100, 100, 100)),
        (Image.new("1", (4, 4), 1), "a.png", {}, (255, 255, 255)),
        (Image.new("I;16", (4, 4), 100 * 257), "a.png", {}, (100, 100, 100)),
        (Image.new("I;16B", (4, 4), 100 * 257), "a.tiff", {}, (100, 100, 100)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "a.png", {}, (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 128)), "a.png", {}, (127, 127, 127)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "a.jpg", {"quality": 100}, (255, 0, 0)),
        (palette(), "a.png", {}, (10, 200, 30)),
        (palette(), "a.png", {"transparency": 1}, (255, 255, 255)),
    ],
)
def test_images_load_as_a_viewer_shows_them(image, name, options, colour, tmp_path):
    assert reloaded(image, tmp_path / name, **options).getpixel((1, 1)) == colour


def test_exif_rotation(tmp_path):
    pixels, exif = np.arange(18, dtype=np.uint8).reshape(2, 3, 3), Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(reloaded(Image.fromarray(pixels), tmp_path / "a.png", exif=exif), np.rot90(pixels, -1))


def test_float_pixels_are_refused(tmp_path):
    with pytest.raises(ActcacheError, match="no standard white level"):
        reloaded(Image.new("F", (4, 4), 0.5), tmp_path / "a.tiff")
