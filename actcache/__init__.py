"""Trace a vision-language model once, then fit and read lenses from the cache alone.

Example:
    >>> cache = actcache.extract("openai-community/gpt2", "texts.jsonl", "runs/cache")
    >>> lens = actcache.lenses.fit_tuned(cache)
    >>> lens.top(cache.select(last=True).states(8), stage=8).tokens
"""

import lazy_loader

from actcache.runtime.version import VERSION

__version__ = VERSION
# The names are those of the stub beside this file. Each is imported on first use, so `--help` never waits for torch.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __dir__() -> list[str]:
    return list(__all__)
