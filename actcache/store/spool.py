"""Chunks from an object store, kept on the local disk, so that a job that reads one again does not fetch it again.

Parts never change and their names are unique, so nothing here goes stale. It is one nameless file, used as a ring.
"""

import os
import shutil
import tempfile
from collections import OrderedDict
from functools import cache
from threading import Lock

MOST_BYTES = 1 << 35


class Spool:
    def __init__(self, capacity: int) -> None:
        self.capacity, self._end, self._lock = capacity, 0, Lock()
        self._file = tempfile.TemporaryFile(prefix="actcache-", buffering=0)  # noqa: SIM115
        self._places: OrderedDict[str, tuple[int, int]] = OrderedDict()
        """Oldest first. An offset counts every byte that has been written, and wraps around in the file."""

    def get(self, key: str) -> bytes | None:
        with self._lock:
            if key not in self._places:
                return None
            offset, size = self._places[key]
            self._file.seek(offset % self.capacity)
            return self._file.read(size)

    def put(self, key: str, content: bytes) -> None:
        with self._lock:
            if key in self._places or len(content) > self.capacity:
                return
            if self._end % self.capacity + len(content) > self.capacity:
                self._end += -self._end % self.capacity
            offset, self._end = self._end, self._end + len(content)
            while self._places and next(iter(self._places.values()))[0] < self._end - self.capacity:
                self._places.popitem(last=False)
            self._file.seek(offset % self.capacity)
            if self._file.write(content) == len(content):
                self._places[key] = offset, len(content)


def spool() -> Spool:
    return _spool_of(os.getpid())  # A forked worker must not write into its parent's.


@cache
def _spool_of(_process: int) -> Spool:
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return Spool(max(1, min(MOST_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // (4 * sharers))))
