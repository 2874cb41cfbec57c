"""Some rows of a cache, in some order: what actcache's own fits and evaluations need of them."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actcache.runtime.errors import ActcacheError
from actcache.runtime.progress import notify
from actcache.runtime.scratch import scratch_array
from actcache.runtime.stages import StageSpec, choose_stage, choose_stages, format_stages
from actcache.runtime.threads import map_ahead
from actcache.store.chunks import STORED_AS
from actcache.store.contents import ChunkRead, Contents, parse_records

if TYPE_CHECKING:
    from torch import Tensor


class View:
    def __init__(self, contents: Contents, rows: np.ndarray | None = None) -> None:
        self.contents = contents
        self.header = contents.header
        self.folder = contents.folder
        self._view = rows

    def __len__(self) -> int:
        return self.contents.rows if self._view is None else len(self._view)

    @cached_property
    def rows(self) -> np.ndarray:
        """Where this view's rows stand in the whole cache."""
        return np.arange(len(self)) if self._view is None else self._view

    @property
    def holds_passages(self) -> bool:
        return bool(self.header.settings.get("passages"))

    @property
    def example_of_row(self) -> np.ndarray:
        """For each row, its example's number in the whole cache."""
        return self.contents.example_of_row[self.rows]

    @property
    def example_numbers(self) -> np.ndarray:
        """In the order of their first rows here. An example comes again each time that one of its rows is repeated."""
        return self._example_listing[0]

    @property
    def example_places(self) -> np.ndarray:
        """For each row, its example's place in `example_numbers`."""
        return self._example_listing[1]

    @property
    def prefixes(self) -> np.ndarray:
        """For each row, a digest of all that decides its state."""
        return self.contents.prefixes[self.rows]

    def records(self) -> Iterator[dict[str, Any]]:
        """For each row, its example's own columns."""
        return parse_records(self.contents.examples["columns"].take(self.example_of_row))

    def in_groups(self, groups: list[str]) -> np.ndarray:
        """For each row, whether its example is in one of the groups."""
        inside = pc.is_in(self.contents.examples["group"], pa.array(groups, pa.string())).to_numpy()
        return inside[self.example_of_row]

    def read(self, site: str, layer: int, *, spill: bool = False) -> "Tensor":
        """Every row's values. With `spill`, they are mapped from a scratch file if they are many."""
        from actcache.store.tensors import to_tensor

        layer = self.choose_layer(site, layer)
        shape = len(self), *self.header.shape_of(site)
        out = (scratch_array if spill else np.empty)(shape, STORED_AS[self.header.dtype])

        def fetch(chunk: ChunkRead) -> None:
            out[chunk.places] = chunk.read(site, layer)

        for _ in map_ahead(fetch, self.contents.chunk_reads(self.rows), self.folder.readers):
            pass
        return to_tensor(out)

    def blocks(self, size: int) -> list[np.ndarray]:
        """This view's rows, for `take`, in blocks of at most `size` that each touch few chunks."""
        order = np.concatenate([self.rows[:0], *(chunk.places for chunk in self.contents.chunk_reads(self.rows))])
        return [order[start : start + size] for start in range(0, len(order), size)]

    def choose_stage(self, stage: int) -> int:
        return choose_stage(stage, self.header.stages, str(self.folder), self.header.model.layers)

    def choose_stages(self, stages: StageSpec) -> list[int]:
        return choose_stages(stages, self.header.stages, str(self.folder), self.header.model.layers)

    def choose_layer(self, site: str, layer: int) -> int:
        """Counted from 0. For a site within a layer, -1 is the last layer."""
        if site == "stage":
            return self.choose_stage(layer)
        if site not in self.header.sites:
            stored = ", ".join(["stage", *self.header.sites])
            raise ActcacheError(f"{self.folder} has no site {site!r}, only {stored}; extract others with --sites")
        count = self.header.model.layers
        number = layer + count if -count <= layer < 0 else layer
        if number not in (layers := self.header.layers_of(site)):
            raise ActcacheError(f"{site} {layer} does not exist: {self.folder} has layers {format_stages(layers)}")
        return number

    def mention_if_unfinished(self) -> None:
        if missing := self.contents.missing:
            total = missing + len(self.contents.examples)
            notify(f"{self.folder} is unfinished: {missing:,} of its {total:,} examples are not extracted yet")

    @cached_property
    def _example_listing(self) -> tuple[np.ndarray, np.ndarray]:
        examples = self.example_of_row
        if (np.diff(self.rows) > 0).all():
            begins = np.diff(examples, prepend=-1) > 0
            return examples[begins], begins.cumsum() - 1
        order = np.argsort(self.rows, kind="stable")
        ranked = self.rows[order]
        repeats = np.empty(len(self), np.int64)
        repeats[order] = np.arange(len(self)) - np.searchsorted(ranked, ranked)
        comings = repeats * len(self.contents.examples) + examples
        _, firsts, which = np.unique(comings, return_index=True, return_inverse=True)
        return examples[np.sort(firsts)], firsts.argsort().argsort()[which]
