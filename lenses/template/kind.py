"""What `actcache.lenses.kinds` asks of the template lens."""

from actcache.lenses.template.diagnostic import REPORT_FILES
from actcache.lenses.template.diagnostic import diagnose as evaluate
from actcache.lenses.template.lens import TemplateLens

__all__ = ["REPORT_FILES", "evaluate", "read", "read_foreign"]
read = TemplateLens.read


def read_foreign(*_: object) -> None:
    """No other tool's template lenses are read."""
