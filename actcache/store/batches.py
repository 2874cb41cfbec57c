"""A shuffled pass over one layer of a site: chunks in random order, their rows mixed in a buffer of fixed size."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from actcache.runtime.errors import ActcacheError, require_positive
from actcache.runtime.threads import map_ahead
from actcache.store.chunks import STORED_AS
from actcache.store.contents import ChunkRead, Contents
from actcache.store.tensors import to_tensor

BUFFER_BYTES = 1 << 27
Rows = tuple[torch.Tensor, torch.Tensor]
"""The numbers of some rows of a view, and their states."""


class Batches(IterableDataset[Rows]):
    """Every row once. The workers of a `DataLoader(batches, batch_size=None)` share the chunks out."""

    def __init__(self, contents: Contents, rows: np.ndarray, site: str, layer: int, size: int, seed: int) -> None:
        require_positive(size=size)
        self.contents = contents
        self.rows = rows
        self.site = site
        self.layer = layer
        self.size = size
        self.seed = seed
        self._shape = contents.header.shape_of(site)
        self._dtype = np.dtype(STORED_AS[contents.header.dtype])

    def __iter__(self) -> Iterator[Rows]:
        spare: Rows | None = None
        for rows, states in map_ahead(self._fill, enumerate(self._buffers()), ahead=2):
            start = 0
            if spare:  # The last buffer's remainder opens this one's first batch.
                start = self.size - len(spare[0])
                spare = torch.cat([spare[0], rows[:start]]), torch.cat([spare[1], states[:start]])
                if len(spare[0]) < self.size:
                    continue
                yield spare
            end = len(rows) - (len(rows) - start) % self.size
            for first in range(start, end, self.size):
                yield rows[first : first + self.size], states[first : first + self.size]
            spare = (rows[end:], states[end:]) if end < len(rows) else None
        if spare:
            yield spare

    def _buffers(self) -> Iterator[list[ChunkRead]]:
        chunks = list(self.contents.chunk_reads(self.rows))
        order = np.random.default_rng(self.seed).permutation(len(chunks))
        if worker := get_worker_info():
            order = order[worker.id :: worker.num_workers]
        total = sum(len(chunks[index].places) for index in order) * math.prod(self._shape) * self._dtype.itemsize
        for share in np.array_split(order, max(1, -(-total // BUFFER_BYTES))):
            if len(share):
                yield [chunks[index] for index in share]

    def _fill(self, numbered: tuple[int, list[ChunkRead]]) -> Rows:
        number, chunks = numbered
        counts = np.cumsum([len(chunk.places) for chunk in chunks])
        rows = np.empty(counts[-1], np.int64)
        states = np.empty((len(rows), *self._shape), self._dtype)
        slots = np.random.default_rng([self.seed, number + 1]).permutation(len(rows))
        for chunk, share in zip(chunks, np.split(slots, counts[:-1]), strict=True):
            rows[share] = chunk.places
            states[share] = chunk.read(self.site, self.layer)
        return torch.from_numpy(rows), to_tensor(states)


class Stream(Iterator[torch.Tensor]):
    """Shuffled passes without end, as bare float32 batches of one size."""

    def __init__(self, contents: Contents, rows: np.ndarray, site: str, layer: int, size: int, seed: int) -> None:
        require_positive(size=size)
        if not len(rows):
            raise ActcacheError(f"this view of {contents.folder} has no rows to stream")
        self._shape = size, *contents.header.shape_of(site)
        seeds = np.random.default_rng(seed)
        passes = (Batches(contents, rows, site, layer, size, int(seeds.integers(1 << 62))) for _ in itertools.count())
        self._states = (states for _, states in itertools.chain.from_iterable(passes))
        self._spare = torch.empty(0)

    def __next__(self) -> torch.Tensor:
        batch = torch.empty(self._shape, dtype=torch.float32)
        filled = 0
        while filled < len(batch):
            states = self._spare if len(self._spare) else next(self._states)
            taken = states[: len(batch) - filled]
            self._spare = states[len(taken) :]
            batch[filled : filled + len(taken)] = taken
            filled += len(taken)
        return batch
