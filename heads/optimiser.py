"""What trains, where it starts, and how it steps.

SOAP steps the head's matrices and AdamW the rest. Both work on float32 master copies, since bfloat16 would round a
small step away.
"""

import math
from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor, nn

from actcache.heads.datasets import Query
from actcache.heads.head import Head
from actcache.heads.sequences import Order
from actcache.heads.settings import TYPES, TrainSettings
from actcache.heads.soap import Soap
from actcache.runtime.errors import ActcacheError
from actcache.tracing.anatomy import find_tower
from actcache.tracing.features import ImageFeatures

WEIGHT_DECAY = 0.01
GRADIENT_CLIP = 1.0
WARM_UP_SHARE = 0.03
FINAL_RATE_SHARE = 0.1
CENTRING_QUESTIONS = 48


class Optimiser:
    def __init__(self, head: Head, settings: TrainSettings) -> None:
        self.backbone_parameters = unfreeze(head, settings)
        head_parameters = {f"network.{name}": value for name, value in head.network.named_parameters()}
        self.parameters = head_parameters | self.backbone_parameters
        # A float32 parameter shares its memory with its master.
        self.masters = {name: value.detach().float() for name, value in self.parameters.items()}

        matrices = [name for name, value in head_parameters.items() if _is_full_matrix(value)]
        vectors = [name for name in head_parameters if name not in matrices]
        soap = Soap([self.masters[name] for name in matrices], settings.head_rate, WEIGHT_DECAY)
        adam_groups = [
            {"params": [self.masters[name] for name in vectors], "lr": settings.head_rate},
            {"params": [self.masters[name] for name in self.backbone_parameters], "lr": settings.backbone_rate},
        ]
        adam = torch.optim.AdamW(adam_groups, weight_decay=WEIGHT_DECAY, fused=True)
        self.optimisers = [soap, adam]
        self.peak_rates = [(group, group["lr"]) for group in soap.param_groups + adam.param_groups]
        self.moments = {name: (soap if name in matrices else adam).state[value] for name, value in self.masters.items()}

    def accumulate_gradients(self) -> None:
        """Move the gradients of a backward pass onto the masters, where they add up."""
        for name, parameter in self.parameters.items():
            if parameter.grad is None:
                continue
            gradient = parameter.grad
            parameter.grad = None
            master = self.masters[name]
            if master.grad is None:
                master.grad = gradient.float()
            else:
                master.grad.add_(gradient)

    def step(self, done: int, steps: int) -> float:
        """Take the step after `done` of `steps`, unless the gradient is not finite. Returns the gradient's norm."""
        for group, peak_rate in self.peak_rates:
            group["lr"] = peak_rate * _rate_share(done, steps)
        norm = nn.utils.clip_grad_norm_(self.masters.values(), GRADIENT_CLIP)
        if norm.isfinite():
            for optimiser in self.optimisers:
                optimiser.step()
                optimiser.zero_grad()
        self._copy_masters_back()
        return norm.item()

    def state(self) -> dict[str, Tensor]:
        """Each master under its parameter's name, and each of its moments under `name:moment`."""
        state = dict(self.masters)
        for name, moments in self.moments.items():
            state |= {f"{name}:{moment}": value for moment, value in moments.items()}
        return {key: value.cpu() for key, value in state.items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        for key, value in state.items():
            name, _, moment = key.partition(":")
            if moment:
                self.moments[name][moment] = value.to(self.masters[name].device)
            else:
                self.masters[name].copy_(value)
        self._copy_masters_back()

    @torch.no_grad()
    def _copy_masters_back(self) -> None:
        for name, parameter in self.backbone_parameters.items():
            if parameter.dtype != torch.float32:
                parameter.copy_(self.masters[name])


def _is_full_matrix(parameter: Tensor) -> bool:
    """The type embeddings and the scorer's last weight are only a few vectors."""
    return parameter.ndim == 2 and min(parameter.shape) > len(TYPES)


def _rate_share(done: int, steps: int) -> float:
    """Of the peak rate: a linear warm-up, times a cosine that falls to `FINAL_RATE_SHARE`."""
    warm_up = min(1, (done + 1) / max(WARM_UP_SHARE * steps, 1))
    cosine = (1 + math.cos(math.pi * done / steps)) / 2
    return warm_up * (FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * cosine)


@torch.no_grad()
def centre_type_embeddings(head: Head, drawn: Iterable[tuple[Query, Order]], features: ImageFeatures) -> None:
    """Start each type's embedding at minus the mean state of its markers.

    Every marker is the same token, so nine tenths of its state's length is common to all. From a random start the
    head's norms see little else, and training stays at chance for hundreds of steps.
    """
    pairs = list(islice(drawn, CENTRING_QUESTIONS))
    rows = [head.row(query, order, features) for query, order in pairs]
    row_states = head.tracer.last_states(rows, features)
    means = [states[row.markers].float().mean(0) for (_, row), states in zip(rows, row_states, strict=True)]
    for embedding, kind in zip(head.network.type_emb.weight, TYPES, strict=True):
        of_type = [mean for mean, (query, _) in zip(means, pairs, strict=True) if query.question.type == kind]
        embedding.copy_(-torch.stack(of_type or means).mean(0))


def unfreeze(head: Head, settings: TrainSettings) -> dict[str, nn.Parameter]:
    """The backbone's parameters that train. The vision tower's never do."""
    backbone = head.backbone
    module = backbone.module
    layers = module.get_submodule(backbone.anatomy.layers)
    trained_layers = []
    if settings.train == "full":
        trained_layers = list(layers)
        module.requires_grad_(True)
        if backbone.checkpoint.sees_images:
            tower = find_tower(module)
            if not tower:
                raise ActcacheError(f"cannot find the vision tower of {backbone.checkpoint.name}; use --train last-n")
            module.get_submodule(tower).requires_grad_(False)
    elif settings.train == "last-n":
        trained_layers = list(layers[-settings.last_n :])
        for part in [*trained_layers, module.get_submodule(backbone.anatomy.norm)]:
            part.requires_grad_(True)
    if settings.checkpointing:
        module.activation_checkpointing_enable()
        module.disable_input_require_grads()  # Or the frozen layers below would be differentiated too.
        for layer in trained_layers:
            layer.training = True  # Checkpointing needs this of the layer alone. Its children keep dropout off.
    return {name: value for name, value in module.named_parameters() if value.requires_grad}
