"""`show`, and the grid that it returns, which a notebook displays and which saves as a page or a figure."""

from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from actcache.lenses.held_out import seen_examples
from actcache.lenses.lens import Lens
from actcache.lenses.loading import as_lens
from actcache.lenses.tuned.lens import LOGIT_LENS, logit_lens
from actcache.lenses.viewer.examples import FIGURE_SUFFIXES, choose_example, readable_stages, require_word, save_figure
from actcache.lenses.viewer.readings import ExampleReadings, Reading, read_cells
from actcache.lenses.viewer.tokens import describe_prompt, describe_tokens
from actcache.runtime.errors import ActcacheError, require_choice, require_positive
from actcache.runtime.folders import Location
from actcache.runtime.options import checks_options, public_names
from actcache.runtime.outputs import OutputFile
from actcache.runtime.products import full_precision
from actcache.runtime.stages import StageSpec
from actcache.store.cache import Cache, open

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_POSITIONS = 1024
MAX_PATCHES = 8192


# Its methods import jinja2 and matplotlib only when they are called, since each is slow and few calls need both.
class Grid(ExampleReadings):
    """What a lens reads of one example, at each of `stages` and `tokens`. `show` makes one, and a notebook displays it.

    `readings` has the numbers: the lens's, and then the logit lens's. Image tokens that have a box are kept
    apart, in `patches` and `patch_readings`.

    Example:
        >>> actcache.lenses.show("runs/lens", "runs/cache", last=8).save("page.html")
    """

    PUBLIC = (
        "save",
        "figure",
        "html",
        "readings",
        "stages",
        "tokens",
        "patches",
        "patch_readings",
        "images",
        "example_id",
        "seen",
    )
    __dir__ = public_names

    def __repr__(self) -> str:
        return f"<Grid of example {self.example_id!r}: {len(self.stages)} stages x {len(self.tokens)} positions>"

    def html(self) -> str:
        """One interactive page that needs nothing else.

        Example:
            >>> page = grid.html()
        """
        from actcache.lenses.viewer.page import render

        return render(self)

    @checks_options
    def figure(self, colour: str | None = None) -> "Figure":
        """The grid as a matplotlib figure, with each cell's best token.

        Args:
            colour: "probability", "entropy", "kl", "cosine" for a template lens, or one of the `words` that `show` was
                given. By default the first of those words, or else the best token's strength.

        Example:
            >>> grid.figure("entropy").savefig("entropy.png", dpi=300)
        """
        from actcache.lenses.viewer.drawing import draw

        return draw(self, colour)

    @checks_options
    def save(self, path: Location, *, colour: str | None = None, overwrite: bool = False) -> None:
        """Write the grid as a page or a figure.

        Args:
            path: A local file. Its suffix, .html, .png, .pdf or .svg, decides the format.
            colour: As for `figure`. A page has its own menu.
            overwrite: Replace a file that actcache wrote there.

        Example:
            >>> grid.save("figure.pdf", colour="kl")
        """
        suffix = Path(path).suffix.lower()
        if suffix == ".html" and colour:
            raise ActcacheError("a page has its own menu of colours; leave out --colour")
        require_choice("the file's suffix", suffix, (".html", *FIGURE_SUFFIXES))
        if suffix == ".html":
            OutputFile.claim(path, overwrite=overwrite).write(self.html().encode())
        else:
            save_figure(lambda: self.figure(colour), path, overwrite)

    def _repr_html_(self) -> str:
        height = min(max(130 + 18 * len(self.stages), 480), 1000)
        page = escape(self.html())
        return f'<iframe sandbox="allow-scripts" width="100%" height="{height}" srcdoc="{page}"></iframe>'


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
    """What a lens reads of one example, at each stage and position, beside the logit lens.

    Args:
        lens: A lens, its path or URL, or "logit".
        cache: A cache of the lens's model, a view of one, or its path or URL.
        example: An `example_id`. By default the first.
        stages: As in `[20, -1]` or "20-24". By default all that the lens can read there.
        last: Keep only this many of the example's final positions, apart from its patches. A grid holds at most 1,024.
        words: One word or several to rank exactly in every cell, however low they are.

    Returns:
        A grid that a notebook displays, and whose `save` writes a page or a figure.

    Example:
        >>> actcache.lenses.show("runs/lens", "runs/cache", last=8, words=["blue"])
    """
    require_positive(last=last)
    cache = open(cache)
    lens = as_lens(lens, cache)
    example_id, whole = choose_example(cache, example)
    has_box = whole.tokens["box"].is_valid().to_numpy()
    patches = whole.take(has_box)
    view = whole.take(~has_box).take(slice(-last if last else 0, None))
    _require_size(example_id, len(view), len(patches))
    words = [words] if isinstance(words, str) else words
    for word in words:
        require_word(lens, word)
    chosen = readable_stages(lens, cache, stages)
    lenses = [lens] if lens.name == LOGIT_LENS else [lens, logit_lens(cache)]

    def read(rows: Cache) -> list[Reading]:
        final = rows.states(cache.final_stage) if cache.final_stage in cache.stages else None
        return [read_cells(each, rows, chosen, final, words) for each in lenses]

    all_rows = Cache(cache.contents).select(example_id=example_id)
    return Grid(
        example_id=example_id,
        stages=chosen,
        tokens=describe_tokens(view, all_rows, marks_images=not lens.reads_images),
        prompt=describe_prompt(all_rows),
        patches=patches.tokens.select(["position", "image", "box"]).to_pylist(),
        images=whole.thumbnails(example_id),
        readings=read(view),
        patch_readings=read(patches) if len(patches) else [],
        seen=bool(seen_examples(lens.seen, view).any()),
    )


def _require_size(example_id: str, positions: int, patches: int) -> None:
    if not positions:
        raise ActcacheError(f"example {example_id!r} has only image tokens here; keep some text, or draw a --map")
    if positions > MAX_POSITIONS:
        raise ActcacheError(
            f"example {example_id!r} has {positions:,} positions, and the limit is {MAX_POSITIONS:,}; pass --last"
        )
    if patches > MAX_PATCHES:
        raise ActcacheError(
            f"example {example_id!r} has {patches:,} patches, and the limit is {MAX_PATCHES:,}; leave out the role "
            "image with --where, or draw a --map"
        )
