"""The options of `fit_template`. The command line shows these same defaults."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from actcache.lenses.settings import SEED
from actcache.runtime.errors import ActcacheError, require_choice, require_positive, require_seed
from actcache.runtime.stages import StageSpec

SHRINKAGES = ("auto", "ledoit-wolf", "oas")


@dataclass(frozen=True)
class TemplateSettings:
    stages: StageSpec = None
    shrinkage: str | None = None
    """By default "auto", which picks the ridge on validation passages. Adding words to a lens keeps its ridge."""
    ridge: float | None = None
    """In units of the mean variance."""
    hold_out: bool = False
    """Keep a tenth of the groups for `evaluate`, as "auto" always does."""
    words: Collection[str] | None = None
    min_count: int | None = None
    """Leave out words with fewer passages: by default 1, or 8 in running text."""
    seed: int = SEED
    split_by_group: bool = False
    device: str | None = None

    def __post_init__(self) -> None:
        if self.shrinkage is not None and self.ridge is not None:
            raise ActcacheError("give either a shrinkage or a ridge, not both")
        if self.shrinkage is not None:
            require_choice("shrinkage", self.shrinkage, SHRINKAGES)
        if self.ridge is not None:
            require_ridge(self.ridge)
        require_positive(min_count=self.min_count)
        require_seed(self.seed)

    @property
    def ridge_rule(self) -> float | str | None:
        """Whichever of the two was given."""
        return self.shrinkage or self.ridge


def require_ridge(ridge: float | str) -> None:
    if isinstance(ridge, str):
        require_choice("a ridge's name", ridge, SHRINKAGES[1:])
    elif not 0 <= ridge < math.inf:
        raise ActcacheError(f"ridge is {ridge}; it must be 0 or more")
