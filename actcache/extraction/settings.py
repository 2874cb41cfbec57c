"""The options of `extract`. The command line shows these same defaults."""

from collections.abc import Mapping
from dataclasses import dataclass

from actcache.data.fields import FIELDS, UNAPPLIED
from actcache.runtime.errors import require_choice, require_positive
from actcache.runtime.stages import StageSpec

POSITIONS = ("text", "after-image", "last", "all")
DOCUMENT_WINDOW = 256
DATA_HELP = """
data: A file, a folder, a glob or a list of files; a Hugging Face dataset or its id; or any iterable of
    records. A record has `text`, `prompt` or `messages`, and may have `image`, `id` and `group`.
"""
EXTRACT_HELP = f"""
positions: Which states to keep. "text": all but those of images and their delimiters. "after-image": all
    after the last image. "last". "all".
stages: As in `[0, 8]` or "0,8,20-28". By default all. The final stage is always kept, except for passages.
prefill: Text that opens the model's reply, so that the last position is read after it. By default,
    multiple-choice records get the model's own lead-in to its answer, and others nothing.
columns: The column of each field that has another name, as in `{{"prompt": "question"}}`.
subset: A Hugging Face dataset's configuration.
split: A Hugging Face dataset's split.
window: Cut raw texts into windows of at most this many tokens. Plain-text files are always cut, by default
    at {DOCUMENT_WINDOW}.
batch_tokens: The most tokens in a batch. By default it suits the device. It is halved if memory runs out.
skip_bad: Record each bad row in the cache and go on, rather than stop at it.
compress: Compress the states, which makes reading them slower.
overwrite: Start afresh. A cache that is there stays until the new one is whole.
"""


@dataclass(frozen=True)
class ExtractSettings:
    positions: str = "text"
    stages: StageSpec = None
    prefill: str | None = None
    columns: Mapping[str, str] | None = None
    subset: str | None = None
    split: str | None = None
    window: int | None = None
    batch_tokens: int | None = None
    skip_bad: bool = False
    compress: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        require_choice("positions", self.positions, POSITIONS)
        require_positive(window=self.window, batch_tokens=self.batch_tokens)
        for name, column in (self.columns or {}).items():
            if column or name not in UNAPPLIED:
                require_choice("the field of --column", name, FIELDS)
