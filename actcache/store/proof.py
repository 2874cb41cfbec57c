"""Find the readout that reproduces a model's own logits.

Configs mislead: Gemma 3 ignores its softcap and PaliGemma2 applies it. So the config only suggests candidates,
and the one that reproduces the logits wins. A model that none reproduces is refused.
"""

from itertools import product
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from actcache.runtime.errors import unsupported
from actcache.store.readout import Readout, Reference

REFERENCE_TOKENS = 512


class LiveModel(Protocol):
    """What is needed of a loaded model. It comes as a value, since nothing in this folder imports transformers."""

    module: Any
    final_norm: Any
    learnt: dict[Any, Any]

    def sample_outputs(self) -> tuple[Tensor, Tensor]:
        """The final norm's input and the logits, for a short text."""


def proved_readout(model: LiveModel) -> Readout:
    if "readout" not in model.learnt:
        with torch.inference_mode(False), torch.no_grad():
            model.learnt["readout"] = _best_readout(model.module, model.final_norm, *model.sample_outputs())
    return model.learnt["readout"]


def _best_readout(module: Any, norm: Any, states: Tensor, logits: Tensor) -> Readout:
    """The readout that turns `states`, the final norm's input, into the model's own `logits`."""
    head = module.get_output_embeddings()
    config = module.config.get_text_config()
    width = states.shape[-1]
    if not isinstance(head, nn.Linear) or head.in_features != width:
        raise unsupported(module, "its head is not one linear map from the final state")
    # The likeliest tokens show a softcap best; the evenly spaced ones stand for the rest.
    spaced = torch.linspace(0, logits.shape[1] - 1, REFERENCE_TOKENS).long()
    tokens = torch.cat([spaced, logits.topk(8).indices.flatten().cpu()]).unique()
    reference = Reference(states.cpu().clone(), tokens, logits.cpu()[:, tokens].float())
    # A copy, so that a capture's readout does not follow a later edit of the weights.
    weight = head.weight.detach().to("cpu", copy=True)
    bias = _vector(head, "bias", head.out_features, default=0.0)
    gain = _vector(norm, "weight", width, default=1.0)
    shift = _vector(norm, "bias", width, default=0.0)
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


def _vector(module: nn.Module, name: str, size: int, default: float) -> Tensor:
    value = getattr(module, name, None)
    return torch.full((size,), default) if value is None else value.detach().float().cpu()
