"""One content hash for everything that is named or checked by its content."""

import hashlib
import json
from typing import Any


def digest(*pieces: bytes | memoryview) -> str:
    """The first 128 bits of the SHA-256 of the pieces, in hex."""
    state = hashlib.sha256()
    for piece in pieces:
        state.update(piece)
    return state.hexdigest()[:32]


def digest_json(value: Any) -> str:
    return digest(json.dumps(value, sort_keys=True).encode())
