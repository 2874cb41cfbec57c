"""Where in a picture a lens reads a word (Neo et al., 2024, arXiv:2410.07149; Jiang et al., 2024, arXiv:2410.02762)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL.Image import Image

from actcache.lenses.lens import Lens
from actcache.lenses.loading import as_lens
from actcache.lenses.viewer.examples import choose_example, readable_stages, require_word, save_figure
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Location
from actcache.runtime.options import checks_options, public_names
from actcache.runtime.products import full_precision
from actcache.runtime.progress import notify
from actcache.runtime.stages import StageSpec, choose_stage
from actcache.store.cache import Cache, open
from actcache.store.selection import boxes_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, kw_only=True)
class WordMap:
    """How strongly a lens reads a word at each patch of a picture. `word_maps` makes it; a notebook shows it.

    `values` are [stages, patches]: probabilities, or a template lens's cosines. `boxes` are [patches, 4].

    Example:
        >>> actcache.lenses.word_maps(cache, "cat")[0].save("cat.png")
    """

    PUBLIC = ("greatest", "array", "figure", "save", "values", "boxes", "stages", "picture", "word")
    __dir__ = public_names

    lens: Lens
    word: str
    stages: list[int]
    values: np.ndarray
    boxes: np.ndarray
    picture: Image

    def __repr__(self) -> str:
        return f"<Map of {self.word!r} on {len(self.boxes):,} patches: at most {self.greatest:.3g}>"

    def _repr_png_(self) -> bytes:
        from actcache.runtime.reports.figures import to_bytes

        return to_bytes(self.figure())

    @property
    def greatest(self) -> float:
        """Over all patches and stages. It tends to be low for an object that the model names and has not seen."""
        return float(self.values.max())

    @checks_options
    def array(self, stage: int | None = None) -> np.ndarray:
        """A value for each pixel of `picture`, [height, width]. Where views overlap, it is their greatest.

        Args:
            stage: One of `stages`. By default each patch has its greatest value over them.

        Example:
            >>> mask = cat.array() > cat.greatest / 2
        """
        values = self.values.max(0)
        if stage is not None:
            values = self.values[
                self.stages.index(choose_stage(stage, self.stages, "this map", self.lens.model.layers))
            ]
        pixels = np.full((self.picture.height, self.picture.width), np.nan, np.float32)
        corners = np.round(self.boxes * np.tile(self.picture.size, 2)).astype(int)
        for (x0, y0, x1, y1), value in zip(corners, values, strict=True):
            pixels[y0:y1, x0:x1] = np.fmax(pixels[y0:y1, x0:x1], value)
        return pixels

    @checks_options
    def figure(self, stage: int | None = None) -> "Figure":
        """The map over the picture, as a matplotlib figure.

        Args:
            stage: As for `array`.

        Example:
            >>> cat.figure(stage=25).savefig("cat.pdf")
        """
        from actcache.lenses.viewer.drawing import draw_map

        when = "greatest over stages" if stage is None else f"stage {stage}"
        remark = "" if self.lens.reads_images else ", which was never fitted on image tokens"
        title = f"{self.word!r}, {when}: {self.lens.name}{remark}"
        return draw_map(self.picture, self.array(stage), title, self.lens.strength_name)

    @checks_options
    def save(self, path: Location, *, stage: int | None = None, overwrite: bool = False) -> None:
        """Write the figure.

        Args:
            path: A local file that ends in .png, .pdf or .svg.
            stage: As for `array`.
            overwrite: Replace a file that actcache wrote there.

        Example:
            >>> cat.save("cat.png")
        """
        save_figure(lambda: self.figure(stage), path, overwrite)


@checks_options
@torch.no_grad()
@full_precision()
def word_maps(
    cache: Cache | Location,
    words: str | Sequence[str],
    example: str | int | None = None,
    *,
    lens: Lens | Location = "logit",
    stages: StageSpec = None,
    image: int | None = None,
) -> list[WordMap]:
    """Where in an example's picture a lens reads each word. Many words cost no more than one.

    Args:
        cache: One that holds image tokens, as `positions="all"` gives; a view of one; or its path or URL.
        words: For a lens of tokens, each is one token, with or without its space. A template lens has longer ones.
        example: An `example_id`. By default the first.
        lens: A lens, its path or URL, or "logit". The others are seldom fitted on image tokens, and are then marked.
        stages: As in `[20, -1]` or "20-24". By default all that the lens can read there.
        image: Which of the example's images, from 0. It is needed only where the cache has tokens of several.

    Example:
        >>> cache = model.capture({"image": "cat.png", "prompt": "What is this?"}, positions="all")
        >>> cat, dog = actcache.lenses.word_maps(cache, ["cat", "dog"])
    """
    cache = open(cache)
    lens = as_lens(lens, cache)
    example_id, view = choose_example(cache, example)
    words = [words] if isinstance(words, str) else words
    columns = [require_word(lens, word) for word in words]
    pictures = view.thumbnails(example_id)
    if image is not None and not 0 <= image < len(pictures):
        raise ActcacheError(f"example {example_id!r} has no image {image}; it has {len(pictures)}")
    patches = view.take(view.tokens["box"].is_valid().to_numpy())
    numbers = patches.tokens["image"].to_numpy()
    if image is None and len(np.unique(numbers)) > 1:
        raise ActcacheError(f"example {example_id!r} has several images; choose one, as with --where image=0")
    image = int(numbers.max(initial=0)) if image is None else image
    patches = patches.take(numbers == image)
    if not len(patches):
        raise ActcacheError(
            f"{cache.folder} has no image token with a box here; extract with --positions all, from a listed family"
        )
    if not lens.reads_images:
        notify(f"the {lens.name} was never fitted on image tokens, so the logit lens is the safer reading there")
    chosen = readable_stages(lens, cache, stages)
    values = np.empty((len(words), len(chosen), len(patches)), np.float32)
    for row, stage in enumerate(chosen):
        states = patches.states(stage)
        for block in lens.blocks(len(patches)):
            strengths = lens.strengths(lens(states[block], stage))
            for number, own in enumerate(columns):
                values[number, row, block] = strengths[:, own].amax(1)
    boxes = boxes_of(patches.tokens["box"])
    return [
        WordMap(lens=lens, word=word, stages=chosen, values=own, boxes=boxes, picture=pictures[image])
        for word, own in zip(words, values, strict=True)
    ]
