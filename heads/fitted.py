"""What training and calibration leave with a head, beside its weights."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from actcache.heads.datasets import Query, input_digests, origins_of
from actcache.heads.settings import TYPES
from actcache.stats.seen import Seen


@dataclass
class Training:
    temperatures: dict[str, float] = field(default_factory=lambda: dict.fromkeys(TYPES, 1.0))
    """By type. A key such as "choice:3-5" holds for that many options, and comes first."""
    seen: Seen = field(default_factory=Seen)
    """What trained or validated the head."""
    calibrated_on: Seen = field(default_factory=Seen)
    """What every call of `calibrate` has used."""
    summary: dict[str, Any] = field(default_factory=dict)

    @property
    def test_groups(self) -> list[str]:
        """Those that training kept for `evaluate`."""
        return self.seen.test_groups

    def unseen(self, queries: list[Query], *, calibrated: bool = True) -> list[Query]:
        """The queries that the head was not trained on, nor, if `calibrated`, calibrated on."""
        origins = origins_of(queries)
        inputs = input_digests(queries)
        known = np.zeros(len(queries), bool)
        for seen in [self.seen, self.calibrated_on] if calibrated else [self.seen]:
            known |= seen.has_examples(origins) | seen.has_prefixes(inputs)
        return [query for query, is_known in zip(queries, known, strict=True) if not is_known]

    def to_json(self) -> dict[str, Any]:
        fields = {"temperatures": self.temperatures, "summary": self.summary}
        for name, seen in {"seen": self.seen, "calibrated_on": self.calibrated_on}.items():
            fields[name] = seen.to_json() | {"prefixes": seen.to_bytes().hex()}
        return fields

    @classmethod
    def from_json(cls, fields: dict[str, Any], version: int) -> "Training":
        if version == 1:  # It lists groups and subjects together.
            seen = Seen(groups=fields["seen"], test_groups=fields["test_groups"])
            calibrated_on = Seen(groups=fields["calibrated_on"])
        else:
            stored = fields["seen"], fields["calibrated_on"]
            seen, calibrated_on = (Seen.from_stored(each, bytes.fromhex(each["prefixes"])) for each in stored)
        return cls(fields["temperatures"], seen, calibrated_on, fields["summary"])
