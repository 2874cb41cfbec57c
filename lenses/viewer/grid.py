"""The grid of what a lens reads, beside the logit lens. The terminal, the page and the figure all draw this."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from actcache.lenses.held_out import seen_examples
from actcache.lenses.lens import Lens
from actcache.lenses.loading import as_lens
from actcache.lenses.tuned.lens import LOGIT_LENS, logit_lens
from actcache.runtime.errors import ActcacheError, require_choice, require_positive
from actcache.runtime.folders import Location
from actcache.runtime.messages import printable
from actcache.runtime.options import checks_options
from actcache.runtime.outputs import OutputFile
from actcache.runtime.products import full_precision
from actcache.runtime.stages import StageSpec, choose_stages
from actcache.store.cache import Cache, open

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_POSITIONS = 1024
TOP = 10
# A page ranks any word that is within a cell's depth. Deeper lists would make a long example's page too large.
MOST_DEPTH, RANKED_CELLS = 1000, 500_000
SUFFIXES = (".html", ".png", ".pdf", ".svg")


@dataclass(frozen=True)
class Reading:
    """One lens's cells, [stages, positions, ...]."""

    lens: Lens
    order: np.ndarray
    """The columns with the best scores, best first."""
    strengths: np.ndarray
    """Of the first TOP of those."""
    measures: dict[str, np.ndarray]
    """What a cell can be coloured by: "probability", "entropy" and "kl"; or, for whole words, "cosine"."""
    ranks: dict[str, np.ndarray]
    """Of each word that was asked for, from 1."""

    def best(self) -> list[list[str]]:
        return [self.lens.spell_all(row) for row in self.order[..., 0].tolist()]


@dataclass(frozen=True, repr=False)
class Grid:
    example_id: str
    stages: list[int]
    tokens: list[dict[str, Any]]
    """For each position: `position`, `role` and `text`."""
    images: list[Image]
    readings: list[Reading]
    """The lens, and then the logit lens."""
    seen: bool
    """Whether the lens was fitted on this example, which flatters it."""

    def __repr__(self) -> str:
        return f"<Grid of example {self.example_id!r}: {len(self.stages)} stages x {len(self.tokens)} positions>"

    @property
    def title(self) -> str:
        remark = ", which the lens was fitted on" if self.seen else ""
        return printable(f"{self.readings[0].lens.model.name}, example {self.example_id}{remark}")

    def html(self) -> str:
        """One page that needs nothing else."""
        from actcache.lenses.viewer.page import render

        return render(self)

    def figure(self, colour: str | None = None) -> "Figure":
        """`colour` is one of a reading's measures, or a word that was asked for."""
        from actcache.lenses.viewer.drawing import draw

        return draw(self, colour)

    def save(self, path: Location, *, colour: str | None = None, overwrite: bool = False) -> None:
        """As a page or a figure, by the file's suffix."""
        from actcache.runtime.reports.figures import to_bytes

        suffix = Path(path).suffix.lower()
        if suffix == ".html" and colour:
            raise ActcacheError("a page has its own menu of colours; leave out --colour")
        require_choice("the file's suffix", suffix, SUFFIXES)
        output = OutputFile.claim(path, overwrite=overwrite)
        content = self.html().encode() if suffix == ".html" else to_bytes(self.figure(colour), suffix[1:])
        output.write(content)

    def shades(self, colour: str | None = None) -> tuple[np.ndarray, str, tuple[float, float]]:
        """The lens's values to colour by, their name, and the values of the palest and the darkest cell."""
        reading = self.readings[0]
        colour = colour or next(iter(reading.ranks or reading.measures))
        require_choice("colour", colour, (*reading.measures, *reading.ranks))
        if colour not in reading.measures:
            return np.log10(reading.ranks[colour]), f"log10 rank of {colour!r}", (4, 0)
        values = reading.measures[colour]
        return values, colour, (0, 1 if colour == "probability" else max(float(values.max()), 1e-6))

    def _repr_html_(self) -> str:
        height = min(260 + 24 * len(self.stages), 1000)
        return (
            f'<iframe sandbox="allow-scripts" width="100%" height="{height}" srcdoc="{escape(self.html())}"></iframe>'
        )


