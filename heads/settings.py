"""The options of a Laya head and of its training. The command line shows these same defaults."""

from collections.abc import Sequence
from dataclasses import dataclass

from actcache.runtime.errors import ActcacheError, require_choice, require_positive, require_seed

TYPES = ("choice", "score", "noul")
ATTENTIONS = ("block", "causal", "parallel")
MODES = ("head", "last-n", "full")
OBJECTIVES = ("rlcd", "ce")


@dataclass(frozen=True)
class HeadSettings:
    option_attention: str | None = None
    """By default "block". A bidirectional backbone takes none."""
    head_layers: int = 2
    dropout: float = 0.1
    max_len: int = 1024
    head_max_len: int = 256
    """The budget that a question and its options share."""
    option_max_len: int = 48
    image_size: int | None = None
    """For SmolVLM and ModernVBERT, the edge of the square that an image is squashed to."""

    def __post_init__(self) -> None:
        require_choice("option_attention", self.option_attention or ATTENTIONS[0], ATTENTIONS)
        require_positive(
            **{name: getattr(self, name) for name in ("max_len", "head_max_len", "option_max_len", "image_size")}
        )
        if self.head_layers < 0 or not 0 <= self.dropout < 1:
            raise ActcacheError("head_layers must be 0 or more, and dropout from 0 to below 1")


@dataclass(frozen=True)
class TrainSettings:
    train: str = "last-n"
    last_n: int = 4
    objective: str = "rlcd"
    epochs: float = 1.0
    steps: int | None = None
    """In place of `epochs`."""
    batch: int = 16
    """Questions in one forward and backward pass."""
    accumulate: int = 1
    """Batches in one step."""
    head_rate: float = 1e-3
    backbone_rate: float = 2e-5
    weights: Sequence[float] = ()
    """Each dataset's share of the questions that are drawn. Equal by default, whatever their sizes."""
    checkpointing: bool = False
    validate_every: int = 100
    seed: int = 0
    split_by_group: bool = False
    """Let an image or a text be on several sides of the split, if its groups are."""
    wandb: bool = False

    def __post_init__(self) -> None:
        require_choice("train", self.train, MODES)
        require_choice("objective", self.objective, OBJECTIVES)
        require_positive(
            **{name: getattr(self, name) for name in ("last_n", "steps", "batch", "accumulate", "validate_every")}
        )
        require_seed(self.seed)
        if not all(
            0 < value < float("inf") for value in (self.epochs, self.head_rate, self.backbone_rate, *self.weights)
        ):
            raise ActcacheError("epochs, rates and weights must be above 0")
