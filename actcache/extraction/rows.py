"""From a traced batch to the rows of a cache's tables."""

import json

import numpy as np

from actcache.runtime.text.roles import TEMPLATE
from actcache.store.parts import CHOICE_COLUMNS
from actcache.store.prefixes import prompt_prefixes
from actcache.store.tensors import to_stored
from actcache.store.writer import StoredExample
from actcache.tracing.prompts import Prompt
from actcache.tracing.runner import PromptStates


def stored_examples_of(batch: list[tuple[PromptStates, dict[str, object]]]) -> list[StoredExample]:
    """Each prompt of the batch comes with any more fields of its example."""
    states = to_stored(batch[0][0].states)
    return [
        StoredExample(
            fields=_example_row(traced.prompt) | fields,
            tokens={name: column[traced.positions] for name, column in _token_rows(traced).items()},
            states=states,
            nodes=traced.nodes,
            thumbnails=traced.prompt.images.thumbnails if traced.prompt.images else {},
        )
        for traced, fields in batch
    ]


def _example_row(prompt: Prompt) -> dict[str, object]:
    example = prompt.example
    row: dict[str, object] = {
        "example_id": example.id,
        "digest": example.digest,
        "group": example.group,
        "images": [image.digest for image in example.images],
        "subjects": example.subjects + (prompt.images.pixel_digests if prompt.images else []),
        "columns": json.dumps(example.columns | example.class_names, ensure_ascii=False),
        "reply": prompt.reply,
        "finished": prompt.finished,
    }
    if prompt.choices:
        row |= {name: getattr(prompt.choices, name) for name in CHOICE_COLUMNS}
    return row


def _token_rows(traced: PromptStates) -> dict[str, np.ndarray]:
    """For every position of the prompt."""
    prompt = traced.prompt
    positions = np.arange(len(prompt))
    # A position predicts the next token only if it has not seen it, and if that token is text.
    predicts = traced.causal[:-1] & (prompt.roles[1:] >= TEMPLATE)
    images = [image.digest for image in prompt.example.images]
    owners, boxes = prompt.geometry()
    return {
        "position": positions,
        "token_id": prompt.ids,
        "role": prompt.roles,
        "last": positions == len(prompt) - 1,
        "causal": traced.causal,
        "next_token_id": np.append(np.where(predicts, prompt.ids[1:], -1), -1),
        "trainable": prompt.trainable(),
        "generated": positions >= len(prompt) - prompt.generated,
        "image": owners,
        "box": boxes,
        "prefix": prompt_prefixes(prompt.ids, prompt.roles, traced.causal, images, prompt.image_starts),
    }
