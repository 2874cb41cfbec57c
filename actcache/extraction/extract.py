"""Trace a model over a dataset and stream its states into a cache. torch is imported only once the data is checked."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from actcache.data.sources import Data
from actcache.extraction.job import open_data, open_job
from actcache.extraction.settings import DATA_HELP, EXTRACT_HELP, ExtractSettings
from actcache.runtime.folders import Location
from actcache.runtime.options import Names, checks_options, settings_from, with_help
from actcache.runtime.ranks import together
from actcache.runtime.stages import StageSpec
from actcache.store.output import CacheOutput
from actcache.tracing.settings import MODEL_HELP, TEMPLATE_HELP, WEIGHTS_HELP, ModelSettings

if TYPE_CHECKING:
    from actcache.extraction.sizing import Preview
    from actcache.store.cache import Cache
    from actcache.tracing.backbone import Backbone


@checks_options
@with_help(data=DATA_HELP, extracting=EXTRACT_HELP, loading=MODEL_HELP, weights=WEIGHTS_HELP, template=TEMPLATE_HELP)
def extract(
    model: "Backbone | Location",
    data: Data,
    out: Location,
    *,
    positions: str = ExtractSettings.positions,
    stages: StageSpec = None,
    sites: Names = ExtractSettings.sites,
    store: str = ExtractSettings.store,
    generate: int | None = None,
    temperature: float = ExtractSettings.temperature,
    top_p: float = ExtractSettings.top_p,
    seed: int = ExtractSettings.seed,
    prefill: str | None = None,
    columns: Mapping[str, str] | None = None,
    prompt: str | None = None,
    image_root: Location | None = None,
    fetch_urls: bool = False,
    subset: str | None = None,
    split: str | None = None,
    window: int | None = None,
    batch_tokens: int | None = None,
    skip_bad: bool = False,
    compress: bool = False,
    overwrite: bool = False,
    revision: str | None = None,
    dtype: str = ModelSettings.dtype,
    device: str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    processor: Mapping[str, Any] | None = None,
    template: Mapping[str, Any] | None = None,
    adapter: Location | None = None,
    bits: int | None = None,
) -> "Cache":
    """Trace a model over data into a cache, or finish or extend the cache that is there, and open it.

    Args:
        model: A `Model`, a Hub id or a folder. A loaded one has its own weights, dtype and devices.
        {data}
        out: The cache's path or fsspec URL. A cache that is resumed keeps its own dtype and prefill.
        {extracting}
        {loading}
        {template}
        {weights}

    Example:
        >>> cache = actcache.extract("openai-community/gpt2", "texts.jsonl", "runs/cache", stages=[4, 8])
    """
    settings = settings_from(ExtractSettings, locals())
    loading = settings_from(ModelSettings, locals())
    source = open_data(data, settings)
    output = CacheOutput.claim(out, overwrite=overwrite, inputs=[model, *source.files])
    kept_dtype = output.continued.dtype if output.continued else None
    with together() as ranks, open_job(model, source, settings, loading, kept_dtype=kept_dtype) as job:
        from actcache.extraction.filling import fill

        return fill(job, output, ranks)


@checks_options
@with_help(data=DATA_HELP, extracting=EXTRACT_HELP, loading=MODEL_HELP, weights=WEIGHTS_HELP, template=TEMPLATE_HELP)
def preview(
    model: "Backbone | Location",
    data: Data,
    *,
    positions: str = ExtractSettings.positions,
    stages: StageSpec = None,
    sites: Names = ExtractSettings.sites,
    store: str = ExtractSettings.store,
    generate: int | None = None,
    temperature: float = ExtractSettings.temperature,
    top_p: float = ExtractSettings.top_p,
    seed: int = ExtractSettings.seed,
    prefill: str | None = None,
    columns: Mapping[str, str] | None = None,
    prompt: str | None = None,
    image_root: Location | None = None,
    fetch_urls: bool = False,
    subset: str | None = None,
    split: str | None = None,
    window: int | None = None,
    batch_tokens: int | None = None,
    skip_bad: bool = False,
    compress: bool = False,
    overwrite: bool = False,
    revision: str | None = None,
    dtype: str = ModelSettings.dtype,
    device: str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    processor: Mapping[str, Any] | None = None,
    template: Mapping[str, Any] | None = None,
    adapter: Location | None = None,
    bits: int | None = None,
) -> "Preview":
    """What `extract` would store with the same options, without loading weights or writing anything.

    Args:
        model: A `Model`, a Hub id or a folder.
        {data}
        {extracting}
        {loading}
        {template}
        {weights}

    Returns:
        The numbers of `examples`, `tokens` and `bytes`, and one `example` as (text, role, stored) for each token.

    Example:
        >>> actcache.preview("openai-community/gpt2", "texts.jsonl").bytes
    """
    settings = settings_from(ExtractSettings, locals())
    loading = settings_from(ModelSettings, locals())
    with open_job(model, open_data(data, settings), settings, loading, download=False) as job:
        from actcache.extraction.sizing import measure

        return measure(job, rough=False)
