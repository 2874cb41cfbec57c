"""What `actcache.lenses.kinds` asks of the tuned lens."""

from actcache.lenses.tuned.evaluation import REPORT_FILES
from actcache.lenses.tuned.evaluation import evaluate_tuned as evaluate
from actcache.lenses.tuned.foreign import read_foreign
from actcache.lenses.tuned.lens import TunedLens

__all__ = ["REPORT_FILES", "evaluate", "read", "read_foreign"]
read = TunedLens.read
