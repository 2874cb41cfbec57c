"""The bytes of a Zarr chunk: little-endian values, compressed on request, then a crc32c.

Zarr describes the array, and the codecs are applied here: its own pipeline copies each chunk several times,
on cores that the model needs. The imports are late because `info` touches no chunk.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

# Zarr has no bfloat16, so its bits are stored as integers.
STORED_AS = {"bfloat16": "<u2", "float32": "<f4"}
NAN = {"bfloat16": 0x7FC0, "float32": math.nan}
BLOSC: dict[str, Any] = {"cname": "zstd", "clevel": 1}


@lru_cache(256)
def array_metadata(shape: tuple[int, int, int], chunk_rows: int, dtype: str, compress: bool) -> bytes:
    import zarr
    from zarr.codecs import BloscCodec, Crc32cCodec

    store: dict[str, Any] = {}
    zarr.create_array(
        store,
        shape=shape,
        chunks=(1, chunk_rows, shape[2]),
        dtype=STORED_AS[dtype],
        fill_value=NAN[dtype],
        compressors=[BloscCodec(**BLOSC), Crc32cCodec()] if compress else [Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "."},
        dimension_names=("stage", "row", "feature"),
    )
    return store["zarr.json"].to_bytes()


def assemble(pieces: list[np.ndarray], shape: tuple[int, int], dtype: str) -> Iterator[np.ndarray]:
    """The pieces' rows as whole chunks, the last padded with zeros."""
    padding = np.zeros((-sum(map(len, pieces)) % shape[0], shape[1]), STORED_AS[dtype])
    # NumPy would cast floats to the integers of the bfloat16 encoding by value.
    return iter(np.concatenate([*pieces, padding], dtype=padding.dtype, casting="no").reshape(-1, *shape))


def finite(values: np.ndarray) -> bool:
    """Read as integers, the infinities and NaNs are the largest values of each sign."""
    size = values.itemsize
    shift = 8 * (size - 2)
    return bool(values.view(f"<i{size}").max() < 0x7F80 << shift and values.view(f"<u{size}").max() < 0xFF80 << shift)


def encode(chunk: np.ndarray, compress: bool) -> memoryview:
    import numcodecs

    values = numcodecs.Blosc(**BLOSC).encode(chunk) if compress else chunk
    return memoryview(numcodecs.CRC32C(location="end").encode(values))


def decode(content: bytes, shape: tuple[int, int], dtype: str, compressed: bool) -> np.ndarray:
    """Raises RuntimeError or ValueError if the bytes are damaged, or would not decompress to this shape."""
    import numcodecs

    values = numcodecs.CRC32C(location="end").decode(content)
    if compressed:
        if int.from_bytes(content[4:8], "little") != math.prod(shape) * np.dtype(STORED_AS[dtype]).itemsize:
            raise ValueError("Blosc's header declares another size")
        values = numcodecs.Blosc().decode(values)
    return np.frombuffer(values, STORED_AS[dtype]).reshape(shape)
