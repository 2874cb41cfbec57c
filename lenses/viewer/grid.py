"""The grid of what a lens reads, beside the logit lens. The terminal, the page and the figure all draw this."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

import actcache
from actcache.lenses.lens import Lens
from actcache.lenses.loading import as_lens
from actcache.lenses.tuned.lens import LOGIT_LENS, TunedLens, logit_lens
from actcache.runtime.errors import ActcacheError, require_choice, require_positive
from actcache.runtime.folders import Folder, Location, local_file
from actcache.runtime.stages import StageSpec, choose_stages
from actcache.runtime.words import word_key
from actcache.store.cache import Cache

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
        return [[self.lens.spell(column) for column in row] for row in self.order[..., 0].tolist()]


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
        return (
            f"{self.readings[0].lens.model.name}, example {self.example_id}"
            + ", which the lens was fitted on" * self.seen
        )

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
        from actcache.runtime.figures import to_bytes

        target = local_file(path)
        if (suffix := target.suffix.lower()) == ".html" and colour:
            raise ActcacheError("a page has its own menu of colours; leave out --colour")
        require_choice("the file's suffix", suffix, SUFFIXES)
        Folder.at(target.parent).require_vacant(target.name, overwrite)
        content = self.html().encode() if suffix == ".html" else to_bytes(self.figure(colour), suffix[1:])
        Folder.at(target.parent).write(target.name, content)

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


@torch.no_grad()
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
    cache = actcache.open(cache)
    lens, name = as_lens(lens, cache), str(cache.take(slice(1)).tokens["example_id"][0] if example is None else example)
    view, chosen = cache.select(example_id=name), lens.stages_in(cache)
    view = view.take(slice(-last if last else None, None))
    if len(view) > MAX_POSITIONS:
        raise ActcacheError(
            f"example {name!r} has {len(view):,} positions, and the limit is {MAX_POSITIONS:,}; pass --last"
        )
    teacher = (
        cache.readout(view.states(cache.final_stage)).log_softmax(-1) if cache.final_stage in cache.stages else None
    )
    chosen += [cache.final_stage] * (teacher is not None and isinstance(lens, TunedLens))
    chosen = choose_stages(stages, chosen, f"the {lens.name}, on {cache.folder},")
    plain = logit_lens(cache)
    tokens = view.tokens.select(["position", "role", "token_id"]).to_pylist()
    for token in tokens:
        token["text"] = plain.spell(token.pop("token_id"))
    lenses = [lens] if lens.name == LOGIT_LENS else [lens, plain]
    readings = [_read(each, view, chosen, teacher, words, required=each is lens) for each in lenses]
    return Grid(name, chosen, tokens, view.thumbnails(name), readings, not len(lens.seen.unseen(view)))


def _read(
    lens: Lens, view: Cache, stages: list[int], teacher: Tensor | None, words: Sequence[str], required: bool
) -> Reading:
    depth = max(TOP, min(MOST_DEPTH, RANKED_CELLS // (len(stages) * len(view))))
    columns = {word: spelt for word in words if (spelt := _columns(lens, word))}
    if required and (unknown := [word for word in words if word not in columns]):
        raise ActcacheError(f"{unknown[0]!r} is not one of the {lens.name}'s tokens or words")
    found: list[dict[Any, Tensor]] = []
    for stage in stages:
        scores = lens(view.states(stage), stage)
        order, strengths = scores.topk(min(depth, scores.shape[1])).indices, lens.strengths(scores)
        cells: dict[Any, Tensor] = {"order": order, "strengths": strengths.gather(1, order[:, :TOP])}
        cells["probability" if isinstance(lens, TunedLens) else "cosine"] = cells["strengths"][:, 0]
        if isinstance(lens, TunedLens):
            logs = scores.log_softmax(-1)
            cells["entropy"] = -(strengths * logs).sum(-1)
            if teacher is not None:
                cells["kl"] = (teacher.exp() * (teacher - logs)).sum(-1).clamp_min(0)
        found.append(
            cells | {(word,): 1 + (scores > scores[:, at].amax(1, True)).sum(1) for word, at in columns.items()}
        )
    stacked = {name: torch.stack([cells[name] for cells in found]).numpy() for name in found[0]}
    ranks = {word: stacked.pop((word,)) for word in columns}
    return Reading(lens, stacked.pop("order"), stacked.pop("strengths"), stacked, ranks)


def _columns(lens: Any, word: str) -> list[int]:
    """A word is its token with a space before it, or as it is written. Which can come next depends on the place."""
    if not isinstance(lens, TunedLens):
        return [lens.words.index(word_key(word))] if word_key(word) in lens.words else []
    spellings = (lens.tokenizer.encode(text, add_special_tokens=False).ids for text in (f" {word.strip()}", word))
    return [ids[0] for ids in spellings if len(ids) == 1]


def visible(token: str, limit: int = 12) -> str:
    """A token as a short label, with its white space and control characters shown."""
    text = "".join(character if character.isprintable() else repr(character)[1:-1] for character in token)
    text = text if text.strip() else "·" * len(text)
    return text if len(text) <= limit else text[: limit - 1] + "…"
