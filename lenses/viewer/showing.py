"""`show`, and the grid that it returns, which a notebook displays and which saves as a page or a figure."""

from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from actcache.lenses.held_out import seen_examples
from actcache.lenses.lens import Lens
from actcache.lenses.loading import as_lens
from actcache.lenses.tuned.lens import LOGIT_LENS, logit_lens
from actcache.lenses.viewer.readings import ExampleReadings, read_cells
from actcache.runtime.errors import ActcacheError, require_choice, require_positive
from actcache.runtime.folders import Location
from actcache.runtime.options import checks_options, public_names
from actcache.runtime.outputs import OutputFile
from actcache.runtime.products import full_precision
from actcache.runtime.stages import StageSpec, choose_stages
from actcache.runtime.text.spelling import spell_tokens
from actcache.store.cache import Cache, open

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_POSITIONS = 1024
SUFFIXES = (".html", ".png", ".pdf", ".svg")


# Its methods import jinja2 and matplotlib only when they are called, since each is slow and few calls need both.
class Grid(ExampleReadings):
    """What a lens reads of one example, at each of `stages` and `tokens`. `show` makes one, and a notebook displays it.

    `readings` has the numbers: the lens's, and then the logit lens's.

    Example:
        >>> actcache.lenses.show("runs/lens", "runs/cache", last=8).save("page.html")
    """

    PUBLIC = ("save", "figure", "html", "readings", "stages", "tokens", "images", "example_id", "seen")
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
        require_choice("the file's suffix", suffix, SUFFIXES)
        output = OutputFile.claim(path, overwrite=overwrite)
        if suffix == ".html":
            output.write(self.html().encode())
        else:
            from actcache.runtime.reports.figures import to_bytes

            output.write(to_bytes(self.figure(colour), suffix.removeprefix(".")))

    def _repr_html_(self) -> str:
        height = min(260 + 24 * len(self.stages), 1000)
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
        last: Keep only this many of the example's final positions. A grid holds at most 1,024.
        words: One word or several to rank exactly in every cell, however low they are.

    Returns:
        A grid that a notebook displays, and whose `save` writes a page or a figure.

    Example:
        >>> actcache.lenses.show("runs/lens", "runs/cache", last=8, words=["blue"])
    """
    require_positive(last=last)
    cache = open(cache)
    lens = as_lens(lens, cache)
    if example is None:
        example = cache.take(slice(1)).tokens["example_id"][0].as_py()
    example_id = str(example)
    view = _positions_of(cache, example_id, last)
    words = [words] if isinstance(words, str) else words
    for word in words:
        if not lens.columns_of(word):
            raise ActcacheError(f"{word!r} is not one of the {lens.name}'s tokens or words")

    final = view.states(cache.final_stage) if cache.final_stage in cache.stages else None
    readable = lens.stages_in(cache)
    if final is not None and lens.reads_final_stage:
        readable.append(cache.final_stage)
    chosen = choose_stages(stages, readable, f"the {lens.name}, on {cache.folder},", cache.final_stage)
    lenses = [lens] if lens.name == LOGIT_LENS else [lens, logit_lens(cache)]
    return Grid(
        example_id=example_id,
        stages=chosen,
        tokens=_describe_tokens(view),
        images=view.thumbnails(example_id),
        readings=[read_cells(each, view, chosen, final, words) for each in lenses],
        seen=bool(seen_examples(lens.seen, view).any()),
    )


def _positions_of(cache: Cache, example_id: str, last: int | None) -> Cache:
    view = cache.select(example_id=example_id)
    if last:
        view = view.take(slice(-last, None))
    if len(view) > MAX_POSITIONS:
        raise ActcacheError(
            f"example {example_id!r} has {len(view):,} positions, and the limit is {MAX_POSITIONS:,}; pass --last"
        )
    return view


def _describe_tokens(view: Cache) -> list[dict[str, Any]]:
    texts = spell_tokens(view.tokenizer, view.tokens["token_id"].to_pylist())
    places = view.tokens.select(["position", "role"]).to_pylist()
    return [place | {"text": text} for place, text in zip(places, texts, strict=True)]
