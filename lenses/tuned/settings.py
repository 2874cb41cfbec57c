"""The options of `fit_tuned` and `export`. The command line shows these same defaults."""

from dataclasses import dataclass

from actcache.lenses.settings import SEED
from actcache.runtime.errors import require_choice, require_positive, require_seed
from actcache.runtime.stages import StageSpec

RECIPES = ("fast", "sgd")
FORMATS = ("vlm-mcqa", "tuned-lens")


@dataclass(frozen=True)
class FitSettings:
    recipe: str = "fast"
    stages: StageSpec = None
    steps: int | None = None
    tokens_per_step: int | None = None
    """These two default to the recipe's own."""
    seed: int = SEED
    """Decides the split into training, validation and test groups, and the order of the batches."""
    all_positions: bool = False
    """Train on a multiple-choice prompt's labels and answer position too, which makes the lens a supervised probe."""
    split_by_group: bool = False
    wandb: bool = False
    device: str | None = None

    def __post_init__(self) -> None:
        require_choice("recipe", self.recipe, RECIPES)
        require_positive(steps=self.steps, tokens_per_step=self.tokens_per_step)
        require_seed(self.seed)
