"""Lenses: fit, evaluate, save and load. They need a cache, and never the model."""

from typing import TYPE_CHECKING

from actcache.runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from actcache.lenses.evaluation import evaluate as evaluate
    from actcache.lenses.lens import Lens as Lens
    from actcache.lenses.loading import load as load
    from actcache.lenses.template.fitting import fit_template as fit_template
    from actcache.lenses.template.lens import TemplateLens as TemplateLens
    from actcache.lenses.template.moments import Moments as Moments
    from actcache.lenses.tuned.export import export as export
    from actcache.lenses.tuned.fitting import fit_tuned as fit_tuned
    from actcache.lenses.tuned.lens import TunedLens as TunedLens
    from actcache.lenses.tuned.lens import logit_lens as logit_lens
    from actcache.lenses.viewer.grid import show as show

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "evaluate": "evaluation",
        "Lens": "lens",
        "load": "loading",
        "fit_template": "template.fitting",
        "TemplateLens": "template.lens",
        "Moments": "template.moments",
        "show": "viewer.grid",
        "export": "tuned.export",
        "fit_tuned": "tuned.fitting",
        "TunedLens": "tuned.lens",
        "logit_lens": "tuned.lens",
    },
)
