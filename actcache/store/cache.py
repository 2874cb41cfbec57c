"""Read a cache. Its tables need no torch, which is imported only when states or the readout are asked for."""

import io
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.progress import notify
from actcache.runtime.stages import choose_stages, format_stages
from actcache.runtime.threads import map_ahead
from actcache.store.chunks import STORED_AS
from actcache.store.contents import ChunkRead, Contents, parse_records
from actcache.store.header import BYTES_PER_VALUE, FORMAT_VERSION, TEXT_ROLES
from actcache.store.parts import CHOICE_COLUMNS, THUMBNAILS
from actcache.store.selection import matching_rows

if TYPE_CHECKING:
    from jaxtyping import Float
    from PIL.Image import Image
    from tokenizers import Tokenizer
    from torch import Tensor

    from actcache.store.batches import Batches
    from actcache.store.readout import Readout


def open(location: "Location | Cache") -> "Cache":
    """Open the cache at a path or an fsspec URL."""
    return location if isinstance(location, Cache) else Cache(Contents(Folder.at(location)))


class Cache:
    """Residual states, one row per stored token, in the order of the data file; or a view of some rows."""

    def __init__(self, contents: Contents, rows: np.ndarray | None = None) -> None:
        self.contents, self.header, self.folder = contents, contents.header, contents.folder
        self._view = rows

    def __len__(self) -> int:
        return self.contents.rows if self._view is None else len(self._view)

    def __repr__(self) -> str:
        stages = format_stages(self.stages)
        return f"<Cache {self.folder}: {len(self):,} tokens of {self.header.model.name}, stages {stages}>"

    @cached_property
    def rows(self) -> np.ndarray:
        """Where this view's rows stand in the whole cache."""
        return np.arange(len(self)) if self._view is None else self._view

    @property
    def stages(self) -> list[int]:
        return list(self.header.stages)

    @property
    def final_stage(self) -> int:
        return self.header.model.layers

    @cached_property
    def tokens(self) -> pa.Table:
        """A row per state: example_id, position, token_id, role, last, causal, next_token_id, trainable."""
        return self.contents.tokens.take(self.rows)

    @cached_property
    def examples(self) -> pa.Table:
        """A row per example that has a state here: example_id, group and the dataset's own columns."""
        return self.contents.columns.take(self._examples)

    @property
    def choices(self) -> pa.Table:
        """Beside `examples`: the correct index and the labels' token ids, null unless it is multiple-choice."""
        return self.contents.examples.select(["example_id", *CHOICE_COLUMNS]).take(self._examples)

    def records(self) -> Iterator[dict[str, Any]]:
        """For each row, its example's own columns."""
        return parse_records(self.contents.examples["columns"].take(self.contents.example_of_row[self.rows]))

    @property
    def holds_passages(self) -> bool:
        return bool(self.header.settings.get("passages"))

    @property
    def groups(self) -> list[str]:
        return pc.unique(self.contents.examples["group"].take(self._examples)).to_pylist()

    @property
    def example_groups(self) -> list[str]:
        return self.contents.examples["group"].take(self._examples).to_pylist()

    @property
    def skipped(self) -> list[str]:
        """Each record that `--skip-bad` left out, with its place and cause."""
        return self.contents.manifest.records["error"].drop_null().to_pylist()

    @property
    def causal(self) -> bool:
        """Whether no text position here could attend to a later token."""
        is_text = pc.is_in(self._attention["role"], pa.array(TEXT_ROLES))
        return pc.all(self._attention["causal"].filter(is_text), min_count=0).as_py()

    @property
    def readout(self) -> "Readout":
        """Call it on states to get logits, as the model would give them."""
        return self.contents.readout

    @property
    def tokenizer(self) -> "Tokenizer":
        return self.contents.tokenizer

    def states(self, stage: int) -> "Float[Tensor, 'tokens d']":
        """All of this view's states at a stage, in the dtype that the model computed them in."""
        from actcache.store.tensors import to_tensor

        out = np.empty((len(self), self.header.model.width), STORED_AS[self.header.dtype])
        return to_tensor(self.read_into(out, stage))

    def read_into(self, out: np.ndarray, stage: int) -> np.ndarray:
        """Fill an array, which may be memory-mapped, with the states in their stored encoding."""
        self.require_stage(stage)

        def fetch(chunk: ChunkRead) -> None:
            out[chunk.places] = chunk.read(stage)

        for _ in map_ahead(fetch, self.contents.chunk_reads(self.rows), self.folder.readers):
            pass
        return out

    def batches(self, stage: int, size: int = 4096, seed: int = 0) -> "Batches":
        """One shuffled pass as `(rows, states)` pairs, in bounded memory. `rows` index `self.tokens`."""
        from actcache.store.batches import Batches

        self.require_stage(stage)
        return Batches(self, stage, size, seed)

    def select(self, **where: Any) -> "Cache":
        """The rows whose example or token columns have the given value, or one of a list of values."""
        keep = np.ones(len(self), bool)
        for name, wanted in where.items():
            keep &= matching_rows(self.contents, name, wanted)[self.rows]
        if where and not keep.any():
            asked = " and ".join(f"{name}={wanted}" for name, wanted in where.items())
            raise ActcacheError(f"no row of {self.folder} has {asked}")
        return self.take(keep)

    def take(self, rows: np.ndarray | slice) -> "Cache":
        """A view of some of this view's rows, chosen as in NumPy."""
        return Cache(self.contents, self.rows[rows])

    def blocks(self, size: int) -> list[np.ndarray]:
        """This view's rows, for `take`, in blocks of at most `size` that each touch few chunks."""
        order = np.concatenate([self.rows[:0], *(chunk.places for chunk in self.contents.chunk_reads(self.rows))])
        return [order[start : start + size] for start in range(0, len(order), size)]

    def in_groups(self, groups: list[str]) -> np.ndarray:
        """For each row, whether its example is in one of the groups."""
        inside = pc.is_in(self.contents.examples["group"], pa.array(groups, pa.string())).to_numpy()
        return inside[self.contents.example_of_row[self.rows]]

    @property
    def subjects(self) -> list[list[str]]:
        """For each example, digests of its images, or else of its whole text."""
        return self.contents.examples["subjects"].take(self._examples).to_pylist()

    @property
    def distinct_subjects(self) -> list[str]:
        return pc.unique(pc.list_flatten(self.contents.examples["subjects"].take(self._examples))).to_pylist()

    def about(self, subjects: list[str]) -> np.ndarray:
        """For each row, whether its example has one of the subjects."""
        column = self.contents.examples["subjects"].combine_chunks()
        owners = pc.list_parent_indices(column).filter(pc.is_in(column.flatten(), pa.array(subjects, pa.string())))
        return np.isin(self.contents.example_of_row[self.rows], owners.to_numpy())

    def thumbnails(self, example_id: str) -> "list[Image]":
        from PIL import Image

        first = self.select(example_id=example_id).rows[:1]
        names = self.contents.examples["images"][self.contents.example_of_row[first[0]]].as_py()
        if not names:
            return []
        table = next(self.contents.chunk_reads(first)).part.table(THUMBNAILS).to_pydict()
        return [Image.open(io.BytesIO(table["jpeg"][table["image"].index(name)])) for name in names]

    def info(self) -> dict[str, Any]:
        header = self.header
        roles = pc.value_counts(self._attention["role"]).to_pylist()
        return {
            "format_version": FORMAT_VERSION,
            "model": header.model.name,
            "revision": header.model.revision,
            "weights": header.model.weights,
            "width": header.model.width,
            "stages": self.stages,
            "dtype": header.dtype,
            "causal": self.causal,
            "examples": len(self._examples),
            "groups": len(self.groups),
            "tokens": len(self),
            "roles": {role["values"]: role["counts"] for role in roles},
            "state_bytes": len(self) * len(self.stages) * header.model.width * BYTES_PER_VALUE[header.dtype],
            "parts": len(self.contents.parts),
            "missing": self.contents.missing,
            "skipped": self.skipped,
            "settings": header.settings,
            "libraries": header.libraries,
        }

    def require_stage(self, stage: int) -> None:
        choose_stages([stage], self.stages, str(self.folder))

    def mention_if_unfinished(self) -> None:
        if missing := self.contents.missing:
            total = missing + len(self.contents.examples)
            notify(f"{self.folder} is unfinished: {missing:,} of its {total:,} examples are not extracted yet")

    @cached_property
    def _attention(self) -> pa.Table:
        return self.contents.token_columns("role", "causal").take(self.rows)

    @cached_property
    def _examples(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(self.contents.example_of_row[self.rows]))
