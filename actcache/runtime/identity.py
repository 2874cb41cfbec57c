"""What makes two models the same, for caches, lenses and heads alike: their weights, and not their names."""

from dataclasses import dataclass
from typing import Any

from actcache.runtime.errors import DamageError

MOST_LAYERS = 1024
MOST_WIDTH = 1 << 16


@dataclass(frozen=True)
class ModelIdentity:
    name: str
    revision: str | None
    weights: str
    """A digest of the weights and of their places. It is the same in every dtype."""
    layers: int
    width: int
    unordered_weights: str | None = None
    """The digest that format 1 stores as `weights`, which misses a reordering. None in a file of that format."""

    def __post_init__(self) -> None:
        if not (within(self.layers, MOST_LAYERS) and within(self.width, MOST_WIDTH)):
            limits = f"{MOST_LAYERS:,} and {MOST_WIDTH:,}"
            raise DamageError(
                f"a model has {self.layers!r:.20} layers of width {self.width!r:.20}; the limits are {limits}"
            )

    def __str__(self) -> str:
        return f"{self.name} (weights {self.weights[:8]})"

    def has_weights(self, weights: str, unordered_weights: str | None) -> bool:
        """Compare by the best digest that both sides have."""
        if self.unordered_weights and unordered_weights:
            return self.weights == weights
        return (self.unordered_weights or self.weights) == (unordered_weights or weights)

    def matches(self, other: "ModelIdentity") -> bool:
        return self.has_weights(other.weights, other.unordered_weights)

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))


def within(size: object, most: int) -> bool:
    """Whether a size that a file declares is a whole number from 1 to `most`."""
    return type(size) is int and 0 < size <= most
