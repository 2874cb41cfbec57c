"""The readout: what turns a state into logits.

    logits = softcap(W (gain * standardise(h) + shift) + bias)

Every family's final norm and head are brought to this one form, so that nothing downstream knows families.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import safetensors.torch
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from actcache.runtime.hashes import digest
from actcache.runtime.products import full_precision, multiply

# Of the logits' size. The model rounds its own at every step; this readout computes in float32.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 2e-2}


class Reference(NamedTuple):
    """A few final states with some of the logits that the model itself gave for them."""

    states: Float[Tensor, "n d"]
    tokens: Int[Tensor, "k"]
    logits: Float[Tensor, "n k"]


@dataclass(frozen=True, eq=False, repr=False)
class Readout:
    weight: Float[Tensor, "vocabulary d"]
    bias: Float[Tensor, "vocabulary"]
    gain: Float[Tensor, "d"]
    shift: Float[Tensor, "d"]
    centred: bool
    """Whether the norm subtracts the mean, as LayerNorm does and RMSNorm does not."""
    eps: float
    softcap: float
    """0 for none."""
    reference: Reference

    @full_precision()
    def __call__(self, h: Float[Tensor, "... d"]) -> Float[Tensor, "... vocabulary"]:
        """Logits in float32, on the device of `h`."""
        weight, bias, gain, shift = self._parameters(h.device)
        normed = self.standardise(h) * gain + shift
        if torch.is_grad_enabled():
            return self._cap(functional.linear(normed, weight, bias))
        logits = multiply(normed.reshape(-1, len(gain)), weight.T).add_(bias)
        return self._cap(logits.view(*h.shape[:-1], len(bias)))

    def standardise(self, h: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
        """The final norm, before its gain and shift."""
        norm = functional.layer_norm if self.centred else functional.rms_norm
        return norm(h.float(), self.gain.shape, eps=self.eps)

    def of_tokens(self, tokens: Tensor | list[int]) -> "Readout":
        """A readout that gives only these tokens' logits."""
        return replace(self, weight=self.weight[tokens], bias=self.bias[tokens])

    def reference_error(self) -> float:
        states, tokens, logits = self.reference
        ours = self.of_tokens(tokens)(states)
        return ((ours - logits).norm() / logits.norm()).item()

    def matches_reference(self) -> bool:
        return self.reference_error() <= TOLERANCES[self.reference.states.dtype]

    @cached_property
    def digest(self) -> str:
        """Of the parameters. The reference logits vary with the hardware, and check themselves."""
        return digest(*(tensor.flatten().view(torch.uint8).numpy().data for tensor in self._tensors().values()))

    def to_bytes(self) -> bytes:
        reference = {f"reference.{name}": value.contiguous() for name, value in self.reference._asdict().items()}
        return safetensors.torch.save(self._tensors() | reference)

    @classmethod
    def from_bytes(cls, content: bytes) -> "Readout":
        tensors = safetensors.torch.load(content)
        reference = Reference(*(tensors.pop(f"reference.{name}") for name in Reference._fields))
        centred = bool(tensors.pop("centred").item())
        eps = tensors.pop("eps").item()
        softcap = tensors.pop("softcap").item()
        return cls(**tensors, centred=centred, eps=eps, softcap=softcap, reference=reference)

    def _cap(self, logits: Tensor) -> Tensor:
        return self.softcap * torch.tanh(logits / self.softcap) if self.softcap else logits

    def _tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "reference"}
        return {
            name: value.contiguous() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
            for name, value in values.items()
        }

    def _parameters(self, device: torch.device) -> list[Tensor]:
        if device not in self._copies:
            parameters = self.weight, self.bias, self.gain, self.shift
            with torch.inference_mode(False):  # The copies outlive the call, and may later meet autograd.
                self._copies[device] = [value.to(device, torch.float32) for value in parameters]
        return self._copies[device]

    @cached_property
    def _copies(self) -> dict[torch.device, list[Tensor]]:
        return {}
