"""The one use of TMPDIR: a folder, large arrays, and a bounded store of bytes.

Arrays and bytes go into nameless files, which even a kill leaves nothing of.
"""

import math
import os
import shutil
import tempfile
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import IO, TYPE_CHECKING

from actcache.runtime.errors import StorageError, first_line

if TYPE_CHECKING:
    import numpy as np

PREFIX = "actcache-"
# A larger array is mapped from a file.
ARRAY_MEMORY_BYTES = 1 << 28
MOST_STORED_BYTES = 1 << 35


def no_room(error: BaseException | str) -> StorageError:
    cause = error if isinstance(error, str) else first_line(error)
    folder = tempfile.tempdir or os.environ.get("TMPDIR", "the temporary folder")
    return StorageError(f"cannot keep scratch files in {folder} ({cause}); free some space, or set TMPDIR")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    try:
        folder = tempfile.TemporaryDirectory(prefix=PREFIX)
    except OSError as error:
        raise no_room(error) from None
    with folder:
        yield Path(folder.name)


def scratch_array(shape: tuple[int, ...], dtype: str) -> "np.ndarray":
    """An empty array: in memory if it is small, and else mapped from a file."""
    import numpy as np

    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= ARRAY_MEMORY_BYTES:
        return np.empty(shape, dtype)
    if size > _free_bytes():  # A mapped file on a full disk kills the process.
        raise no_room(f"{size:,} bytes are needed")
    with tempfile.TemporaryFile(prefix=PREFIX) as file:
        return np.memmap(file, dtype, "w+", shape=shape)


class ByteStore:
    """Values that are dear to make again. The first stay in memory, and the rest share a file that is used as a ring.

    So a value may be forgotten, and the store never fills the disk. fsspec's file caches have no such bound, and
    leave named files behind.
    """

    def __init__(self, memory_bytes: int = 0, file_bytes: int | None = None) -> None:
        """By default the file gets this process's share of a quarter of the free space, up to 32 GiB."""
        if file_bytes is None:
            processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            file_bytes = min(MOST_STORED_BYTES, _free_bytes() // (4 * processes))
        self._memory: dict[Hashable, bytes] = {}
        self._memory_left = memory_bytes
        self._file: IO[bytes] | None = None
        self._capacity = file_bytes
        self._end = 0
        self._places: OrderedDict[Hashable, tuple[int, int]] = OrderedDict()
        """Offset and size, oldest first. An offset counts every byte ever written, and wraps around in the file."""
        self._lock = Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._memory or key in self._places

    def __del__(self) -> None:
        if file := getattr(self, "_file", None):
            file.close()

    def get(self, key: Hashable) -> bytes | None:
        with self._lock:
            if self._file is None or key not in self._places:
                return self._memory.get(key)
            offset, size = self._places[key]
            self._file.seek(offset % self._capacity)
            return self._file.read(size)

    def put(self, key: Hashable, content: bytes) -> None:
        with self._lock:
            if key in self:
                return
            if len(content) <= self._memory_left:
                self._memory[key] = content
                self._memory_left -= len(content)
            elif len(content) <= self._capacity:
                self._append(key, content)

    def _append(self, key: Hashable, content: bytes) -> None:
        if self._end % self._capacity + len(content) > self._capacity:
            self._end += -self._end % self._capacity
        offset = self._end
        self._end += len(content)
        while self._places and next(iter(self._places.values()))[0] < self._end - self._capacity:
            self._places.popitem(last=False)
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix=PREFIX, buffering=0)  # noqa: SIM115
            self._file.seek(offset % self._capacity)
            written = self._file.write(content)
        except OSError:  # The disk has filled meanwhile, and the value will be made again.
            return
        if written == len(content):
            self._places[key] = offset, len(content)


def _free_bytes() -> int:
    try:
        return shutil.disk_usage(tempfile.gettempdir()).free
    except OSError as error:
        raise no_room(error) from None
