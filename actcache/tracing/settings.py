"""The options of `load_model` and `extract`. The command line shows these same defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from actcache.data.fields import FIELDS
from actcache.runtime.errors import require_choice, require_positive
from actcache.runtime.stages import StageSpec

DTYPES = ("auto", "bfloat16", "float32")
POSITIONS = ("text", "after-image", "last", "all")
DOCUMENT_WINDOW = 256


@dataclass(frozen=True)
class ModelSettings:
    revision: str | None = None
    dtype: str = "auto"
    device: str | None = None
    device_map: str | Mapping[str, Any] | None = None
    processor: Mapping[str, Any] = field(default_factory=dict)
    """Settings of the image processor, such as `do_image_splitting`."""

    def __post_init__(self) -> None:
        require_choice("dtype", self.dtype, DTYPES)


@dataclass(frozen=True)
class ExtractSettings:
    positions: str = "text"
    stages: StageSpec = None
    prefill: str = ""
    """Text that opens the model's reply, so that the last position is read after it."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """For a field such as `prompt`, the column that holds it."""
    subset: str | None = None
    split: str | None = None
    window: int | None = None
    """Cut raw texts into windows of at most this many tokens. Plain-text files are always cut."""
    batch_tokens: int | None = None
    skip_bad: bool = False
    compress: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        require_choice("positions", self.positions, POSITIONS)
        require_positive(window=self.window, batch_tokens=self.batch_tokens)
        for name in self.columns:
            require_choice("the field of --column", name, FIELDS)


def take_options(options: dict[str, Any], settings: Any) -> dict[str, Any]:
    """Remove and return those that are fields of a class of settings."""
    return {each.name: options.pop(each.name) for each in fields(settings) if each.name in options}
