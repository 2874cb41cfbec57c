"""A fit's finished stages, kept in its draft for a later run to go on from and for the other ranks to read."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import safetensors.torch
from torch import Tensor

from actcache.lenses.tuned.lens import from_bytes, to_bytes
from actcache.lenses.tuned.training import Fitted
from actcache.runtime.outputs import Draft
from actcache.runtime.ranks import Ranks


@dataclass(frozen=True)
class Checkpoints:
    draft: Draft | None
    """None for a fit that is not saved."""
    ranks: Ranks

    def has(self, stage: int) -> bool:
        return self.draft is not None and self.draft.has(f"{stage}.json")

    def write(self, stage: int, fitted: Fitted) -> None:
        if self.draft:
            self.draft.write(f"{stage}.safetensors", to_bytes({stage: fitted.translator}))
            self.draft.write(f"{stage}.json", json.dumps([fitted.summary, fitted.history]).encode())

    def read(self, stage: int) -> Fitted:
        assert self.draft
        translators = from_bytes(self.draft.read(f"{stage}.safetensors"), [stage])
        summary, history = json.loads(self.draft.read(f"{stage}.json"))
        return Fitted(translators[stage], summary, history)

    def divide(self, work: Callable[[int], dict[str, Tensor]], jobs: range) -> Iterator[dict[str, Tensor]]:
        """`map`, with each job done by one rank."""
        draft = self.draft
        if not draft or self.ranks.size == 1:
            return map(work, jobs)
        for job in self.ranks.share(jobs):
            draft.write(f"shared-{job}.safetensors", safetensors.torch.save(work(job)))
        self.ranks.gather()
        return (safetensors.torch.load(draft.read(f"shared-{job}.safetensors")) for job in jobs)
