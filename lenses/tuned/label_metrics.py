"""What one distribution says of a multiple-choice answer, under the names that VLM-MCQA gives these metrics."""

from collections import defaultdict
from typing import Any

import pyarrow as pa
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from actcache.lenses.tuned.vocabulary import Vocabulary

LOGIT_BYTES = 1 << 28
ID_COLUMNS = ("label_ids", "content_ids", "letter_ids")


def measure_labels(
    z: Float[Tensor, "variants d"], choices: list[dict[str, Any]], vocabulary: Vocabulary
) -> list[dict[str, Any]]:
    """Each variant's metrics, from its standardised state and its row of `cache.choices`."""
    # Variants with the same numbers of ids go through together.
    by_shape = defaultdict(list)
    for place, row in enumerate(choices):
        shape = tuple(len(row[name] or ()) for name in ID_COLUMNS)
        by_shape[shape].append(place)
    block_size = max(1, LOGIT_BYTES // (4 * len(vocabulary)))
    measured: dict[int, dict[str, Any]] = {}
    for members in by_shape.values():
        given = [name for name in ("correct_index", *ID_COLUMNS) if choices[members[0]][name] is not None]
        for start in range(0, len(members), block_size):
            places = members[start : start + block_size]
            logits = torch.cat([tile.logits(z[places]) for tile in vocabulary.tiles()], 1)
            ids = {name: torch.tensor([choices[place][name] for place in places], device=z.device) for name in given}
            columns = {name: values.tolist() for name, values in _metrics(logits, **ids).items()}
            measured.update(zip(places, pa.table(columns).to_pylist(), strict=True))
    return [measured[place] for place in range(len(choices))]


def _metrics(
    logits: Float[Tensor, "variants vocabulary"],
    correct_index: Int[Tensor, "variants"],
    label_ids: Int[Tensor, "variants options"],
    content_ids: Int[Tensor, "variants options"] | None = None,
    letter_ids: Int[Tensor, "variants options"] | None = None,
) -> dict[str, Tensor]:
    """This overwrites `logits`."""
    correct_column = rearrange(correct_index, "variants -> variants 1")

    def correct(values: Tensor) -> Tensor:
        return values.gather(1, correct_column)[:, 0]

    def best_wrong(values: Tensor) -> Tensor:
        return values.scatter(1, correct_column, -torch.inf).amax(1)

    labels = logits.gather(1, label_ids)
    probabilities = (labels - logits.logsumexp(1, keepdim=True)).exp()
    restricted = labels.softmax(1)
    best_label, second_label = labels.topk(2).values.T
    metrics = {
        "label_logits": labels,
        "predicted_index": labels.argmax(1),
        "correct": labels.argmax(1) == correct_index,
        "correct_logit": correct(labels),
        "best_incorrect_logit": best_wrong(labels),
        "mean_label_logit": labels.mean(1),
        "margin": correct(labels) - best_wrong(labels),
        "top_gap": best_label - second_label,
        "restricted_probs": restricted,
        "correct_restricted_prob": correct(restricted),
        "label_mass_full": probabilities.sum(1),
        "correct_prob_full": correct(probabilities),
        "correct_rank_full": 1 + (logits > correct(labels)[:, None]).sum(1),
    }
    if content_ids is not None:
        contents = logits.gather(1, content_ids)
        metrics["content_logits"] = contents
        metrics["content_margin"] = correct(contents) - best_wrong(contents)
        metrics["content_restricted_prob"] = correct(contents.softmax(1))
    if letter_ids is not None:
        letters = logits.gather(1, letter_ids)
        requested = (labels.logsumexp(1) - letters.logsumexp(1)).sigmoid()
        metrics["default_logits"] = letters
        metrics["default_mass_8way"] = 1 - requested
        metrics["requested_mass_8way"] = requested
        metrics["requested_correct_minus_position_default"] = correct(labels) - correct(letters)
    best_other, best_other_id = logits.scatter_(1, label_ids, -torch.inf).max(1)
    metrics["global_top_is_label"] = best_label >= best_other
    metrics["top_non_label_id"] = best_other_id
    metrics["top_non_label_logit"] = best_other
    return metrics
