"""The options of sweeps and knockouts. The command line shows these same defaults."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from actcache.runtime.errors import ActcacheError, require_choice, require_positive, require_seed
from actcache.runtime.options import Names, listed
from actcache.runtime.stages import StageSpec

Positions = str | int | Iterable[str | int]
Metric = Callable[[Any], Any]
Pairs = str | os.PathLike[str] | Iterable[Any] | Mapping[str, Any]
SITES = ("stage", "attention", "mlp", "head")
PAIRS_HELP = """
pairs: One pair, a list of them, or a file. A pair is `{"recipient": record, "donor": record, "answers": ["A", "C"]}`,
    with the recipient's answer first. Give tokens as "answer_ids". Multiple-choice records need neither.
"""
SWEEP_HELP = """
sites: Any of "stage", "attention", "mlp" and "head". By default all that the model has.
positions: Where to patch; one or several. "last". "each": each position in turn. "text": each but an image's.
    "groups": the image, question, options, labels, last token and the records' `spans`, each as a whole.
    "regions": each of the records' `regions`, or else each quarter of the image.
    One of those by name. Or a position, which counts back from the end if it is negative.
layers: As in `[0, 8]` or "0,8,20-28". By default all, with the final stage.
"""
JOB_HELP = """
prefill: Text that opens the reply. By default, multiple-choice records get the model's own lead-in.
batch_tokens: The most tokens in a batch. By default it suits the device. It is halved if memory runs out.
overwrite: Replace a result that actcache wrote there.
"""
OUT_HELP = """
out: A folder for the tables and figures. With one, an interrupted run resumes, and torchrun divides the work.
"""


@dataclass(frozen=True)
class JobSettings:
    layers: StageSpec = None
    prefill: str | None = None
    metric: Metric | None = None
    batch_tokens: int | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        require_positive(batch_tokens=self.batch_tokens)
        if self.metric is not None and not callable(self.metric):
            raise ActcacheError("`metric` must be a function of the last position's logits")


@dataclass(frozen=True)
class SweepSettings(JobSettings):
    sites: Names | None = None
    positions: Positions = "last"

    def __post_init__(self) -> None:
        super().__post_init__()
        for site in listed("sites", self.sites if self.sites is not None else SITES):
            require_choice("a site", site, SITES)
        object.__setattr__(self, "positions", listed("positions", self.positions))


@dataclass(frozen=True)
class StudySettings(SweepSettings):
    contrast: str | None = None
    all_pairs: bool = False
    skip_bad: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_seed(self.seed)


@dataclass(frozen=True)
class KnockoutSettings(JobSettings):
    queries: Names = "last"
    keys: Names = "image"
    window: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(window=self.window)
