"""Trace a vision-language model once, then fit and read lenses from the cache alone."""

from typing import TYPE_CHECKING

from actcache.runtime.errors import ActcacheError as ActcacheError
from actcache.runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from actcache import data as data
    from actcache import heads as heads
    from actcache import lenses as lenses
    from actcache.data import words as words
    from actcache.store.cache import Cache as Cache
    from actcache.store.cache import open as open
    from actcache.store.copying import copy as copy
    from actcache.store.verify import verify as verify
    from actcache.tracing.extract import extract as extract
    from actcache.tracing.extract import preview as preview
    from actcache.tracing.interventions import ablate as ablate
    from actcache.tracing.interventions import patch as patch
    from actcache.tracing.interventions import recovery as recovery
    from actcache.tracing.interventions import steer as steer
    from actcache.tracing.interventions import swap as swap
    from actcache.tracing.model import load_model as load_model

__version__ = "0.1.0"

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "data": "data",
        "words": "data.words",
        "heads": "heads",
        "lenses": "lenses",
        "Cache": "store.cache",
        "open": "store.cache",
        "copy": "store.copying",
        "verify": "store.verify",
        "extract": "tracing.extract",
        "preview": "tracing.extract",
        "load_model": "tracing.model",
        **dict.fromkeys(("steer", "ablate", "swap", "patch", "recovery"), "tracing.interventions"),
    },
)
