"""The bytes of a Zarr chunk: little-endian values, compressed on request, then a crc32c.

Zarr describes the array, and the codecs are applied here: its own pipeline copies each chunk several times,
on cores that the model needs. The imports are late because `info` touches no chunk.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

# Zarr has no bfloat16, so its bits are stored as integers.
STORED_AS = {"bfloat16": "<u2", "float16": "<f2", "float32": "<f4", "int8": "i1"}
# What Zarr's own reader gives for a missing chunk. No stored value is this.
FILL = {"bfloat16": 0x7FC0, "float16": math.nan, "float32": math.nan, "int8": -128}
CHECKSUM_BYTES = 4
BLOSC: dict[str, Any] = {"cname": "zstd", "clevel": 1}


@lru_cache(256)
def array_metadata(
    shape: tuple[int, int, int], chunk_rows: int, dtype: str, compress: bool, layers: tuple[int, ...]
) -> bytes:
    import zarr
    from zarr.codecs import BloscCodec, Crc32cCodec

    store: dict[str, Any] = {}
    zarr.create_array(
        store,
        shape=shape,
        chunks=(1, chunk_rows, shape[2]),
        dtype=STORED_AS[dtype],
        fill_value=FILL[dtype],
        compressors=[BloscCodec(**BLOSC), Crc32cCodec()] if compress else [Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "."},
        dimension_names=("layer", "node", "feature"),
        attributes={"layers": list(layers)},
    )
    return store["zarr.json"].to_bytes()


class Chunk:
    """A buffer for one chunk and its checksum. It serves a layer's chunks in turn, since fresh memory is slow."""

    def __init__(self, shape: tuple[int, int], dtype: str) -> None:
        size = math.prod(shape) * np.dtype(STORED_AS[dtype]).itemsize
        self._bytes = np.empty(size + CHECKSUM_BYTES, np.uint8)
        self._values = self._bytes[:size].view(STORED_AS[dtype]).reshape(shape)

    def fill(self, pieces: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        """Take some rows of each array, in order, and pad the rest with zeros."""
        filled = 0
        for values, rows in pieces:
            if values.dtype != self._values.dtype:  # NumPy would cast floats to bfloat16's integers by value.
                raise TypeError(f"a chunk of {self._values.dtype} cannot take {values.dtype}")
            # Under the default mode, NumPy goes through a buffer of its own.
            np.take(values, rows, axis=0, out=self._values[filled : filled + len(rows)], mode="clip")
            filled += len(rows)
        self._values[filled:] = 0

    def encoded(self, compress: bool) -> memoryview:
        import numcodecs

        codec = numcodecs.CRC32C(location="end")
        if compress:
            return memoryview(codec.encode(numcodecs.Blosc(**BLOSC).encode(self._values)))
        checksum = codec.checksum(self._bytes[:-CHECKSUM_BYTES])
        self._bytes[-CHECKSUM_BYTES:].view("<u4")[0] = checksum
        return self._bytes.data


def decode(content: bytes, shape: tuple[int, int], dtype: str, compressed: bool) -> np.ndarray:
    """Raises RuntimeError or ValueError if the bytes are damaged, or would not decompress to this shape."""
    import numcodecs

    values = numcodecs.CRC32C(location="end").decode(content)
    if compressed:
        if int.from_bytes(content[4:8], "little") != math.prod(shape) * np.dtype(STORED_AS[dtype]).itemsize:
            raise ValueError("Blosc's header declares another size")
        values = numcodecs.Blosc().decode(values)
    return np.frombuffer(values, STORED_AS[dtype]).reshape(shape)