@checks_options
@torch.no_grad()
@full_precision()
def show(
    lens: Lens | Location,
    cache: Cache | Location,
    example: str | int | None = None,
    *,
    stages: StageSpec = None,
    last: int | None = None,
    words: Sequence[str] = (),
) -> Grid:
    """What a lens, or "logit", reads of one example: by default the first. `last` keeps only its final positions.

    `words` get exact ranks, however low.
    """
    require_positive(last=last)
    cache = open(cache)
    lens, name = as_lens(lens, cache), str(cache.take(slice(1)).tokens["example_id"][0] if example is None else example)
    view, chosen = cache.select(example_id=name), lens.stages_in(cache)
    view = view.take(slice(-last if last else None, None))
    if len(view) > MAX_POSITIONS:
        raise ActcacheError(
            f"example {name!r} has {len(view):,} positions, and the limit is {MAX_POSITIONS:,}; pass --last"
        )
    final = view.states(cache.final_stage) if cache.final_stage in cache.stages else None
    if final is not None and lens.reads_final_stage:
        chosen.append(cache.final_stage)
    chosen = choose_stages(stages, chosen, f"the {lens.name}, on {cache.folder},", cache.final_stage)
    plain = logit_lens(cache)
    texts = plain.spell_all(view.tokens["token_id"].to_pylist())
    places = view.tokens.select(["position", "role"]).to_pylist()
    tokens = [place | {"text": text} for place, text in zip(places, texts, strict=True)]
    if unknown := [word for word in words if not lens.columns_of(word)]:
        raise ActcacheError(f"{unknown[0]!r} is not one of the {lens.name}'s tokens or words")
    lenses = [lens] if lens.name == LOGIT_LENS else [lens, plain]
    readings = [_read(each, view, chosen, final, words) for each in lenses]
    return Grid(name, chosen, tokens, view.thumbnails(name), readings, bool(seen_examples(lens.seen, view).any()))


def _read(lens: Lens, view: Cache, stages: list[int], final: Tensor | None, words: Sequence[str]) -> Reading:
    """A block of positions at a time, since a whole example's scores would take gigabytes."""
    shape = len(stages), len(view)
    depth = min(max(TOP, min(MOST_DEPTH, RANKED_CELLS // (len(stages) * len(view)))), lens.column_count)
    columns = {word: found for word in words if (found := lens.columns_of(word))}
    reading = Reading(
        lens=lens,
        order=np.empty((*shape, depth), np.int64),
        strengths=np.empty((*shape, min(TOP, depth)), np.float32),
        measures={},
        ranks={word: np.empty(shape, np.int64) for word in columns},
    )
    states = [view.states(stage) for stage in stages]
    for start in range(0, len(view), lens.states_at_once):
        block = slice(start, start + lens.states_at_once)
        measure = lens.measurer(None if final is None else final[block])
        for row, stage in enumerate(stages):
            scores = lens(states[row][block], stage)
            order = scores.topk(depth).indices
            reading.order[row, block] = order
            reading.strengths[row, block] = lens.strengths(scores).gather(1, order[:, :TOP])
            for name, values in measure(scores).items():
                reading.measures.setdefault(name, np.empty(shape, np.float32))[row, block] = values
            for word, own in columns.items():
                reading.ranks[word][row, block] = 1 + (scores > scores[:, own].amax(1, keepdim=True)).sum(1)
    return reading


def visible(token: str, limit: int = 12) -> str:
    """A token as a short label, with its white space and control characters shown."""
    text = printable(token)
    text = text if text.strip() else "·" * len(text)
    return text if len(text) <= limit else text[: limit - 1] + "…"
