"""An extraction, checked as far as it can be without weights.

The cheap checks come first: the data, then the config and tokenizer, then the disk, and only then the weights.
This module imports torch and transformers late for the same reason.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from actcache.data.chats import is_given
from actcache.data.fields import CHATS, CONTENT, IMAGES
from actcache.data.index import ExampleIndex
from actcache.data.items import ITEM_COLUMNS
from actcache.data.sources import Data, Record, Source, open_source
from actcache.extraction.settings import DOCUMENT_WINDOW, ExtractSettings
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Location
from actcache.runtime.options import listed
from actcache.runtime.signals import stopping_on_sigterm
from actcache.runtime.stages import SITE_KINDS, choose_stages
from actcache.tracing.loading import checkpoint_loader, if_loaded
from actcache.tracing.settings import ModelSettings

if TYPE_CHECKING:
    from actcache.tracing.backbone import Backbone
    from actcache.tracing.checkpoint import Checkpoint


@dataclass(frozen=True)
class Job:
    index: ExampleIndex
    checkpoint: "Checkpoint"
    model: "Backbone | None"
    """If the caller has loaded it already."""
    stages: list[int]
    layers: list[int]
    """Those whose other sites are stored."""
    settings: ExtractSettings

    @property
    def inner_kinds(self) -> list[str]:
        """The kinds of site that are stored, apart from stages."""
        return [kind for kind in SITE_KINDS[1:] if kind in listed("sites", self.settings.sites)]


def open_data(data: Data, settings: ExtractSettings) -> Source:
    chosen = [column.strip().lower() for name, column in (settings.columns or {}).items() if name in CONTENT]
    keys = chosen or [*CONTENT, "t", *ITEM_COLUMNS]
    if settings.prompt is not None:
        keys = [(settings.columns or {}).get(name, name).strip().lower() for name in IMAGES]
    source = open_source(data, keys, subset=settings.subset, split=settings.split, pictures=settings.prompt is not None)
    if settings.prompt is None:
        return source
    return source._replace(records=(_asked(record, settings.prompt, keys) for record in source.records))


def _asked(record: Record, prompt: str, image_columns: list[str]) -> Record:
    if not isinstance(record.value, Mapping):
        return record
    own = [
        name
        for name, value in record.value.items()
        if str(name).strip().lower() in ("prompt", "messages", *CHATS) and is_given(value)
    ]
    if own:
        return record._replace(value=ActcacheError(f"it has its own `{own[0]}`, so --prompt would not be used"))
    if not any(is_given(value) for name, value in record.value.items() if str(name).strip().lower() in image_columns):
        return record._replace(
            value=ActcacheError(
                "it has no image to ask the --prompt of; to pass it over, name the images, as in */*.png"
            )
        )
    # A `text` beside an image is its caption.
    fields = {
        "original_text" if str(name).strip().lower() == "text" else name: each for name, each in record.value.items()
    }
    return record.with_fields(fields | {"prompt": prompt})


@contextmanager
def open_job(
    model: "Backbone | Location",
    source: Source,
    settings: ExtractSettings,
    loading: ModelSettings,
    *,
    kept_dtype: str | None = None,
    download: bool = True,
) -> Iterator[Job]:
    """Read and check every record. `kept_dtype` and `download` are those of `Checkpoint`."""
    checkpoint = checkpoint_loader(model, loading, kept_dtype, download)

    def cut(text: str) -> list[str]:
        encoder = checkpoint().encoder
        size = settings.window or min(DOCUMENT_WINDOW, encoder.max_tokens or DOCUMENT_WINDOW)
        return encoder.tokenizer.windows(text, size)

    windowed = source.documents or settings.window
    if windowed:
        checkpoint()  # Now, so that a bad model is not blamed on the first row.
    with stopping_on_sigterm(), ExampleIndex(source.name, settings.skip_bad) as index:
        index.scan(source, settings.columns or {}, cut if windowed else None, settings.image_root, settings.fetch_urls)
        if checkpoint().sees_images and index.unread_images and not index.count_image_sets():
            column = index.unread_images[0]
            raise ActcacheError(
                f"{source.name} has no `image` field, but `{column}` seems to hold images; "
                f"pass --column image={column}, or --column image= to trace the text alone"
            )
        final = checkpoint().layers
        stages = choose_stages(settings.stages, range(final + 1), checkpoint().name, final)
        kinds = listed("sites", settings.sites)
        layers = [stage for stage in stages if stage < final]
        if not layers and kinds != ["stage"]:
            raise ActcacheError(f"stage {final} is after the last layer, and has no other site; choose more --stages")
        if "stage" not in kinds:
            stages = [final]
        if settings.generate and settings.prefill is None:
            settings = replace(settings, prefill="")
        if not index.passages:
            stages = sorted({*stages, final})
        elif settings.prefill or settings.generate or settings.positions not in (ExtractSettings.positions, "last"):
            raise ActcacheError(
                "a passage is read at its own last token, so it takes no --prefill, --generate or --positions"
            )
        else:
            settings = replace(settings, positions="last")
        yield Job(index, checkpoint(), if_loaded(model), stages, layers, settings)
