"""A job's model, which the caller may name or may have loaded. Nothing here imports torch until it is needed."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Location
from actcache.tracing.settings import ModelSettings

if TYPE_CHECKING:
    from actcache.tracing.backbone import Backbone
    from actcache.tracing.checkpoint import Checkpoint


def checkpoint_loader(
    model: "Backbone | Location", loading: ModelSettings, kept_dtype: str | None = None, download: bool = True
) -> Callable[[], "Checkpoint"]:
    """A function that opens the checkpoint, once. `kept_dtype` and `download` are those of `Checkpoint`."""
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
    else:
        given = [name for name, value in vars(loading).items() if value != getattr(ModelSettings, name)]
        if not given:
            return lambda: model.checkpoint
        if fixed := [name for name in given if name not in ("processor", "template")]:
            raise ActcacheError(f"the model is loaded already; give {', '.join(fixed)} to `load_model`")
        name = model.checkpoint.given_name
        loading = replace(model.checkpoint.settings, **{name: getattr(loading, name) for name in given})
        kept_dtype = model.checkpoint.dtype

    @cache
    def load() -> "Checkpoint":
        from actcache.tracing.checkpoint import Checkpoint

        return Checkpoint(name, loading, kept_dtype=kept_dtype, download=download)

    return load


def if_loaded(model: "Backbone | Location") -> "Backbone | None":
    return None if isinstance(model, str | os.PathLike) else model
