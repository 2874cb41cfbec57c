"""The options of `extract`. The command line shows these same defaults."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass

from actcache.data.fields import FIELDS, UNAPPLIED
from actcache.runtime.errors import ActcacheError, require_choice, require_positive, require_seed
from actcache.runtime.options import Names, listed
from actcache.runtime.stages import SITE_KINDS, STORES, StageSpec

POSITIONS = ("text", "after-image", "last", "generated", "all")
DOCUMENT_WINDOW = 256
DATA_HELP = """
data: A file, a folder, a glob or a list of files; a Hugging Face dataset or its id; or any iterable of
    records. A record has `text`, `prompt` or `messages`, and may have `image`, `id` and `group`.
"""
EXTRACT_HELP = f"""
positions: Which states to keep. "text": all but those of images and their delimiters. "after-image": all
    after the last image. "last". "generated": the reply's. "all".
stages: As in `[0, 8]` or "0,8,20-28". By default all. The final stage is always kept, except for passages.
sites: Any of "stage"; "attention" and "mlp", which are what a layer adds; and "head". `stages` are their layers.
store: "exact", or "int8", which takes half the room of bfloat16 and errs by under 1%. The final stage stays exact.
generate: Let the model reply, in at most this many tokens, and keep their states too.
temperature: Of sampling the reply. 0 is greedy.
top_p: Sample among the likeliest tokens that together have this probability.
seed: With an example's id, it decides the sample, however the examples are batched.
prefill: Text that opens the model's reply, so that the last position is read after it. By default,
    multiple-choice records get the model's own lead-in to its answer, unless it generates.
columns: The column of each field that has another name, as in `{{"prompt": "question"}}`.
prompt: What to ask of records that have only images, such as those of a folder of images.
image_root: The folder or zip that image paths are relative to. By default the data file's own folder.
fetch_urls: Download the images that are given by URL.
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
    sites: Names = "stage"
    store: str = STORES[0]
    generate: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    prefill: str | None = None
    columns: Mapping[str, str] | None = None
    prompt: str | None = None
    image_root: str | os.PathLike[str] | None = None
    fetch_urls: bool = False
    subset: str | None = None
    split: str | None = None
    window: int | None = None
    batch_tokens: int | None = None
    skip_bad: bool = False
    compress: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        require_choice("positions", self.positions, POSITIONS)
        require_positive(window=self.window, batch_tokens=self.batch_tokens, generate=self.generate)
        require_choice("store", self.store, STORES)
        for site in listed("sites", self.sites):
            require_choice("a site", site, SITE_KINDS)
        self._check_replies()
        for name, column in (self.columns or {}).items():
            if column or name not in UNAPPLIED:
                require_choice("the field of --column", name, FIELDS)

    @property
    def replies(self) -> dict[str, float] | None:
        """All that decides the replies, as a cache records it."""
        if not self.generate:
            return None
        sampling = {"temperature": self.temperature, "top_p": self.top_p, "seed": self.seed}
        return {"tokens": self.generate} | (sampling if self.temperature else {})

    def _check_replies(self) -> None:
        require_seed(self.seed)
        if isinstance(self.generate, bool) or not isinstance(self.generate, int | None):
            raise ActcacheError(f"--generate is {self.generate!r}; it must be the most tokens of a reply")
        if not (0 <= self.temperature < math.inf and 0 < self.top_p <= 1):
            raise ActcacheError("--temperature must be 0 or more, and --top-p above 0 and at most 1")
        if not self.generate and self.temperature:
            raise ActcacheError("there is no reply to sample; pass --generate")
        if not self.temperature and (self.top_p < 1 or self.seed):
            raise ActcacheError("a greedy reply has no use for --top-p or --seed; pass --temperature to sample")
