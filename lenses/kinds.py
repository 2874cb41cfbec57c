"""A kind of lens is a folder here with a module `kind`. Nothing outside that folder lists the kinds."""

from importlib import import_module
from importlib.resources import files
from typing import Any, Protocol, cast

import torch

from actcache.lenses.held_out import HeldOut
from actcache.lenses.lens import Lens
from actcache.runtime.folders import Folder, Location
from actcache.runtime.records import Sealed
from actcache.runtime.reports.tables import Summary
from actcache.store.cache import Cache


class Scores(Protocol):
    """The result of evaluating a lens."""

    def save(self, location: Location, *, overwrite: bool = False) -> None: ...

    def summary(self) -> Summary: ...


class Kind(Protocol):
    """What a folder's module `kind` has."""

    REPORT_FILES: tuple[str, ...]
    """All that an evaluation may write beside `metrics.json`."""

    def read(self, sealed: Sealed) -> Lens:
        """A lens that actcache saved."""

    def read_foreign(self, folder: Folder, readout: Cache | Location | None) -> Lens | None:
        """Another tool's lens, or None if the folder holds none that this kind reads."""

    def evaluate(self, lens: Any, held_out: HeldOut, stages: list[int], device: torch.device) -> Scores: ...


def kind_names() -> list[str]:
    return sorted(folder.name for folder in files(__package__).iterdir() if (folder / "kind.py").is_file())


def kind_named(name: str) -> Kind:
    return cast(Kind, import_module(f"{__package__}.{name}.kind"))
