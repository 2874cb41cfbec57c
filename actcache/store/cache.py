"""Read a cache. Its tables need no torch, which is imported only when states or the readout are asked for."""

import io
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.options import Names, checks_options, public_names, with_help
from actcache.runtime.stages import StageSpec, format_stages
from actcache.runtime.text.roles import TEXT_ROLES
from actcache.store.contents import Contents
from actcache.store.copying import copy_cache, narrowed
from actcache.store.parts import CHOICE_COLUMNS, THUMBNAILS
from actcache.store.reporting import describe, joined_table
from actcache.store.selection import as_mask, matching_rows
from actcache.store.view import View

if TYPE_CHECKING:
    from jaxtyping import Float
    from numpy.typing import ArrayLike
    from PIL.Image import Image
    from tokenizers import Tokenizer
    from torch import Tensor

    from actcache.store.batches import Batches, Stream
    from actcache.store.readout import Readout

SITE_HELP = """
stage: One of `stages`, or for another site one of its layers. A negative one counts back from the last.
site: One of `sites`. "head" has the shape [heads, head width] in place of [d].
"""
CONDITIONS_HELP = """
mask: Any mask of this view's rows, as from NumPy, pandas, pyarrow or torch.
**where: For a column of `tokens` or of `examples`: its value, None, a list of values, or a `range` or
    `slice` of numbers. A value that occurs nowhere in the cache is an error. `box=(0, 0, 0.5, 1)` is the image
    tokens whose centres lie in the left half.
"""


@checks_options
def open(location: "Location | Cache") -> "Cache":
    """Open a cache, which `actcache.extract` wrote.

    Args:
        location: A path or an fsspec URL.

    Example:
        >>> states = actcache.open("runs/cache").select(last=True).states(20)
    """
    return location if isinstance(location, Cache) else Cache(Contents(Folder.at(location)))


@checks_options
def copy(
    source: "Cache | Location",
    target: Location,
    *,
    stages: StageSpec = None,
    sites: Names | None = None,
    store: str | None = None,
    overwrite: bool = False,
) -> "Cache":
    """Copy a cache, verify the copy and open it. An interrupted copy goes on when it is called again.

    Args:
        source: A whole cache, or its path or URL.
        target: A path or URL.
        stages: The stages and layers to copy, as in `[20, 24]` or "20-24". By default all. The final stage, which a
            tuned lens needs, comes too.
        sites: The kinds of site to copy. By default all.
        store: "int8" rounds the copy to eight bits. By default it is stored as the source is.
        overwrite: Replace another cache there. It stays until the copy is whole.

    Example:
        >>> actcache.copy("s3://bucket/cache", "runs/cache", stages=[20])
    """
    cache = open(source)
    copy_cache(cache, target, narrowed(cache, stages, sites, store), overwrite)
    return open(target)


