"""Trace a model over a dataset and stream its states into a cache.

The cheap checks come first: the data, then the config and tokenizer, then the disk, and only then the weights.
This module imports torch and transformers late for the same reason.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from actcache.data.fields import CONTENT
from actcache.data.index import ExampleIndex
from actcache.data.sources import Data, open_source
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.ranks import Ranks, together
from actcache.runtime.stages import choose_stages
from actcache.store.writer import stored_header
from actcache.tracing.settings import DOCUMENT_WINDOW, ExtractSettings, ModelSettings, take_options

if TYPE_CHECKING:
    from actcache.store.cache import Cache
    from actcache.tracing.checkpoint import Checkpoint
    from actcache.tracing.model import Model
    from actcache.tracing.sizing import Preview


@dataclass(frozen=True)
class Job:
    """An extraction, checked as far as it can be without weights."""

    index: ExampleIndex
    checkpoint: "Checkpoint"
    model: "Model | None"
    stages: list[int]
    settings: ExtractSettings


def extract(model: "Model | Location", data: Data, out: Location, **options: Any) -> "Cache":
    """Trace `model` over `data` into the cache at `out`, or finish or extend the cache that is there.

    `model` is a loaded model, a Hub id or a folder. `data` is a file, a folder, a Hugging Face dataset or its
    id, or any iterable of records. The options are the fields of `ExtractSettings` and `ModelSettings`.
    """
    folder = Folder.at(out)
    stored = stored_header(folder)
    with together() as ranks, _job(model, data, options) as job:
        from actcache.tracing.filling import fill

        return fill(job, folder, None if job.settings.overwrite else stored, ranks)


def capture(model: "Model", data: Data, **options: Any) -> "Cache":
    with _job(model, data, options) as job:
        from actcache.tracing.filling import fill

        return fill(job, Folder.in_memory("the capture"), None, Ranks(), bundled=False)


def preview(model: "Model | Location", data: Data, **options: Any) -> "Preview":
    """What `extract` would store, without loading weights or writing anything."""
    with _job(model, data, options) as job:
        from actcache.tracing.sizing import measure

        return measure(job.index, job.checkpoint, job.stages, job.settings, rough=False)


@contextmanager
def _job(model: "Model | Location", data: Data, options: dict[str, Any]) -> Iterator[Job]:
    loading = take_options(options, ModelSettings)
    settings = ExtractSettings(**options)
    checkpoint = _checkpoint_loader(model, loading)
    keys = [column.strip().lower() for name, column in settings.columns.items() if name in CONTENT]
    source = open_source(data, keys or [*CONTENT, "t"], subset=settings.subset, split=settings.split)

    def cut(text: str) -> list[str]:
        encoder = checkpoint().encoder
        size = settings.window or min(DOCUMENT_WINDOW, encoder.max_tokens or DOCUMENT_WINDOW)
        return encoder.tokenizer.windows(text, size)

    if windowed := source.documents or settings.window:
        checkpoint()  # Now, so that a bad model is not blamed on the first row.
    with ExampleIndex(source.name, settings.skip_bad) as index:
        index.scan(source, settings.columns, cut if windowed else None)
        if checkpoint().sees_images and index.unread_images and not index.count_image_sets():
            column = index.unread_images[0]
            raise ActcacheError(
                f"{source.name} has no `image` field, but `{column}` seems to hold images; "
                f"pass --column image={column}, or --column image= to trace the text alone"
            )
        final = checkpoint().layers
        stages = choose_stages(settings.stages, range(final + 1), checkpoint().name)
        if not index.passages:
            stages = sorted({*stages, final})
        elif settings.prefill or settings.positions not in (ExtractSettings.positions, "last"):
            raise ActcacheError("a passage is read at its own last token, so it takes no --prefill or --positions")
        else:
            settings = replace(settings, positions="last")
        yield Job(index, checkpoint(), None if isinstance(model, str | os.PathLike) else model, stages, settings)


def _checkpoint_loader(model: "Model | Location", loading: dict[str, Any]) -> Callable[[], "Checkpoint"]:
    if isinstance(model, str | os.PathLike):
        name, settings = os.fspath(model), ModelSettings(**loading)
    elif loading.keys() - {"processor"}:
        raise ActcacheError(f"the model is loaded already; give {', '.join(loading)} to `load_model`")
    elif not loading:
        return lambda: model.checkpoint
    else:
        name, settings = model.checkpoint.name, replace(model.checkpoint.settings, **loading)

    @cache
    def load() -> "Checkpoint":
        from actcache.tracing.checkpoint import Checkpoint

        return Checkpoint(name, settings)

    return load
