"""The fields that make a record a multiple-choice question: `labels`, `correct_index` and `option_contents`."""

from typing import Any, NamedTuple

from actcache.data.fields import as_index, as_list
from actcache.runtime.errors import ActcacheError


class Choices(NamedTuple):
    labels: list[str]
    correct: int
    options: list[str]
    """Empty if the record does not give them."""


def parse_choices(record: dict[str, Any]) -> Choices | None:
    if record.get("labels") is None or record.get("correct_index") is None:
        return None
    labels = [str(label).strip() for label in as_list(record["labels"])]
    options = [str(option).strip() for option in as_list(record.get("option_contents"))]
    if len(labels) < 2 or "" in labels or len(set(labels)) < len(labels):
        raise ActcacheError('`labels` must be a list of two or more different labels, as in ["A", "B"]')
    if options and len(options) != len(labels):
        raise ActcacheError(f"it has {len(labels)} `labels` and {len(options)} `option_contents`")
    correct = as_index(record["correct_index"], len(labels), "`correct_index`")
    if (symbol := record.get("correct_symbol")) is not None and str(symbol).strip() != labels[correct]:
        raise ActcacheError(f"`correct_index` counts from 0 and so names {labels[correct]!r}, not {symbol!r}")
    return Choices(labels, correct, options)