class Cache(View):
    """Residual states, one row per stored token, in the order of the data file; or a view of some rows.

    `actcache.open`, `actcache.extract` and `model.capture` make one. `select` and `take` give views, whose states and
    tables all follow the view's order.

    Example:
        >>> answers = actcache.open("runs/cache").select(last=True)
        >>> answers.states(-1).shape, answers.examples["example_id"]
    """

    PUBLIC = (
        *("stages", "final_stage", "sites", "states", "batches", "stream", "pool", "select", "exclude", "take", "rows"),
        *("tokens", "examples", "table", "choices", "groups", "skipped", "causal"),
        *("readout", "tokenizer", "thumbnails", "info", "save"),
    )
    __dir__ = public_names

    def __repr__(self) -> str:
        stages = format_stages(self.stages)
        return f"<Cache {self.folder}: {len(self):,} tokens of {self.header.model.name}, stages {stages}>"

    @property
    def stages(self) -> list[int]:
        """Those that are stored. Stage `s` is the residual state entering layer `s`."""
        return list(self.header.stages)

    @property
    def final_stage(self) -> int:
        """The input of the final norm, whose number is that of the model's layers. It is also stage -1."""
        return self.header.model.layers

    @property
    def sites(self) -> dict[str, list[int]]:
        """Each kind of site that is stored, with its layers."""
        return {site: list(self.header.layers_of(site)) for site in ("stage", *self.header.sites)}

    @cached_property
    def tokens(self) -> pa.Table:
        """A row per state: example_id, position, token_id, role, last, causal, next_token_id, trainable, generated.

        An image token also has the number of its `image`, and its `box` there.
        """
        return self.contents.tokens.take(self.rows)

    @cached_property
    def examples(self) -> pa.Table:
        """A row per example that has a state here: example_id, group, any reply, and the dataset's own columns.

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
    @with_help(site=SITE_HELP)
    def states(self, stage: int, *, site: str = "stage") -> "Float[Tensor, 'tokens d']":
        """All of this view's states at a stage, in the dtype that the model computed them in.

        Args:
            {site}

        Example:
            >>> logits = cache.readout(cache.select(last=True).states(-1))
        """
        return self.read(site, stage)

    @checks_options
    @with_help(site=SITE_HELP)
    def batches(self, stage: int, size: int = 4096, seed: int = 0, *, site: str = "stage") -> "Batches":
        """One shuffled pass as `(rows, states)` pairs, in bounded memory. `rows` index `self.tokens`.

        Args:
            {site}
            size: The rows of a batch. The last batch may have fewer.
            seed: Decides the order, with the cache's layout. Change it for each epoch.

        Example:
            >>> for rows, states in cache.batches(20, size=1024):
            ...     print(states.shape)
        """
        from actcache.store.batches import Batches

        return Batches(self.contents, self.rows, site, self.choose_layer(site, stage), size, seed)

    @checks_options
    @with_help(site=SITE_HELP)
    def stream(self, stage: int, size: int = 4096, seed: int = 0, *, site: str = "stage") -> "Stream":
        """An endless iterator of shuffled float32 batches, as SAE trainers take. Each batch is the caller's own.

        Args:
            {site}
            size: The rows of every batch. Each row comes once before any comes again.
            seed: Decides the order, with the cache's layout.

        Example:
            >>> sae_lens.SAETrainer(config, sae, data_provider=cache.stream(20)).fit()
        """
        from actcache.store.batches import Stream

        return Stream(self.contents, self.rows, site, self.choose_layer(site, stage), size, seed)

    @checks_options
    @with_help(site=SITE_HELP)
    def pool(self, stage: int, how: str = "mean", *, site: str = "stage") -> "Float[Tensor, 'examples d']":
        """One float32 vector for each row of `examples`, from that example's states in this view.

        Args:
            {site}
            how: "mean", "sum", "max", or the "first" or "last" by position.

        Example:
            >>> replies = cache.select(generated=True)
            >>> replies.pool(20), replies.examples["reply"]
        """
        from actcache.store.pooling import pool_examples

        return pool_examples(self, site, stage, how)

    @checks_options
    def table(self, columns: Names | None = None) -> pa.Table:
        """A row for each state: the columns of `tokens`, the `token` as text, and its example's columns.

        Args:
            columns: Which of the example's columns to join. By default all. One whose name is taken is called
                `examples.NAME`.

        Example:
            >>> frame = cache.table().to_pandas()
            >>> cache.select(frame.token == " cat").states(20)
        """
        return joined_table(self, columns)

    @with_help(conditions=CONDITIONS_HELP)
    def select(self, mask: "ArrayLike | None" = None, /, **where: Any) -> "Cache":
        """A view of the rows that meet every condition, in this view's order.

        Args:
            {conditions}

        Example:
            >>> cache.select(role=["user", "assistant"], label_scheme="letters", position=slice(5, None))
        """
        keep = self._meeting(mask, where)
        if where and not keep.any():
            asked = " and ".join(f"{name}={wanted}" for name, wanted in where.items())
            raise ActcacheError(f"no row of {self.folder} has {asked}")
        return self.take(keep)

    @with_help(conditions=CONDITIONS_HELP)
    def exclude(self, mask: "ArrayLike | None" = None, /, **where: Any) -> "Cache":
        """A view of the rows that `select` would leave out.

        Args:
            {conditions}

        Example:
            >>> cache.exclude(position=0).exclude(next_token_id=None)
        """
        keep = ~self._meeting(mask, where)
        if not keep.any():
            raise ActcacheError(f"that leaves no row of {self.folder}")
        return self.take(keep)

    @checks_options
    def take(self, rows: "ArrayLike | slice") -> "Cache":
        """A view of some of this view's rows.

        Args:
            rows: As in NumPy: numbers, in any order and with repeats; a mask; or a slice.

        Example:
            >>> cache.select(last=True).take([20, 3]).examples
        """
        is_boolean = str(getattr(rows, "dtype", getattr(rows, "type", ""))).startswith("bool")
        if is_boolean and not isinstance(rows, slice) and np.ndim(rows):
            rows = as_mask(rows, len(self))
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
        return describe(self, self._attention["role"], self.causal)

    @checks_options
    def save(self, location: Location, *, overwrite: bool = False) -> "Cache":
        """Write a whole cache, such as a capture, and open it there. `actcache.copy` can also narrow it.

        Args:
            location: A path or URL.
            overwrite: Replace another cache there.

        Example:
            >>> model.capture(records).save("runs/cache")
        """
        return copy(self, location, overwrite=overwrite)

    def _meeting(self, mask: "ArrayLike | None", where: dict[str, Any]) -> np.ndarray:
        keep = np.ones(len(self), bool) if mask is None else as_mask(mask, len(self))
        for name, wanted in where.items():
            keep = keep & matching_rows(self.contents, name, wanted)[self.rows]
        return keep

    @cached_property
    def _attention(self) -> pa.Table:
        return self.contents.token_columns("role", "causal").take(self.rows)
