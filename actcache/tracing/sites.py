"""One name, on every family, for the places that are read and edited.

    stage l ──► attention l (whose output projection takes the heads) ──► mlp l ──► stage l + 1

A stage and its layer's two updates sum to the next stage. Qwen3-VL also adds image features at its first layers.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from einops import rearrange
from torch import Tensor

from actcache.runtime.errors import ActcacheError
from actcache.runtime.options import public_names
from actcache.runtime.stages import SITE_KINDS


class Site(NamedTuple):
    kind: str
    layer: int

    @property
    def order(self) -> tuple[int, int]:
        """A key that sorts sites as the model reaches them, which is the order in which a trace must."""
        return self.layer, SITE_KINDS.index(self.kind)


@dataclass(frozen=True, repr=False)
class Sites:
    """One kind of site, by layer: tensors that exist while a trace runs, to read or to assign.

    Each is [records, tokens, d], or for heads [records, tokens, heads, head width]. As always in nnsight, go through
    them in the order in which the model reaches them.

    Example:
        >>> with model.trace("The capital of France is"):
        ...     model.mlp[3] = 0 * model.mlp[3]
        ...     final = model.stages[-1].save()
    """

    PUBLIC = ("kind",)
    __dir__ = public_names

    kind: str
    envoys: list[Any]
    """None for a layer that has no such site."""
    side: str
    """Whether the site is the envoy's "input" or its "output"."""
    heads: int | None = None

    def __repr__(self) -> str:
        return f"<{self.kind} sites 0 to {len(self) - 1}, to read or assign within a trace>"

    def __len__(self) -> int:
        return len(self.envoys)

    def __getitem__(self, layer: int) -> Tensor:
        value = getattr(self.envoy(layer), self.side)
        value = value[0] if isinstance(value, tuple) else value
        if self.heads:
            return rearrange(value, "records tokens (heads width) -> records tokens heads width", heads=self.heads)
        return value

    def __setitem__(self, layer: int, new: Tensor) -> None:
        old = self[layer]
        if new.shape != old.shape:
            raise ActcacheError(f"{self.kind} {layer} has shape {tuple(old.shape)} here, not {tuple(new.shape)}")
        new = new.to(old)
        if self.heads:
            new = rearrange(new, "records tokens heads width -> records tokens (heads width)")
        envoy = self.envoy(layer)
        value = getattr(envoy, self.side)
        setattr(envoy, self.side, (new, *value[1:]) if isinstance(value, tuple) else new)

    @property
    def layers(self) -> list[int]:
        """Those that have such a site."""
        return [layer for layer, envoy in enumerate(self.envoys) if envoy is not None]

    def envoy(self, layer: int) -> Any:
        if not -len(self) <= layer < len(self):
            raise ActcacheError(f"{self.kind} {layer} does not exist: the model has 0 to {len(self) - 1}")
        if self.envoys[layer] is not None:
            return self.envoys[layer]
        if self.kind not in ("attention", "mlp"):
            raise ActcacheError(f"layer {layer} has no attention heads: it is recurrent, linear or of an unknown kind")
        raise ActcacheError("this model's layers do not add one attention and one MLP update; use model.layers")
