"""The one rule for what a fit has seen, so that no lens or head is scored on its own training data.

An example has been seen if the fit had its group, or any of its images, its document or its whole text. Within an
example that has not, a state has been seen if the fit had its whole prefix: a chat template's opening gives the same
states in every prompt. For a head, the prefix is the whole input.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from actcache.stats.splits import Origins, Split

PREFIXES_FILE = "prefixes.bin"
PREFIX_DTYPE = "<u8"


@dataclass(frozen=True, eq=False)
class Seen:
    groups: list[str] = field(default_factory=list)
    """Those that trained or validated."""
    subjects: list[str] = field(default_factory=list)
    """Their subjects, which other data may group under other names. One that names its group is listed there alone."""
    test_groups: list[str] = field(default_factory=list)
    shared: list[str] = field(default_factory=list)
    """The subjects that `--split-by-group` let the test groups have too."""
    prefixes: np.ndarray | None = field(default_factory=lambda: np.empty(0, PREFIX_DTYPE))
    """Sorted digests. None where a file of format 1 did not record them."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Seen) and self.to_json() == other.to_json() and self.to_bytes() == other.to_bytes()

    @classmethod
    def of(cls, origins: Origins, split: Split, prefixes: np.ndarray) -> "Seen":
        """`prefixes` are those of the training and validation groups."""
        groups = sorted(split.training + split.validation)
        subjects = set(origins.subjects_of(groups))
        return cls(
            groups=groups,
            subjects=sorted(subjects.difference(groups)),
            test_groups=sorted(split.test),
            shared=sorted(subjects.intersection(origins.subjects_of(split.test))),
            prefixes=np.unique(prefixes),
        )

    def __or__(self, later: "Seen") -> "Seen":
        """What two fits have seen between them. A subject stays shared only if each fit that saw it allowed that."""
        groups = {*self.groups, *later.groups}
        shared = {*self.shared, *later.shared}
        for fit in (self, later):
            shared -= {*fit.groups, *fit.subjects}.difference(fit.shared)
        recorded = [fit.prefixes for fit in (self, later) if fit.prefixes is not None]
        return Seen(
            groups=sorted(groups),
            subjects=sorted({*self.subjects, *later.subjects}),
            test_groups=sorted({*self.test_groups, *later.test_groups} - groups),
            shared=sorted(shared),
            prefixes=np.unique(np.concatenate(recorded)) if len(recorded) == 2 else None,
        )

    def has_examples(self, origins: Origins) -> np.ndarray:
        """For each example, whether the fit has seen its group or one of its subjects."""
        names = self.groups + self.subjects
        by_subject = origins.about(names)
        if self.shared:
            unshared = list(set(names).difference(self.shared))
            by_subject = np.where(origins.in_groups(self.test_groups), origins.about(unshared), by_subject)
        return origins.in_groups(self.groups) | by_subject

    def has_prefixes(self, prefixes: np.ndarray) -> np.ndarray:
        """For each prefix, whether the fit is known to have seen it."""
        if self.prefixes is None:
            return np.zeros(len(prefixes), bool)
        return np.isin(prefixes, self.prefixes)

    def to_json(self) -> dict[str, Any]:
        """All but the prefixes, which `to_bytes` gives."""
        names = {name: value for name, value in vars(self).items() if name != "prefixes"}
        return names | {"has_prefixes": self.prefixes is not None}

    def to_bytes(self) -> bytes:
        return b"" if self.prefixes is None else self.prefixes.astype(PREFIX_DTYPE).tobytes()

    @classmethod
    def from_stored(cls, fields: dict[str, Any], prefixes: bytes) -> "Seen":
        # Format 1 shared subjects with the test groups unasked, so there they count as seen.
        format_1 = "has_prefixes" not in fields
        return cls(
            groups=fields["groups"],
            subjects=fields["subjects"],
            test_groups=fields["test_groups"],
            shared=[] if format_1 else fields["shared"],
            prefixes=np.frombuffer(prefixes, PREFIX_DTYPE) if fields.get("has_prefixes") else None,
        )
