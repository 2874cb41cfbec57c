"""What names a fit, so that only the same fit goes on from an interrupted one's draft."""

from typing import Any

from actcache.runtime.hashes import digest, digest_json
from actcache.runtime.version import VERSION
from actcache.store.cache import Cache


def job_name(cache: Cache | None, options: Any) -> str:
    """`options` is all else, as JSON can hold it, that could change a stage's result."""
    if cache is None:
        return digest_json([VERSION, options])
    examples = digest("".join(cache.contents.examples["digest"].to_pylist()).encode(), cache.rows.tobytes())
    return digest_json([VERSION, cache.header.fingerprint, examples, options])
