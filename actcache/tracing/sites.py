"""One name, on every family, for the places that an intervention reads and writes."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from actcache.runtime.errors import ActcacheError
from actcache.tracing.backbone import Backbone

# In each list, the first name that a layer has. Gemma normalises an update before adding it.
ATTENTION = ("self_attn", "attn", "attention", "self_attention")
MLP = ("mlp", "feed_forward")
SANDWICH = ("post_attention_layernorm", "post_feedforward_layernorm")


@dataclass(frozen=True)
class Sites:
    """A sequence of tensors that exist while a trace runs. As in nnsight, go through them in the model's order."""

    noun: str
    envoys: list[Any]
    side: str

    def __len__(self) -> int:
        return len(self.envoys)

    def __getitem__(self, number: int) -> Float[Tensor, "records tokens d"]:
        value = getattr(self._envoy(number), self.side)
        return value[0] if isinstance(value, tuple) else value

    def __setitem__(self, number: int, h: Float[Tensor, "records tokens d"]) -> None:
        envoy, old = self._envoy(number), self[number]
        if h.shape != old.shape:
            raise ActcacheError(f"{self.noun} {number} has shape {tuple(old.shape)} here, not {tuple(h.shape)}")
        value = getattr(envoy, self.side)
        setattr(envoy, self.side, (h.to(old), *value[1:]) if isinstance(value, tuple) else h.to(old))

    def _envoy(self, number: int) -> Any:
        if not self.envoys:
            raise ActcacheError("this model's layers do not add one attention and one MLP update; use model.layers")
        if not -len(self) <= number < len(self):
            raise ActcacheError(f"{self.noun} {number} does not exist: the model has 0 to {len(self) - 1}")
        return self.envoys[number]


def find_updates(model: Backbone, stages: Sites, ids: Tensor) -> tuple[Sites, Sites]:
    """Each layer's attention and MLP outputs, if a stage plus those two is seen to be the next stage."""
    pairs, nothing = [_parts(model, number) for number in range(len(model.layers))], Sites("layer", [], "output")
    if not all(pairs):
        return nothing, nothing
    attention, mlp = (Sites("layer", [pair[slot] for pair in pairs], "output") for slot in (0, 1))
    seen = []
    with torch.no_grad(), model.envoy.trace(input_ids=ids, attention_mask=torch.ones_like(ids)):
        seen.append(stages[0].float() + attention[0] + mlp[0])
        seen.append(stages[1])
    return (attention, mlp) if (seen[0] - seen[1].to(seen[0])).norm() <= 2e-2 * seen[0].norm() else (nothing, nothing)


def _parts(model: Backbone, number: int) -> list[Any]:
    children = dict(model.module.get_submodule(model.anatomy.layers)[number].named_children())
    plain = [next((name for name in names if name in children), "") for names in (ATTENTION, MLP)]
    names = SANDWICH if SANDWICH[1] in children else plain
    return [getattr(model.layers[number], name) for name in names] if all(names) else []
