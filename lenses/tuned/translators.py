"""The learnt part of a tuned lens: for each stage, the affine map `h + h W' + b`."""

from typing import NamedTuple

import safetensors.torch
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional


class Translator(NamedTuple):
    weight: Float[Tensor, "d d"]
    bias: Float[Tensor, "d"]

    @classmethod
    def zero(cls, width: int) -> "Translator":
        return cls(torch.zeros(width, width), torch.zeros(width))

    def __call__(self, h: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
        h = h.float()
        return h + functional.linear(h, self.weight.to(h.device), self.bias.to(h.device))

    def to(self, device: torch.device | str) -> "Translator":
        return Translator(self.weight.to(device), self.bias.to(device))


Translators = dict[int, Translator | None]
"""By stage. None is the zero translator."""


def translators_to_bytes(translators: Translators) -> bytes:
    tensors = {}
    for stage, translator in translators.items():
        if translator is not None:
            tensors[f"{stage}.weight"] = translator.weight.contiguous()
            tensors[f"{stage}.bias"] = translator.bias.contiguous()
    return safetensors.torch.save(tensors)


def translators_from_bytes(content: bytes, stages: list[int]) -> Translators:
    tensors = safetensors.torch.load(content)
    translators: Translators = dict.fromkeys(stages)
    for stage in stages:
        if f"{stage}.bias" in tensors:
            translators[stage] = Translator(tensors[f"{stage}.weight"], tensors[f"{stage}.bias"])
    return translators
