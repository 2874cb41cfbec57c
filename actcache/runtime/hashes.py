"""One content hash for everything that is named or checked by its content."""

import hashlib
import json
from typing import Any


class RunningDigest:
    """The first 128 bits of a SHA-256, in hex."""

    def __init__(self) -> None:
        self._state = hashlib.sha256()

    def add(self, piece: bytes | memoryview) -> None:
        self._state.update(piece)

    def result(self) -> str:
        return self._state.hexdigest()[:32]


def digest(*pieces: bytes | memoryview) -> str:
    running = RunningDigest()
    for piece in pieces:
        running.add(piece)
    return running.result()


def digest_json(value: Any) -> str:
    return digest(json.dumps(value, sort_keys=True).encode())
