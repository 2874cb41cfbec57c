"""What a grid and a map both ask for: an example, its stages and words, and a file to go to."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from actcache.lenses.lens import Lens
from actcache.runtime.errors import ActcacheError, require_choice
from actcache.runtime.folders import Location
from actcache.runtime.outputs import OutputFile
from actcache.runtime.stages import StageSpec, choose_stages
from actcache.store.cache import Cache

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURE_SUFFIXES = (".png", ".pdf", ".svg")


def choose_example(cache: Cache, example: str | int | None) -> tuple[str, Cache]:
    """Its id, and its rows. By default the first."""
    example_id = cache.take(slice(1)).tokens["example_id"][0].as_py() if example is None else str(example)
    return example_id, cache.select(example_id=example_id)


def readable_stages(lens: Lens, cache: Cache, wanted: StageSpec) -> list[int]:
    readable = lens.stages_in(cache)
    if cache.final_stage in cache.stages and lens.reads_final_stage:
        readable.append(cache.final_stage)
    return choose_stages(wanted, readable, f"the {lens.name}, on {cache.folder},", cache.final_stage)


def require_word(lens: Lens, word: str) -> list[int]:
    if columns := lens.columns_of(word):
        return columns
    raise ActcacheError(f"{word!r} is not one of the {lens.name}'s tokens or words; a template lens has longer words")


def save_figure(draw: Callable[[], "Figure"], path: Location, overwrite: bool) -> None:
    from actcache.runtime.reports.figures import to_bytes

    suffix = Path(path).suffix.lower()
    require_choice("the file's suffix", suffix, FIGURE_SUFFIXES)
    OutputFile.claim(path, overwrite=overwrite).write(to_bytes(draw(), suffix.removeprefix(".")))
