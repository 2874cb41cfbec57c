"""Where a fit puts what is finished, for a later run to go on from and for the other ranks to read."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import safetensors.torch
from torch import Tensor

from actcache.lenses.tuned.lens import from_bytes, to_bytes
from actcache.lenses.tuned.training import Fitted
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder
from actcache.runtime.ranks import Ranks


@dataclass(frozen=True)
class Shelf:
    folder: Folder | None
    """None for a fit that is not saved."""
    ranks: Ranks

    def has(self, stage: int) -> bool:
        return self.folder is not None and self.folder.has(f"{stage}.json")

    def put(self, stage: int, fitted: Fitted) -> None:
        if self.folder:
            self.folder.write(f"{stage}.safetensors", to_bytes({stage: fitted.translator}))
            self.folder.write(f"{stage}.json", json.dumps([fitted.summary, fitted.history]).encode())

    def take(self, stage: int) -> Fitted:
        translators = from_bytes(self._read(f"{stage}.safetensors"), [stage])
        return Fitted(translators[stage], *json.loads(self._read(f"{stage}.json")))

    def divide(self, work: Callable[[int], dict[str, Tensor]], jobs: range) -> Iterator[dict[str, Tensor]]:
        """`map`, with each job done by one rank."""
        if not self.folder or self.ranks.size == 1:
            return map(work, jobs)
        for job in self.ranks.share(jobs):
            self.folder.write(f"shared-{job}.safetensors", safetensors.torch.save(work(job)))
        self.ranks.gather()
        return (safetensors.torch.load(self._read(f"shared-{job}.safetensors")) for job in jobs)

    def _read(self, name: str) -> bytes:
        if not (self.folder and self.folder.has(name)):
            raise ActcacheError("the ranks do not share one cache and one output; use a shared file system or a URL")
        return self.folder.read(name)
