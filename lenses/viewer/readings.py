"""What the lenses read of one example, as arrays of cells by stage and position. Every picture of it draws these."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Image
from torch import Tensor

from actcache.lenses.lens import Lens
from actcache.runtime.errors import require_choice
from actcache.runtime.messages import printable
from actcache.store.cache import Cache

# How many of a cell's best columns are listed with their strengths.
TOP = 10
# A page ranks any word that is within a cell's list. Longer lists would make a long example's page too large.
LONGEST_LIST = 1000
LISTED_IN_ALL = 500_000


@dataclass(frozen=True, repr=False)
class Reading:
    """One lens's cells. Each array is [stages, positions, ...]."""

    lens: Lens
    order: np.ndarray
    """The columns with the best scores, best first."""
    strengths: np.ndarray
    """Of the first TOP of those."""
    measures: dict[str, np.ndarray]
    """What a cell can be coloured by: "probability", "entropy" and "kl"; or, for whole words, "cosine"."""
    ranks: dict[str, np.ndarray]
    """Of each word that was asked for, from 1."""
    words: dict[str, np.ndarray]
    """The strength of each of those."""

    def __repr__(self) -> str:
        return f"<Reading of the {self.lens.name}: see order, strengths, measures, ranks and words>"

    def best(self) -> list[list[str]]:
        """The text of each cell's best column."""
        return [self.lens.spell_all(row) for row in self.order[..., 0].tolist()]


class Shading(NamedTuple):
    """The values that cells are coloured by, and the ends of their scale."""

    values: np.ndarray
    name: str
    palest: float
    darkest: float
    logarithmic: bool = False
    """Whether shades follow log(1 + value)."""

    @property
    def darkness(self) -> np.ndarray:
        """Of each cell, from 0 to 1."""
        if self.logarithmic:
            return np.log1p(self.values) / np.log1p(self.darkest)
        return ((self.values - self.palest) / (self.darkest - self.palest)).clip(0, 1)


@dataclass(frozen=True, repr=False, kw_only=True)
class ExampleReadings:
    example_id: str
    stages: list[int]
    tokens: list[dict[str, Any]]
    """For each position: `position`, `role` and `text`; and a `label`, which names a character that it is a part of."""
    prompt: list[dict[str, Any]]
    """The whole example, in pieces that have a `position`, a `role` and the `text` that they add."""
    patches: list[dict[str, Any]]
    """For each image token that has a box: `position`, `image` and `box`."""
    patch_readings: list[Reading]
    """As `readings`, for those. Empty if there are none."""
    images: list[Image]
    readings: list[Reading]
    """The lens, and then the logit lens."""
    seen: bool
    """Whether the lens was fitted on this example, which flatters it."""

    @property
    def title(self) -> str:
        remark = ", which the lens was fitted on" if self.seen else ""
        return printable(f"{self.readings[0].lens.model.name}, example {self.example_id}{remark}")

    def shading(self, colour: str | None) -> Shading:
        """`colour` is one of the lens's measures or a ranked word. By default the first word, or else measure."""
        reading = self.readings[0]
        colour = colour or next(iter(reading.ranks or reading.measures))
        require_choice("colour", colour, (*reading.measures, *reading.ranks))
        if colour not in reading.measures:
            return Shading(np.log10(reading.ranks[colour]), f"log10 rank of {colour!r}", palest=4, darkest=0)
        values = reading.measures[colour]
        darkest = 1 if colour == "probability" else max(float(values.max()), 1e-6)
        return Shading(values, colour, palest=0, darkest=darkest, logarithmic=colour == "kl")


def read_cells(lens: Lens, view: Cache, stages: list[int], final: Tensor | None, words: Sequence[str]) -> Reading:
    """A block of positions at a time, since a whole example's scores would take gigabytes."""
    shape = len(stages), len(view)
    affordable = LISTED_IN_ALL // (len(stages) * len(view))
    list_length = min(max(affordable, TOP), LONGEST_LIST, lens.column_count)
    columns_of = {word: columns for word in words if (columns := lens.columns_of(word))}
    reading = Reading(
        lens=lens,
        order=np.empty((*shape, list_length), np.int64),
        strengths=np.empty((*shape, min(TOP, list_length)), np.float32),
        measures={},
        ranks={word: np.empty(shape, np.int64) for word in columns_of},
        words={word: np.empty(shape, np.float32) for word in columns_of},
    )
    states = [view.states(stage) for stage in stages]
    for block in lens.blocks(len(view)):
        measure = lens.measurer(None if final is None else final[block])
        for row, stage in enumerate(stages):
            scores = lens(states[row][block], stage)
            order = scores.topk(list_length).indices
            reading.order[row, block] = order
            strengths = lens.strengths(scores)
            reading.strengths[row, block] = strengths.gather(1, order[:, :TOP])
            for name, values in measure(scores).items():
                if name not in reading.measures:
                    reading.measures[name] = np.empty(shape, np.float32)
                reading.measures[name][row, block] = values
            for word, columns in columns_of.items():
                word_scores = scores[:, columns].amax(1, keepdim=True)
                reading.ranks[word][row, block] = 1 + (scores > word_scores).sum(1)
                reading.words[word][row, block] = strengths[:, columns].amax(1)
    return reading
