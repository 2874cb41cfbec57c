"""Which sites a job stores, from the kinds and the layers that were asked for."""

from typing import Any

from actcache.extraction.job import Job
from actcache.runtime.errors import ActcacheError
from actcache.runtime.stages import format_stages
from actcache.tracing.backbone import Backbone
from actcache.tracing.sites import Site

StoredSites = dict[str, dict[str, list[int]]]


def stored_sites(job: Job, model: Backbone) -> StoredSites:
    """All but the stages, as a cache's header has them. A layer may lack a site, as a linear one lacks heads."""
    stored = {}
    for kind in job.inner_kinds:
        sites = model.sites(kind)
        layers = [layer for layer in job.layers if layer in sites.layers]
        if not layers:
            sites.envoy(job.layers[0])
        widths = {model.width_of(Site(kind, layer)) for layer in layers}
        if len(widths) > 1:
            raise ActcacheError(f"the heads of layers {format_stages(layers)} differ in width; choose alike --stages")
        (width,) = widths
        stored[kind] = {"layers": layers, "shape": [sites.heads, width // sites.heads] if sites.heads else [width]}
    return stored


def expected_sites(job: Job) -> StoredSites:
    """The same, as far as the config can tell without the weights."""
    config: Any = job.checkpoint.text_config
    stored = {}
    for kind in job.inner_kinds:
        stored[kind] = {"layers": job.layers, "shape": [job.checkpoint.width]}
        if kind == "head":
            heads = getattr(config, "num_attention_heads", 1)
            kinds = getattr(config, "layer_types", None)
            layers = [layer for layer in job.layers if not kinds or kinds[layer] != "linear_attention"]
            width = getattr(config, "head_dim", None) or job.checkpoint.width // heads
            stored[kind] = {"layers": layers, "shape": [heads, width]}
    return stored
