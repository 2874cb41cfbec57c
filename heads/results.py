"""A prediction's fields, in Laya Vision's published schema."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from actcache.heads.questions import Question

DECIMALS = 4
DTYPE_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def describe_answer(question: Question, probabilities: list[float], truncated: dict[str, Any] | None) -> dict[str, Any]:
    """`probabilities` are in the labels' own order."""
    answer: dict[str, Any] = {"type": question.type}
    if question.type == "choice":
        answer["choice"] = question.names[probabilities.index(max(probabilities))]
    elif question.type == "score":
        expected_level = sum(level * probability for level, probability in enumerate(probabilities))
        answer["score"] = round(expected_level, DECIMALS)
        answer["legend"] = dict(zip(question.names, question.descriptions, strict=True))
    if question.type == "noul":
        answer["noul"] = round(probabilities[question.names.index("true")], DECIMALS)
        answer["confidence"] = round(max(probabilities), DECIMALS)
    else:
        rounded = [round(probability, DECIMALS) for probability in probabilities]
        answer["probabilities"] = dict(zip(question.names, rounded, strict=True))
        answer["confidence"] = round(_confidence(probabilities), DECIMALS)
    if truncated:
        answer["truncated"] = truncated
    return answer


def digest_ids(rows: Sequence[np.ndarray]) -> str:
    """SHA-256 over each row's length, as 8 bytes, and its token ids, as 4 bytes each."""
    hashed = hashlib.sha256()
    for ids in rows:
        hashed.update(len(ids).to_bytes(8, "little"))
        hashed.update(ids.astype("<i4").tobytes())
    return hashed.hexdigest()


def _confidence(probabilities: list[float]) -> float:
    """One less the entropy, as a share of the most that it could be."""
    if len(probabilities) == 1:
        return 1.0
    entropy = -sum(probability * math.log(probability) for probability in probabilities if probability > 0)
    return min(max(1 - entropy / math.log(len(probabilities)), 0.0), 1.0)
