"""The one way in which a fit resumes: a finished stage is some files in the draft of the lens's folder.

The draft is named by a digest of all that decides the result, so only the same fit finds it. Ranks share the stages
out, and read each other's results from those same files.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import safetensors.torch
from torch import Tensor

from actcache.runtime.hashes import digest, digest_json
from actcache.runtime.outputs import Draft
from actcache.runtime.ranks import Ranks
from actcache.runtime.version import VERSION
from actcache.store.cache import Cache


def job_name(cache: Cache | None, options: Any) -> str:
    """The name of a fit's draft. `options` is all else, as JSON can hold it, that could change a stage's result."""
    if cache is None:
        return digest_json([VERSION, options])
    example_digests = "".join(cache.contents.examples["digest"].to_pylist())
    data = digest(example_digests.encode(), cache.rows.tobytes())
    return digest_json([VERSION, cache.header.fingerprint, data, options])


@dataclass(frozen=True)
class Checkpoints:
    draft: Draft | None
    """None for a fit that is not saved, which keeps nothing and has one rank."""
    ranks: Ranks
    files_of: Callable[[int], Iterable[str]]
    """The names of the files that hold a stage."""

    def stages_left(self, stages: list[int]) -> list[int]:
        """This rank's share of the stages, less those that are finished."""
        draft = self.draft
        share = self.ranks.share(stages)
        if draft is None:
            return list(share)
        return [stage for stage in share if not all(map(draft.has, self.files_of(stage)))]

    def write(self, stage: int, contents: Iterator[bytes]) -> None:
        """`contents` gives each of the stage's files in turn, so that only one is in memory."""
        if self.draft:
            for name in self.files_of(stage):
                self.draft.write(name, next(contents))

    def read(self, stage: int) -> list[bytes]:
        """What another rank, or an earlier run, wrote."""
        assert self.draft
        return [self.draft.read(name) for name in self.files_of(stage)]

    def map_over_ranks(self, work: Callable[[int], dict[str, Tensor]], jobs: range) -> Iterator[dict[str, Tensor]]:
        """As `map`, but each job is done by one rank, and every rank gets every result."""
        draft = self.draft
        if not draft or self.ranks.size == 1:
            return map(work, jobs)
        for job in self.ranks.share(jobs):
            draft.write(f"shared-{job}.safetensors", safetensors.torch.save(work(job)))
        self.ranks.gather()
        return (safetensors.torch.load(draft.read(f"shared-{job}.safetensors")) for job in jobs)
