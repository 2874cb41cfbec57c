"""How likely the model was to say the tokens that all of a prompt's labels begin with, which extraction added.

`eval` reads that from the states before the answer. A cache of last positions has none, so it is worked out here.
"""

from collections.abc import Iterator

import numpy as np

from actcache.store.readout import Readout
from actcache.tracing.prompts import Prompt
from actcache.tracing.runner import PromptStates

Fields = dict[str, object]


def last_with_lead(prompt: Prompt, _: object) -> np.ndarray:
    """The last position, and those that predict the lead."""
    lead = prompt.choices.lead if prompt.choices else []
    return np.arange(len(prompt) - 1 - len(lead), len(prompt))


def score_leads(batch: list[PromptStates], readout: Readout) -> Iterator[tuple[PromptStates, Fields]]:
    """Each prompt with its last position alone, and the lead's columns of its example. The final stage comes last."""
    before = np.concatenate([each.nodes[:-1] for each in batch])
    if len(before):
        probabilities = readout(batch[0].states[-1, before, : len(readout.gain)]).softmax(1)
    start = 0
    for each in batch:
        fields: Fields = {}
        if lead := each.prompt.choices and each.prompt.choices.lead:
            own = probabilities[start : start + len(lead)]
            start += len(lead)
            rivals = (best for best, token in zip(own.argmax(1).tolist(), lead, strict=True) if best != token)
            fields = {"lead_probability": own[range(len(lead)), lead].prod().item(), "lead_rival": next(rivals, None)}
        elif each.prompt.choices:
            fields = {"lead_probability": 1.0}
        yield each._replace(positions=each.positions[-1:], nodes=each.nodes[-1:]), fields
