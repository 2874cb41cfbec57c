"""An example's readings as a figure for a paper, and as coloured tables for a terminal."""

import textwrap
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from matplotlib import colormaps, font_manager
from matplotlib.cm import ScalarMappable
from matplotlib.colors import FuncNorm, LinearSegmentedColormap, Normalize, to_hex
from matplotlib.figure import Figure
from PIL.Image import Image
from rich.table import Column, Table
from rich.text import Text

from actcache.lenses.viewer.readings import ExampleReadings
from actcache.runtime.messages import printable

# A longer example goes on in further bands below.
BAND_POSITIONS = 32
# The most characters of a token that a cell shows.
FIGURE_CHARACTERS = 12
TERMINAL_CHARACTERS = 9
STAGE_COLUMN_CHARACTERS = 6
TITLE_CHARACTERS_PER_INCH = 12
# A cell that is darker than this has white text, which keeps every contrast above 4.5.
DARK = 0.7
# After matplotlib's own font, those of these that are installed.
FONTS = ("DejaVu Sans", "Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Micro Hei", "Microsoft YaHei", "PingFang SC")
DIMMED = 0.18


def draw(example: ExampleReadings, colour: str | None) -> Figure:
    reading = example.readings[0]
    shading = example.shading(colour)
    darkness = shading.darkness
    best = reading.best()
    bands = np.array_split(np.arange(len(example.tokens)), -(-len(example.tokens) // BAND_POSITIONS))
    size = max(2 + 0.75 * len(bands[0]), 4), 0.6 + len(bands) * (1.2 + 0.2 * len(example.stages))
    figure = Figure(figsize=size, layout="constrained")
    _add_title(figure, f"{reading.lens.name}: {example.title}")
    low, high = sorted([shading.palest, shading.darkest])
    norm = FuncNorm((np.log1p, np.expm1), low, high) if shading.logarithmic else Normalize(low, high)
    colour_map = "Blues" if shading.palest < shading.darkest else "Blues_r"
    panels = figure.subplots(len(bands), squeeze=False)[:, 0]
    for axes, band in zip(panels, bands, strict=True):
        mesh = axes.pcolormesh(shading.values[:, band], cmap=colour_map, norm=norm)
        for row, column in np.ndindex(len(best), len(band)):
            style = _style(7) | {"color": _text_colour(darkness[row, int(band[column])])}
            label = _drawable(_label(best[row][band[column]], FIGURE_CHARACTERS))
            axes.text(column + 0.5, row + 0.5, label, style, ha="center", va="center", in_layout=False)
        labels = [_drawable(_label(example.tokens[position]["label"], FIGURE_CHARACTERS)) for position in band]
        axes.set_xticks(np.arange(len(band)) + 0.5, labels, rotation=30, ha="right", **_style(8))
        axes.set_yticks(np.arange(len(example.stages)) + 0.5, list(map(str, example.stages)), fontsize=8)
        axes.set(ylabel="stage", xlim=(0, len(bands[0])))
    figure.colorbar(mesh, ax=panels[0], pad=0.01).set_label(_drawable(printable(shading.name)), **_style(10))
    return figure


def draw_map(picture: Image, values: np.ndarray, title: str, measure: str) -> Figure:
    """The picture shows through where the value is high, and is dimmed elsewhere."""
    figure = Figure(figsize=(5.5, 1 + 4 * min(picture.height / picture.width, 1.5)), layout="constrained")
    _add_title(figure, title)
    axes = figure.subplots()
    norm = Normalize(0, max(np.nanmax(values), 1e-12), clip=True)
    brightness = DIMMED + (1 - DIMMED) * np.asarray(norm(np.nan_to_num(values)))
    axes.imshow(np.asarray(picture) / 255 * brightness[..., None])
    axes.axis("off")
    shades = LinearSegmentedColormap.from_list("brightness", [(DIMMED,) * 3, (1, 1, 1)])
    figure.colorbar(ScalarMappable(norm, shades), ax=axes, label=measure, shrink=0.8)
    return figure


def tables(example: ExampleReadings, colour: str | None, width: int) -> Iterator[Table]:
    """As many positions in each as fit the width. Every token is a `Text`, which rich never reads as markup."""
    darkness = example.shading(colour).darkness
    best = example.readings[0].best()
    per_table = max(1, (width - STAGE_COLUMN_CHARACTERS) // (TERMINAL_CHARACTERS + 1))
    for start in range(0, len(example.tokens), per_table):
        shown = range(start, min(start + per_table, len(example.tokens)))
        headers = [Text(_label(example.tokens[position]["label"], TERMINAL_CHARACTERS)) for position in shown]
        columns = [Column(header, no_wrap=True) for header in headers]
        table = Table(Column("stage", justify="right"), *columns, box=None, padding=(0, 1, 0, 0))
        for row in reversed(range(len(example.stages))):
            cells = [_terminal_cell(best[row][position], darkness[row, position]) for position in shown]
            table.add_row(str(example.stages[row]), *cells)
        yield table


def _terminal_cell(token: str, darkness: float) -> Text:
    background = to_hex(colormaps["Blues"](float(darkness)))
    label = _label(token, TERMINAL_CHARACTERS).ljust(TERMINAL_CHARACTERS)
    return Text(label, f"{_text_colour(darkness)} on {background}")


def _add_title(figure: Figure, title: str) -> None:
    lines = textwrap.wrap(
        _drawable(printable(title)), int(TITLE_CHARACTERS_PER_INCH * figure.get_figwidth()), max_lines=4
    )
    figure.suptitle("\n".join(lines), **_style(9))


def _style(size: int) -> dict[str, Any]:
    return {"fontsize": size, "fontfamily": list(_fonts()), "parse_math": False}


@cache
def _fonts() -> dict[str, Any]:
    installed = (name for name in FONTS if name in font_manager.get_font_names())
    return {name: font_manager.get_font(font_manager.findfont(name)) for name in installed}


def _drawable(text: str) -> str:
    """A character that no font has is written as its code, and not as an empty box."""

    def has_glyph(character: str) -> bool:
        return character.isascii() or any(font.get_char_index(ord(character)) for font in _fonts().values())

    return "".join(each if has_glyph(each) else f"U+{ord(each):04X}" for each in text)


def _text_colour(darkness: float) -> str:
    return "white" if darkness > DARK else "black"


def _label(token: str, limit: int) -> str:
    """A token in at most `limit` characters, with its white space and control characters shown."""
    text = printable(token)
    if not text.strip():
        text = "·" * len(text)
    return text if len(text) <= limit else text[: limit - 1] + "…"
