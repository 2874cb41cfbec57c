"""Where a record's image is: in a file, in the record's own text, in its dataset's repository, or at a URL."""

import base64
import binascii
import re
from pathlib import Path
from urllib.parse import unquote

import fsspec

from actcache.data.files import open_file, zip_of
from actcache.runtime.errors import ActcacheError, first_line

HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
# A data URI, or the base64 of how a JPEG, PNG, GIF, WebP or BMP begins.
INLINE = re.compile(r"data:image/[\w.+-]+;base64,|(?=(?:/9j/|iVBORw0KGgo|R0lGOD|UklGR|Qk[0-3])[A-Za-z0-9+/\s]{40})")
# `datasets` names a file within an archive as "zip://NAME::ARCHIVE".
WITHIN_ARCHIVE = re.compile(r"(?:(?:zip|tar)://[^:]*::)*")
MOST_BYTES = 1 << 28


def is_inline(value: object) -> bool:
    return isinstance(value, str) and bool(INLINE.match(value))


def locate(value: str | Path, base: Path, fetch_urls: bool) -> Path | bytes:
    """The image's file, or else its content. `base` is the folder, zip or Hub id that a path is relative to."""
    name = str(value)
    if opening := INLINE.match(name):
        try:
            return base64.b64decode("".join(name[opening.end() :].split()), validate=True)
        except (binascii.Error, ValueError) as error:
            raise ActcacheError(f"its image is not valid base64: {first_line(error)}") from None
    if name.startswith("file://"):
        name = unquote(name.removeprefix("file://"))
    if "://" in name:
        outermost = WITHIN_ARCHIVE.sub("", name, count=1)
        is_own = "::" not in outermost and outermost.startswith((f"hf://datasets/{base}/", f"hf://datasets/{base}@"))
        if not (fetch_urls or is_own or "://" not in outermost):
            raise ActcacheError(
                f"its image is at {_shown(name)}, and nothing is fetched unasked; give `extract` or `data variants` "
                "the option --fetch-urls"
            )
        return _fetch(name)
    path = base / Path(name).expanduser()
    if not (Path(name).is_absolute() or zip_of(path) or base.exists()) and HUB_ID.fullmatch(base.as_posix()):
        return _fetch(f"hf://datasets/{path.as_posix()}")
    return path


def read_bytes(path: Path) -> bytes:
    with open_file(path) as file:
        return _bounded(file.read(MOST_BYTES + 1) if zip_of(path) else file.read(), str(path))


def _fetch(url: str) -> bytes:
    try:
        with fsspec.open(url, "rb", expand=False) as file:
            content = file.read(MOST_BYTES + 1)
    except Exception as error:  # Each protocol's client has errors of its own, and they quote the whole URL.
        raise ActcacheError(f"cannot fetch the image {_shown(url)} ({type(error).__name__})") from None
    return _bounded(content, _shown(url))


def _bounded(content: bytes, name: str) -> bytes:
    if len(content) > MOST_BYTES:
        raise ActcacheError(f"the image {name} has over {MOST_BYTES:,} bytes")
    return content


def _shown(url: str) -> str:
    """Without a password or a signature."""
    return re.sub(r"(?<=://)[^/@]*@|\?.*", "", url)
