"""The images of records that are written to a new file: paths are kept right, and embedded images get files."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from actcache.data.fields import IMAGES, as_list
from actcache.data.images import ImageFinder, identify, looks_like_image
from actcache.data.marks import NUMBERED_COLUMN
from actcache.runtime.outputs import OutputFile, not_ours


class ImageCopier:
    def __init__(
        self, output: OutputFile, image_root: str | os.PathLike[str] | None = None, fetch_urls: bool = False
    ) -> None:
        """Embedded images go into a folder beside `output`. The other arguments are those of an `ImageFinder`."""
        self.folder = output.folder
        self.images = f"{Path(output.name).stem}-images"
        self.finder = ImageFinder(Path(), image_root, fetch_urls)

    def rebased(self, fields: Mapping[str, Any], base: Path) -> dict[str, Any]:
        """The fields, with every image as a path from the output's folder. `base` is what they were relative to."""
        rebased = dict(fields)
        for name, value in fields.items():
            if name in IMAGES or NUMBERED_COLUMN.fullmatch(name.lower()) or self._is_other_image(value, base):
                paths = [self._path(image, base) for image in as_list(value)]
                rebased[name] = paths if name == "images" or len(paths) > 1 else next(iter(paths), None)
        return rebased

    def _is_other_image(self, value: Any, base: Path) -> bool:
        """Under another name, a text is taken for an image only if there is such a file."""
        if isinstance(value, list | tuple) or not looks_like_image(value):
            return False
        return not isinstance(value, str) or os.path.isfile(base / value)  # noqa: PTH113

    def _path(self, value: Any, base: Path) -> str:
        found = self.finder.content_or_path(value, base)
        if isinstance(found, Path):
            return Path(os.path.relpath(found.resolve(), Path(self.folder.path).resolve())).as_posix()
        digest = identify(found, "the embedded image")
        with Image.open(io.BytesIO(found)) as image:
            name = f"{self.images}/{digest}.{str(image.format).lower()}"
        there = self.folder.read(name) if self.folder.has(name) else b""
        if there and there != found:
            raise not_ours(self.folder / name)
        if not there:
            self.folder.write(name, found, durable=False)
        return name
