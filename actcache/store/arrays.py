"""The Zarr arrays of a part. Each is [layer, node, feature], and a chunk is one layer of about 2,048 nodes.

stage  attention  mlp  head     one for each kind of site that is stored
SITE.scales  final              with int8: what decodes a site, and the final stage, which stays as computed
states                          format 1's only array, which has a node for every row
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from actcache.runtime.folders import Folder
from actcache.store import chunks
from actcache.store.header import GROUP_FILE, Header

CHUNK_ROWS = 2048
Pieces = Sequence[tuple[np.ndarray, np.ndarray]]
"""Arrays [nodes, width], each with the rows to take from it, in order."""


class Array(NamedTuple):
    name: str
    site: str
    layers: list[int]
    nodes: int
    chunk_rows: int
    width: int
    dtype: str

    @property
    def metadata_file(self) -> str:
        return f"{self.name}/{GROUP_FILE}"

    @property
    def chunk_count(self) -> int:
        """Of one layer."""
        return -(-self.nodes // self.chunk_rows)

    @property
    def scales(self) -> "Array":
        """For an array of int8. A layer has one row: the channels' centres, their spreads, and the nodes' scales."""
        width = 2 * self.width + self.nodes
        return self._replace(name=f"{self.name}.scales", nodes=1, chunk_rows=1, width=width, dtype="float32")

    def chunk_file(self, layer: int, number: int) -> str:
        return f"{self.name}/c.{self.layers.index(layer)}.{number}.0"

    def metadata(self, compress: bool) -> bytes:
        shape = len(self.layers), self.nodes, self.width
        return chunks.array_metadata(shape, self.chunk_rows, self.dtype, compress, tuple(self.layers))


def equal_chunks(nodes: int) -> int:
    """The rows of a chunk. Equal chunks waste no padding."""
    return math.ceil(nodes / max(1, round(nodes / CHUNK_ROWS)))


def site_arrays(header: Header, nodes: int, chunk_rows: int) -> list[Array]:
    """Those that hold a part's values, each layer of each site once."""
    sizes = nodes, chunk_rows
    if header.version == 1:
        return [Array("states", "stage", header.stages, *sizes, header.model.width, header.dtype)]
    dtype = "int8" if header.store == "int8" else header.dtype
    arrays = [
        Array(site, site, header.layers_of(site), *sizes, math.prod(header.shape_of(site)), dtype)
        for site in ("stage", *header.sites)
    ]
    # Every lens is scored against the final stage.
    if dtype == "int8" and header.stages[-1] == header.model.layers:
        final = arrays[0]._replace(name="final", layers=header.stages[-1:], dtype=header.dtype)
        arrays[:1] = [arrays[0]._replace(layers=header.stages[:-1]), final]
    return [array for array in arrays if array.layers]


def with_scales(arrays: Iterable[Array]) -> list[Array]:
    return [each for array in arrays for each in ([array, array.scales] if array.dtype == "int8" else [array])]


def chunks_of(arrays: Iterable[Array]) -> Iterator[tuple[Array, int, int]]:
    """Each chunk's array, layer and number."""
    for array in with_scales(arrays):
        for layer in array.layers:
            yield from ((array, layer, number) for number in range(array.chunk_count))


def write_layer(folder: Folder, array: Array, layer: int, pieces: Pieces, compress: bool) -> None:
    """`pieces` have the values as the model computed them."""
    if array.dtype == "int8":
        from actcache.store.int8 import quantise

        codes, scales = quantise(np.concatenate([values[rows] for values, rows in pieces]))
        write_layer(folder, array.scales, layer, [(scales[None], np.arange(1))], compress)
        pieces = [(codes, np.arange(len(codes)))]
    chunk = chunks.Chunk((array.chunk_rows, array.width), array.dtype)
    for number, sources in enumerate(_by_chunk(pieces, array.chunk_rows)):
        chunk.fill(sources)
        folder.write(array.chunk_file(layer, number), chunk.encoded(compress), durable=False)


def _by_chunk(pieces: Pieces, chunk_rows: int) -> Iterator[Pieces]:
    sources = []
    room = chunk_rows
    for values, rows in pieces:
        while len(rows):
            sources.append((values, rows[:room]))
            rows = rows[room:]
            room -= len(sources[-1][1])
            if not room:
                yield sources
                sources = []
                room = chunk_rows
    if sources:
        yield sources
