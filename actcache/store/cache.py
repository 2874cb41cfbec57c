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
from actcache.runtime.options import checks_options, public_names
from actcache.runtime.progress import notify
from actcache.runtime.stages import StageSpec, choose_stage, choose_stages, format_stages
from actcache.runtime.text.roles import TEXT_ROLES
from actcache.runtime.threads import map_ahead
from actcache.store.chunks import STORED_AS
from actcache.store.contents import ChunkRead, Contents, parse_records
from actcache.store.header import BYTES_PER_VALUE
from actcache.store.parts import CHOICE_COLUMNS, THUMBNAILS
from actcache.store.selection import matching_rows

if TYPE_CHECKING:
    from jaxtyping import Float
    from numpy.typing import ArrayLike
    from PIL.Image import Image
    from tokenizers import Tokenizer
    from torch import Tensor

    from actcache.store.batches import Batches
    from actcache.store.readout import Readout


@checks_options
def open(location: "Location | Cache") -> "Cache":
    """Open a cache, which `actcache.extract` wrote.

    Args:
        location: A path or an fsspec URL.

    Example:
        >>> states = actcache.open("runs/cache").select(last=True).states(20)
    """
    return location if isinstance(location, Cache) else Cache(Contents(Folder.at(location)))


class Cache:
    """Residual states, one row per stored token, in the order of the data file; or a view of some rows.

    `actcache.open`, `actcache.extract` and `model.capture` make one. `select` and `take` give views, whose states and
    tables all follow the view's order.

    Example:
        >>> answers = actcache.open("runs/cache").select(last=True)
        >>> answers.states(-1).shape, answers.examples["example_id"]
    """

    PUBLIC = (
        *("stages", "final_stage", "states", "batches", "select", "take", "rows"),
        *("tokens", "examples", "choices", "groups", "skipped", "causal", "readout", "tokenizer", "thumbnails", "info"),
    )
    __dir__ = public_names

    def __init__(self, contents: Contents, rows: np.ndarray | None = None) -> None:
        self.contents = contents
        self.header = contents.header
        self.folder = contents.folder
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
        """Those that are stored. Stage `s` is the residual state entering layer `s`."""
        return list(self.header.stages)

    @property
    def final_stage(self) -> int:
        """The input of the final norm, whose number is that of the model's layers. It is also stage -1."""
        return self.header.model.layers

    @cached_property
    def tokens(self) -> pa.Table:
        """A row per state: example_id, position, token_id, role, last, causal, next_token_id, trainable."""
        return self.contents.tokens.take(self.rows)

    @cached_property
    def examples(self) -> pa.Table:
        """A row per example that has a state here: example_id, group and the dataset's own columns.

        They come in the order of their first states. So in a view of one state an example, the rows are the states'.
        """
        return self.contents.columns.take(self.example_numbers)

    @property
    def choices(self) -> pa.Table:
        """Beside `examples`: the correct index and the labels' token ids, null unless it is multiple-choice."""
        return self.contents.examples.select(["example_id", *CHOICE_COLUMNS]).take(self.example_numbers)

    @property
    def groups(self) -> list[str]:
        """The distinct groups of the examples here."""
        return pc.unique(self.contents.examples["group"].take(self.example_numbers)).to_pylist()

    @property
    def skipped(self) -> list[str]:
        """Each record that `skip_bad` left out, with its place and cause."""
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
        """The model's, as a `tokenizers.Tokenizer`."""
        return self.contents.tokenizer

    @checks_options
    def states(self, stage: int) -> "Float[Tensor, 'tokens d']":
        """All of this view's states at a stage, in the dtype that the model computed them in.

        Args:
            stage: One of `stages`. A negative one counts back from the final stage, which is -1.

        Example:
            >>> logits = cache.readout(cache.select(last=True).states(-1))
        """
        from actcache.store.tensors import to_tensor

        out = np.empty((len(self), self.header.model.width), STORED_AS[self.header.dtype])
        return to_tensor(self.read_into(out, stage))

    @checks_options
    def batches(self, stage: int, size: int = 4096, seed: int = 0) -> "Batches":
        """One shuffled pass as `(rows, states)` pairs, in bounded memory. `rows` index `self.tokens`.

        Args:
            stage: One of `stages`.
            size: The rows of a batch. The last batch may have fewer.
            seed: Decides the order, with the cache's layout. Change it for each epoch.

        Example:
            >>> for rows, states in cache.batches(20, size=1024):
            ...     print(states.shape)
        """
        from actcache.store.batches import Batches

        return Batches(self.contents, self.rows, self.choose_stage(stage), size, seed)

    def select(self, **where: Any) -> "Cache":
        """A view of the rows that meet every condition, in this view's order.

        Args:
            **where: For a column of `tokens` or of `examples`, its value or a list of values. A value that occurs
                nowhere in the cache is an error.

        Example:
            >>> cache.select(role=["user", "assistant"], label_scheme="letters")
        """
        keep = np.ones(len(self), bool)
        for name, wanted in where.items():
            keep &= matching_rows(self.contents, name, wanted)[self.rows]
        if where and not keep.any():
            asked = " and ".join(f"{name}={wanted}" for name, wanted in where.items())
            raise ActcacheError(f"no row of {self.folder} has {asked}")
        return self.take(keep)

    @checks_options
    def take(self, rows: "ArrayLike | slice") -> "Cache":
        """A view of some of this view's rows.

        Args:
            rows: As in NumPy: numbers, in any order and with repeats; a mask; or a slice.

        Example:
            >>> cache.select(last=True).take([20, 3]).examples
        """
        chosen: Any = rows if isinstance(rows, slice) else np.atleast_1d(np.asarray(rows))
        if not isinstance(chosen, slice) and not chosen.size:
            chosen = slice(0)
        return Cache(self.contents, self.rows[chosen])

    @checks_options
    def thumbnails(self, example_id: str) -> "list[Image]":
        """Small copies of an example's images.

        Args:
            example_id: One of `examples["example_id"]`.

        Example:
            >>> cache.thumbnails("0")[0].save("first.png")
        """
        from PIL import Image

        view = self.select(example_id=example_id).take(0)
        names = self.contents.examples["images"][view.example_numbers[0]].as_py()
        if not names:
            return []
        table = next(self.contents.chunk_reads(view.rows)).part.table(THUMBNAILS).to_pydict()
        jpegs = dict(zip(table["image"], table["jpeg"], strict=True))
        return [Image.open(io.BytesIO(jpegs[name])) for name in names]

    def info(self) -> dict[str, Any]:
        """The model, the settings and the sizes, as `actcache info --json` prints them.

        Example:
            >>> cache.info()["settings"]["prefill"]
        """
        header = self.header
        roles = pc.value_counts(self._attention["role"]).to_pylist()
        return {
            "format_version": header.version,
            "model": header.model.name,
            "revision": header.model.revision,
            "weights": header.model.weights,
            "width": header.model.width,
            "stages": self.stages,
            "dtype": header.dtype,
            "causal": self.causal,
            "examples": len(self.example_numbers),
            "groups": len(self.groups),
            "tokens": len(self),
            "roles": {role["values"]: role["counts"] for role in roles},
            "state_bytes": len(self) * len(self.stages) * header.model.width * BYTES_PER_VALUE[header.dtype],
            "parts": len(self.contents.parts),
            "missing": self.contents.missing,
            "skipped": self.skipped,
            "settings": header.settings,
            "prefill_found": header.prefill_found,
            "libraries": header.libraries,
        }

    # The rest is for actcache's own fits and evaluations.

    @property
    def holds_passages(self) -> bool:
        return bool(self.header.settings.get("passages"))

    @property
    def example_of_row(self) -> np.ndarray:
        """For each row, its example's number in the whole cache."""
        return self.contents.example_of_row[self.rows]

    @cached_property
    def example_numbers(self) -> np.ndarray:
        """In the order of their first rows here. An example comes again each time that one of its rows is repeated."""
        examples = self.example_of_row
        if (np.diff(self.rows) > 0).all():
            return examples[np.diff(examples, prepend=-1) > 0]
        order = np.argsort(self.rows, kind="stable")
        ranked = self.rows[order]
        repeats = np.empty(len(self), np.int64)
        repeats[order] = np.arange(len(self)) - np.searchsorted(ranked, ranked)
        _, firsts = np.unique(repeats * len(self.contents.examples) + examples, return_index=True)
        return examples[np.sort(firsts)]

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

    def read_into(self, out: np.ndarray, stage: int) -> np.ndarray:
        """Fill an array, which may be memory-mapped, with the states in their stored encoding."""
        stage = self.choose_stage(stage)

        def fetch(chunk: ChunkRead) -> None:
            out[chunk.places] = chunk.read(stage)

        for _ in map_ahead(fetch, self.contents.chunk_reads(self.rows), self.folder.readers):
            pass
        return out

    def blocks(self, size: int) -> list[np.ndarray]:
        """This view's rows, for `take`, in blocks of at most `size` that each touch few chunks."""
        order = np.concatenate([self.rows[:0], *(chunk.places for chunk in self.contents.chunk_reads(self.rows))])
        return [order[start : start + size] for start in range(0, len(order), size)]

    def choose_stage(self, stage: int) -> int:
        return choose_stage(stage, self.stages, str(self.folder), self.final_stage)

    def choose_stages(self, stages: StageSpec) -> list[int]:
        return choose_stages(stages, self.stages, str(self.folder), self.final_stage)

    def mention_if_unfinished(self) -> None:
        if missing := self.contents.missing:
            total = missing + len(self.contents.examples)
            notify(f"{self.folder} is unfinished: {missing:,} of its {total:,} examples are not extracted yet")

    @cached_property
    def _attention(self) -> pa.Table:
        return self.contents.token_columns("role", "causal").take(self.rows)
