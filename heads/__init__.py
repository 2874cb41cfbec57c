"""The Laya head: typed, calibrated decisions about an image, read from a live trace."""

from typing import TYPE_CHECKING

from actcache.runtime.lazy import lazy_exports

if TYPE_CHECKING:
    from actcache.heads.calibration import calibrate as calibrate
    from actcache.heads.evaluation import evaluate as evaluate
    from actcache.heads.files import load as load
    from actcache.heads.laya import Head as Head
    from actcache.heads.laya import predict_file as predict_file
    from actcache.heads.training import train as train

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "calibrate": "calibration",
        "evaluate": "evaluation",
        "load": "files",
        "Head": "laya",
        "predict_file": "laya",
        "train": "training",
    },
)
