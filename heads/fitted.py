"""What training and calibration leave with a head, beside its weights: temperatures, and the data that it has seen."""

from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from actcache.heads.datasets import Query, input_digests, origins_of
from actcache.heads.settings import TYPES
from actcache.stats.seen import Seen


@dataclass(repr=False)
class Training:
    temperatures: dict[str, float] = field(default_factory=lambda: dict.fromkeys(TYPES, 1.0))
    """By type. A key such as "choice:3-5" holds for that many options, and comes first."""
    seen: Seen = field(default_factory=Seen)
    """What trained or validated the head."""
    calibrated_on: Seen = field(default_factory=Seen)
    """What every call of `calibrate` has used."""
    summary: dict[str, Any] = field(default_factory=dict)
    """The options of training, and its last validation scores."""

    def __repr__(self) -> str:
        temperatures = ", ".join(f"{kind} {value:.2f}" for kind, value in self.temperatures.items())
        return f"<Training with temperatures {temperatures}>"

    @property
    def test_groups(self) -> list[str]:
        """Those that training kept for `evaluate`."""
        return self.seen.test_groups

    def unseen(self, queries: list[Query], *, calibrated: bool = True) -> list[Query]:
        """The queries that the head was not trained on, nor, if `calibrated`, calibrated on."""
        origins = origins_of(queries)
        inputs = input_digests(queries)
        is_seen = np.zeros(len(queries), bool)
        for seen in [self.seen, self.calibrated_on] if calibrated else [self.seen]:
            is_seen |= seen.has_examples(origins)
            is_seen |= seen.has_prefixes(inputs)
            is_seen |= _has_instructions(seen, queries)
        return list(compress(queries, ~is_seen))

    def to_json(self) -> dict[str, Any]:
        return {
            "temperatures": self.temperatures,
            "summary": self.summary,
            "seen": _seen_to_json(self.seen),
            "calibrated_on": _seen_to_json(self.calibrated_on),
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any], version: int) -> "Training":
        if version == 1:  # It lists groups and subjects together.
            seen = Seen(groups=fields["seen"], test_groups=fields["test_groups"])
            calibrated_on = Seen(groups=fields["calibrated_on"])
        else:
            seen = _seen_from_json(fields["seen"])
            calibrated_on = _seen_from_json(fields["calibrated_on"])
        return cls(fields["temperatures"], seen=seen, calibrated_on=calibrated_on, summary=fields["summary"])


def _has_instructions(seen: Seen, queries: list[Query]) -> np.ndarray:
    """Format 1 knows a question about an empty state by its instructions alone, whatever group it is given now."""
    names = set(seen.groups)
    test_groups = set(seen.test_groups)

    def is_known(query: Query) -> bool:
        is_empty = not query.state.images and not query.state.text
        return is_empty and query.default_group in names and query.group not in test_groups

    return np.array([is_known(query) for query in queries], bool)


def _seen_to_json(seen: Seen) -> dict[str, Any]:
    return seen.to_json() | {"prefixes": seen.to_bytes().hex()}


def _seen_from_json(fields: dict[str, Any]) -> Seen:
    return Seen.from_stored(fields, bytes.fromhex(fields["prefixes"]))
