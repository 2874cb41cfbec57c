"""The options of `fit_tuned` and `fit_template`. The command line shows these same defaults."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from actcache.runtime.errors import ActcacheError, require_choice, require_positive, require_seed
from actcache.runtime.stages import StageSpec

RECIPES = ("fast", "sgd")
SHRINKAGES = ("auto", "ledoit-wolf", "oas")
FORMATS = ("vlm-mcqa", "tuned-lens")


@dataclass(frozen=True)
class FitSettings:
    recipe: str = "fast"
    stages: StageSpec = None
    steps: int | None = None
    tokens_per_step: int | None = None
    """These two default to the recipe's own."""
    seed: int = 20261027
    """Decides the split into training, validation and test groups, and the order of the batches."""
    all_positions: bool = False
    """Train on a multiple-choice prompt's labels and answer position too, which makes the lens a supervised probe."""
    wandb: bool = False
    device: str | None = None

    def __post_init__(self) -> None:
        require_choice("recipe", self.recipe, RECIPES)
        require_positive(steps=self.steps, tokens_per_step=self.tokens_per_step)
        require_seed(self.seed)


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
    seed: int = FitSettings.seed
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
    def rule(self) -> float | str | None:
        return self.shrinkage or self.ridge


def require_ridge(ridge: float | str) -> None:
    if isinstance(ridge, str):
        require_choice("a ridge's name", ridge, SHRINKAGES[1:])
    elif not 0 <= ridge < math.inf:
        raise ActcacheError(f"ridge is {ridge}; it must be 0 or more")
