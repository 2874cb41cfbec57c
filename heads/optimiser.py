"""SOAP for the head's matrices and AdamW for the rest, on float32 copies, since bfloat16 rounds a small step away."""

import math
from collections.abc import Iterable
from itertools import islice

import torch
from torch import Tensor, nn

from actcache.heads.datasets import Item
from actcache.heads.laya import Head, Order
from actcache.heads.settings import TYPES, TrainSettings
from actcache.heads.soap import Soap
from actcache.runtime.errors import ActcacheError
from actcache.tracing.anatomy import find_tower
from actcache.tracing.features import ImageFeatures

WEIGHT_DECAY = 0.01
GRADIENT_CLIP = 1.0
WARM_UP = 0.03
CENTRING_QUESTIONS = 48


class Optimiser:
    def __init__(self, head: Head, settings: TrainSettings) -> None:
        self.backbone = unfreeze(head, settings)
        self.live = {f"network.{name}": value for name, value in head.network.named_parameters()} | self.backbone
        self.masters = {name: value.detach().float() for name, value in self.live.items()}  # A float32 one is its own.
        own = {name: value for name, value in self.masters.items() if name not in self.backbone}
        matrices = {name: value for name, value in own.items() if value.ndim == 2 and min(value.shape) > len(TYPES)}
        groups = [
            {"params": [value for name, value in own.items() if name not in matrices], "lr": settings.head_rate},
            {"params": [self.masters[name] for name in self.backbone], "lr": settings.backbone_rate},
        ]
        soap = Soap(matrices.values(), settings.head_rate, WEIGHT_DECAY)
        adam = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)
        self.rules = soap, adam
        self.rates = [(group, group["lr"]) for rule in self.rules for group in rule.param_groups]
        self.moments = {name: (soap if name in matrices else adam).state[value] for name, value in self.masters.items()}

    def gather(self) -> None:
        """Move the gradients of a backward pass onto the copies, where they add up."""
        for name, value in self.live.items():
            if (gradient := value.grad) is not None:
                master, value.grad = self.masters[name], None
                master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)

    def step(self, done: int, steps: int) -> float:
        """Returns the gradient's norm. The rate warms up, and then falls along a cosine to a tenth."""
        factor = min(1, (done + 1) / max(WARM_UP * steps, 1)) * (0.1 + 0.45 * (1 + math.cos(math.pi * done / steps)))
        for group, rate in self.rates:
            group["lr"] = rate * factor
        norm = nn.utils.clip_grad_norm_(self.masters.values(), GRADIENT_CLIP)
        for rule in self.rules if norm.isfinite() else ():
            rule.step()
            rule.zero_grad()
        self._publish()
        return norm.item()

    def state(self) -> dict[str, Tensor]:
        moments = {f"{name}:{key}": value for name, state in self.moments.items() for key, value in state.items()}
        return {name: value.cpu() for name, value in (self.masters | moments).items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        for full, value in state.items():
            name, _, key = full.partition(":")
            if key:
                self.moments[name][key] = value.to(self.masters[name].device)
            else:
                self.masters[name].copy_(value)
        self._publish()

    @torch.no_grad()
    def _publish(self) -> None:
        for name, value in self.backbone.items():
            if value.dtype != torch.float32:
                value.copy_(self.masters[name])


@torch.no_grad()
def centre(head: Head, drawn: Iterable[tuple[Item, Order]], features: ImageFeatures) -> None:
    """Start each type's embedding at minus the mean state of its markers.

    Every marker is the same token, so nine tenths of its state's length is common to all. From a random start the
    head's norms see little else, and training stays at chance for hundreds of steps.
    """
    pairs = list(islice(drawn, CENTRING_QUESTIONS))
    shown = [head.show(item, order, features) for item, order in pairs]
    means = {at: h[shown[at].row.markers].float().mean(0) for at, h in enumerate(head.reader.read(shown, features))}
    for embedding, kind in zip(head.network.type_emb.weight, TYPES, strict=True):
        own = [mean for at, mean in means.items() if pairs[at][0].question.type == kind]
        embedding.copy_(-torch.stack(own or list(means.values())).mean(0))


def unfreeze(head: Head, settings: TrainSettings) -> dict[str, nn.Parameter]:
    """The backbone's parameters that train. The vision tower's never do."""
    backbone, module = head.backbone, head.backbone.module
    layers = module.get_submodule(backbone.anatomy.layers)
    training = {"head": [], "last-n": layers[-settings.last_n :], "full": layers}[settings.train]
    if settings.train == "full":
        module.requires_grad_(True)
        if backbone.checkpoint.sees_images:
            if not (tower := find_tower(module)):
                raise ActcacheError(f"cannot find the vision tower of {backbone.checkpoint.name}; use --train last-n")
            module.get_submodule(tower).requires_grad_(False)
    elif settings.train == "last-n":
        for part in (*training, module.get_submodule(backbone.anatomy.norm)):
            part.requires_grad_(True)
    if settings.checkpointing:
        module.activation_checkpointing_enable()
        module.disable_input_require_grads()  # Or the frozen layers below would be differentiated too.
        for layer in training:
            layer.training = True  # Checkpointing needs this of the layer alone. Its children keep dropout off.
    return {name: value for name, value in module.named_parameters() if value.requires_grad}
