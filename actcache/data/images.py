"""Images as people have them, turned into the upright 8-bit RGB that a viewer would show."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from actcache.data.files import zip_of
from actcache.data.locations import is_inline, locate, read_bytes
from actcache.runtime.errors import ActcacheError, first_line
from actcache.runtime.hashes import digest
from actcache.runtime.scratch import no_room

THUMBNAIL_EDGE = 256
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif")


class ImageFile(NamedTuple):
    path: str
    digest: str


class ImageFinder:
    """Resolves a record's image to a file, named by its content. Embedded images get a file in `scratch`."""

    def __init__(self, scratch: Path, root: str | os.PathLike[str] | None = None, fetch_urls: bool = False) -> None:
        """Paths are relative to `root`, if that is given. Without `fetch_urls`, a URL is refused."""
        self.scratch = scratch
        self.root = None if root is None else Path(root).expanduser()
        if self.root and not (self.root.exists() or zip_of(self.root)):
            raise ActcacheError(f"the --image-root {root} does not exist")
        self.fetch_urls = fetch_urls
        self._identify_file = lru_cache(1 << 14)(_identify_file)

    def content_or_path(self, value: Any, base: Path) -> Path | bytes:
        """`base` is what a path is relative to, unless there is a root."""
        if isinstance(value, Mapping):  # Hugging Face datasets embed an image as {bytes, path}.
            value = value.get("bytes") or value.get("path")
        if isinstance(value, str | Path):
            return locate(value, self.root or base, self.fetch_urls)
        if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] in ((), (3,), (4,)):
            value = Image.fromarray(value)
        if isinstance(value, Image.Image):
            with _decoding("the embedded image"):
                return _encode(to_rgb(value), "PNG", compress_level=1)
        if not isinstance(value, bytes):
            raise ActcacheError(
                f"an image must be a path, bytes, a PIL image or a uint8 array, not {type(value).__name__}"
            )
        return value

    def find(self, value: Any, base: Path = Path()) -> ImageFile:
        found = self.content_or_path(value, base)
        if isinstance(found, bytes):
            return self._spill(found, "the embedded image")
        with _decoding(f"image {found}"):
            if zip_of(found):
                return self._spill(read_bytes(found), f"image {found}")
            status = found.stat()
            return self._identify_file(found, (status.st_ino, status.st_size, status.st_ctime_ns))

    def _spill(self, value: bytes, description: str) -> ImageFile:
        name = identify(value, description)
        path = self.scratch / name
        try:
            if not path.exists():
                path.write_bytes(value)
        except OSError as error:
            raise no_room(error) from None
        return ImageFile(str(path), name)


def looks_like_image(value: Any) -> bool:
    """Whether a value is an image, the path of one, or a list that begins with either."""
    if isinstance(value, list | tuple):
        return any(map(looks_like_image, value[:1]))
    if isinstance(value, str | Path):
        return str(value).lower().endswith(IMAGE_SUFFIXES) or is_inline(value)
    if isinstance(value, bytes):
        return value.startswith((b"\x89PNG", b"\xff\xd8\xff", b"RIFF", b"GIF8"))
    if isinstance(value, np.ndarray):
        return value.dtype == np.uint8 and value.ndim > 1
    return isinstance(value, Image.Image) or (isinstance(value, Mapping) and value.keys() == {"bytes", "path"})


def load_image(file: ImageFile) -> Image.Image:
    with _decoding(f"image {file.path}"):
        content = Path(file.path).read_bytes()
        if digest(content) != file.digest:
            raise ActcacheError(f"image {file.path} has changed since its record was read")
        with Image.open(io.BytesIO(content)) as image:
            return to_rgb(image)


def pixel_digest(image: Image.Image) -> str:
    """Of a loaded image. It is the same for a file, its PIL image and any lossless copy, whose bytes all differ."""
    return digest(str(image.size).encode(), image.tobytes())


def to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # Pillow's own conversion clips these at 255, which turns them white.
        levels = np.asarray(image)
        if image.mode == "F" or levels.min() < 0 or levels.max() > 0xFFFF:
            raise ValueError("its 32-bit pixels have no standard white level; save it with 8 or 16 bits")
        image = Image.fromarray((levels / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def thumbnail(image: Image.Image) -> bytes:
    small = image.copy()
    small.thumbnail((THUMBNAIL_EDGE, THUMBNAIL_EDGE))
    return _encode(small, "JPEG", quality=85)


def _identify_file(path: Path, _version: tuple[int, ...]) -> ImageFile:
    return ImageFile(str(path), identify(path.read_bytes(), f"image {path}"))


def identify(content: bytes, name: str) -> str:
    """The content's digest, once its header has shown it to be an image."""
    with _decoding(name), Image.open(io.BytesIO(content)):
        return digest(content)


def _encode(image: Image.Image, kind: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


@contextmanager
def _decoding(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ActcacheError(
            f"{name} does not exist (paths are relative to the data file, or to --image-root)"
        ) from None
    except UnidentifiedImageError:
        raise ActcacheError(f"{name} is not an image that Pillow can read") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ActcacheError(f"cannot read {name}: {first_line(error)}") from None
