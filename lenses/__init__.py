"""Lenses: fit, evaluate, save and load. They need a cache, and never the model."""

from typing import TYPE_CHECKING

from actcache.runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from actcache.lenses.evaluation import evaluate as evaluate
    from actcache.lenses.files import load as load
    from actcache.lenses.fitting import fit_tuned as fit_tuned
    from actcache.lenses.tuned import TunedLens as TunedLens
    from actcache.lenses.tuned import logit_lens as logit_lens

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "evaluate": "evaluation",
        "load": "files",
        "fit_tuned": "fitting",
        "TunedLens": "tuned",
        "logit_lens": "tuned",
    },
)
