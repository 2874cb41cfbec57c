"""Find a model's decoder, layers and readout by structure, and prove them against its own logits.

Configs mislead: Gemma 3 ignores its softcap and PaliGemma2 applies it. So the config only suggests candidates,
and the one that reproduces the logits wins. A model that none reproduces is refused.
"""

from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from actcache.runtime.errors import ActcacheError
from actcache.runtime.hashes import digest
from actcache.store.readout import Readout, Reference

REFERENCE_TOKENS = 512


class Anatomy(NamedTuple):
    """The paths of the parts within the model."""

    decoder: str
    layers: str
    norm: str


def find_anatomy(module: Any, layers: int) -> Anatomy:
    decoder = module.get_decoder()
    paths = {child: path for path, child in module.named_modules()}
    stacks = [child for child in decoder.children() if isinstance(child, nn.ModuleList) and len(child) == layers]
    norms = [child for child in decoder.children() if "norm" in type(child).__name__.lower()]
    if len(stacks) != 1 or not norms:
        raise unsupported(module, f"its decoder is not one list of {layers} layers and a final norm")
    return Anatomy(paths[decoder], paths[stacks[0]], paths[norms[-1]])


def prove_readout(module: Any, norm: Any, states: Tensor, logits: Tensor) -> Readout:
    """The readout that turns `states`, the final norm's input, into the model's own `logits`."""
    head, config, width = module.get_output_embeddings(), module.config.get_text_config(), states.shape[-1]
    if not isinstance(head, nn.Linear) or head.in_features != width:
        raise unsupported(module, "its head is not one linear map from the final state")
    # The likeliest tokens show a softcap best; the evenly spaced ones stand for the rest.
    spaced = torch.linspace(0, logits.shape[1] - 1, REFERENCE_TOKENS).long()
    tokens = torch.cat([spaced, logits.topk(8).indices.flatten().cpu()]).unique()
    reference = Reference(states.cpu().clone(), tokens, logits.cpu()[:, tokens].float())
    weight, bias = head.weight.detach().cpu(), _vector(head, "bias", head.out_features, 0.0)
    gain, shift = _vector(norm, "weight", width, 1.0), _vector(norm, "bias", width, 0.0)
    eps = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", None) or 1e-5
    softcaps = {0.0, float(getattr(config, "final_logit_softcapping", None) or 0)}
    scales = {
        1.0,
        getattr(config, "logit_scale", None) or 1.0,
        1 / (getattr(config, "logits_scaling", None) or 1),
    }
    candidates = [
        Readout(weight, scale * bias, scale * (gain + offset), scale * shift, centred, eps, softcap, reference)
        for offset, centred, softcap, scale in product((0, 1), (False, True), softcaps, scales)
    ]
    best = min(candidates, key=Readout.reference_error)
    if not best.matches_reference():
        gap = f"{best.reference_error():.2%}"
        raise unsupported(module, f"its final norm and head miss its own logits by {gap}")
    return best


def weights_digest(module: nn.Module) -> str:
    """Changes with any weight, and is the same in float32 and bfloat16. Only row sums leave the device."""
    sums = (
        torch.atleast_2d(weight.detach().bfloat16().view(torch.int16)).flatten(1).sum(1, dtype=torch.int32)
        for weight in module.parameters()
    )
    # Sorted, because transformers renames and reorders parameters between versions.
    return digest(*sorted(digest(rows.cpu().numpy().tobytes()).encode() for rows in sums))


def unsupported(module: nn.Module, reason: str) -> ActcacheError:
    return ActcacheError(f"{type(module).__name__} is not supported: {reason}")


def _vector(module: nn.Module, name: str, size: int, default: float) -> Tensor:
    value = getattr(module, name, None)
    return torch.full((size,), default) if value is None else value.detach().float().cpu()
