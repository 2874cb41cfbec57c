"""The options of a Laya head and of its training. The functions and the command line take their defaults from here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from actcache.runtime.errors import ActcacheError, require_choice, require_positive, require_seed

TYPES = ("choice", "score", "noul")
ATTENTIONS = ("block", "causal", "parallel")
DEFAULT_ATTENTION = "block"
MODES = ("head", "last-n", "full")
OBJECTIVES = ("rlcd", "ce")
N_PERMUTATIONS = 1

PERMUTATIONS_HELP = """
n_permutations: Average the logits over this many orders of the options: as given, reversed, then shuffled.
"""


@dataclass(frozen=True)
class HeadSettings:
    """What a head is, and so what is stored with it. `actcache.heads.train` explains each field."""

    option_attention: str | None = None
    head_layers: int = 2
    dropout: float = 0.1
    max_len: int = 1024
    head_max_len: int = 256
    option_max_len: int = 48
    image_size: int | None = None

    def __post_init__(self) -> None:
        require_choice("option_attention", self.option_attention or DEFAULT_ATTENTION, ATTENTIONS)
        require_positive(
            max_len=self.max_len,
            head_max_len=self.head_max_len,
            option_max_len=self.option_max_len,
            image_size=self.image_size,
        )
        if self.head_layers < 0:
            raise ActcacheError(f"head_layers is {self.head_layers}; it must be 0 or more")
        if not 0 <= self.dropout < 1:
            raise ActcacheError(f"dropout is {self.dropout}; it must be from 0 to below 1")


@dataclass(frozen=True)
class TrainSettings:
    """How a head is trained. `actcache.heads.train` explains each field."""

    train: str = "last-n"
    last_n: int = 4
    objective: str = "rlcd"
    epochs: float = 1.0
    steps: int | None = None
    batch: int = 16
    accumulate: int = 1
    head_rate: float = 1e-3
    backbone_rate: float = 2e-5
    weights: Sequence[float] = ()
    checkpointing: bool = False
    validate_every: int = 100
    seed: int = 0
    split_by_group: bool = False
    wandb: bool = False

    def __post_init__(self) -> None:
        require_choice("train", self.train, MODES)
        require_choice("objective", self.objective, OBJECTIVES)
        require_positive(
            last_n=self.last_n,
            steps=self.steps,
            batch=self.batch,
            accumulate=self.accumulate,
            validate_every=self.validate_every,
        )
        require_seed(self.seed)
        amounts = [self.epochs, self.head_rate, self.backbone_rate, *self.weights]
        if not all(0 < amount < math.inf for amount in amounts):
            raise ActcacheError("epochs, rates and weights must be above 0")
