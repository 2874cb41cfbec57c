"""Edits of states, as functions of plain tensors. Each returns a new tensor, to assign within a trace.

`where` is a mask [records, tokens], such as `model.positions("user")`. Without it, every position is edited.
The definitions are those of Gurnee et al., 2026 (arXiv:2607.15495).
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from actcache.runtime.errors import ActcacheError

States = Float[Tensor, "records tokens d"]
Direction = Float[Tensor, "d"]
Where = Bool[Tensor, "records tokens"] | None


def steer(h: States, direction: Direction, strength: float = 1.0, where: Where = None) -> States:
    """Add `strength` times the direction."""
    return patch(h, h.float() + strength * direction.to(h.device), where)


def ablate(h: States, directions: Float[Tensor, "*k d"], where: Where = None) -> States:
    """Project out a direction, or the span of several."""
    basis = torch.atleast_2d(directions).to(h.device, torch.float32)
    return patch(h, h.float() - h.float() @ torch.linalg.pinv(basis) @ basis, where)


def swap(
    h: States,
    source: Direction,
    target: Direction,
    strength: float = 1.0,
    where: Where = None,
    *,
    clean: States | None = None,
) -> States:
    """Exchange the state's coordinates along two directions, and leave the rest of it alone.

    Over a band of stages each swap would undo the one before. So pass each stage's `clean` states, from a run
    without edits: the coordinates are then clamped to the swapped ones of that run.
    """
    basis = torch.stack([source, target]).to(h.device, torch.float32)
    now, before = (states.to(basis) @ torch.linalg.pinv(basis) for states in (h, h if clean is None else clean))
    wanted = torch.lerp(before, before.flip(-1), strength)
    return patch(h, h.float() + (wanted - now) @ basis, where)


def patch(h: States, donor: Float[Tensor, "... d"], where: Where = None) -> States:
    """Put the donor's states in. It has the shape of `h`; or, as from a cache, a row for each position of `where`."""
    where = torch.ones(h.shape[:-1], dtype=torch.bool) if where is None else where
    if where.shape != h.shape[:-1]:
        raise ActcacheError(
            f"the mask is {tuple(where.shape)} and the states are {tuple(h.shape)}; "
            "while generating, only the first step has the prompt's positions"
        )
    where, donor = where.to(h.device), donor.to(h)
    if donor.shape == h.shape:
        return torch.where(where[..., None], donor, h)
    if donor.shape != (count := int(where.sum()), h.shape[-1]):
        raise ActcacheError(
            f"the donor is {tuple(donor.shape)}, and must be {tuple(h.shape)} or {(count, h.shape[-1])}"
        )
    return h.masked_scatter(where[..., None], donor)


def recovery(patched: Tensor, recipient: Tensor, donor: Tensor) -> Tensor:
    """How far a metric has moved from the recipient's value (0) to the donor's (1). It is not clipped."""
    if torch.as_tensor(donor == recipient).any():
        raise ActcacheError("the donor and the recipient have the same value, so there is nothing to recover")
    return (patched - recipient) / (donor - recipient)
