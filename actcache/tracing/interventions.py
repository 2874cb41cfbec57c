"""Edits of states, as functions of plain tensors. Each returns a new tensor, to assign within a trace.

`where` is a mask [records, tokens], such as `model.positions("user")`. Without it, every position is edited.
The definitions are those of Gurnee et al., 2026 (arXiv:2607.15495).
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from actcache.runtime.errors import ActcacheError
from actcache.runtime.options import checks_options
from actcache.runtime.products import full_precision

States = Float[Tensor, "records tokens d"]
Direction = Float[Tensor, "d"]
Where = Bool[Tensor, "records tokens"] | None


@checks_options
def steer(h: States, direction: Direction, strength: float = 1.0, where: Where = None) -> States:
    """Add a direction to the states.

    Args:
        h: States [records, tokens, d].
        direction: A vector [d]. A lens's directions have length 1.
        strength: What to multiply it by. Scale it to the states' own length.
        where: A mask [records, tokens] of the positions to edit. By default all.

    Example:
        >>> with model.trace(record):
        ...     model.stages[20] = actcache.steer(model.stages[20], blue, 40, where=model.positions("user"))
    """
    return patch(h, h.float() + strength * direction.to(h.device), where)


@checks_options
@full_precision()
def ablate(h: States, directions: Float[Tensor, "*k d"], where: Where = None) -> States:
    """Project a direction, or the span of several, out of the states.

    Args:
        h: States [records, tokens, d].
        directions: A vector [d], or several [k, d]. They need not be orthogonal.
        where: A mask [records, tokens] of the positions to edit. By default all.

    Example:
        >>> with model.trace(record):
        ...     model.stages[20] = actcache.ablate(model.stages[20], blue)
    """
    basis = torch.atleast_2d(directions).to(h.device, torch.float32)
    return patch(h, h.float() - h.float() @ torch.linalg.pinv(basis) @ basis, where)


@checks_options
@full_precision()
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

    Args:
        h: States [records, tokens, d].
        source: A direction [d].
        target: The other direction.
        strength: How far to go: 0 changes nothing, and 1 is the whole exchange.
        where: A mask [records, tokens] of the positions to edit. By default all.
        clean: This stage's states in a run without edits. Over a band of stages each swap would undo the one before;
            given these, the coordinates are clamped to that run's swapped ones.

    Example:
        >>> with model.trace(record):
        ...     model.stages[20] = actcache.swap(model.stages[20], dog, cat)
    """
    basis = torch.stack([source, target]).to(h.device, torch.float32)
    to_coordinates = torch.linalg.pinv(basis)
    now = h.float() @ to_coordinates
    before = now if clean is None else clean.to(basis) @ to_coordinates
    wanted = torch.lerp(before, before.flip(-1), strength)
    return patch(h, h.float() + (wanted - now) @ basis, where)


@checks_options
def patch(h: States, donor: Float[Tensor, "... d"], where: Where = None) -> States:
    """Put a donor's states in place of these.

    Args:
        h: States [records, tokens, d], or heads [records, tokens, heads, head width].
        donor: States of that shape; or one record's, or one vector, which then go to every record; or, as from a
            cache, a row for each position of `where`.
        where: A mask [records, tokens] of the positions to edit. By default all.

    Example:
        >>> donor = model.capture(other_record, positions="last").states(20)
        >>> with model.trace(records):
        ...     model.stages[20] = actcache.patch(model.stages[20], donor, model.positions("last"))
    """
    where = torch.ones(h.shape[: min(h.ndim - 1, 2)], dtype=torch.bool) if where is None else where
    if where.ndim >= h.ndim or where.shape != h.shape[: where.ndim] or where.ndim < min(h.ndim - 1, 2):
        raise ActcacheError(
            f"the mask is {tuple(where.shape)} and the states are {tuple(h.shape)}; "
            "while generating, only the first step has the prompt's positions"
        )
    where = where.to(h.device)
    donor = donor.to(h)
    vector = h.shape[where.ndim :]
    chosen = where.reshape(*where.shape, *[1] * len(vector))
    count = int(where.sum())
    if donor.shape == (count, *vector) and donor.shape != h.shape:
        return h.masked_scatter(chosen, donor)
    if donor.shape in (h.shape, h.shape[1:], (1, *h.shape[1:]), vector, (1, *vector)):
        return torch.where(chosen, donor, h)
    if where.ndim == 2 and donor.shape[1:] == vector and (where.sum(1) == len(donor)).all():
        return h.masked_scatter(chosen, torch.cat([donor] * len(h)))
    raise ActcacheError(f"the donor is {tuple(donor.shape)}, and must be {tuple(h.shape)} or {(count, *vector)}")


@checks_options
def recovery(patched: Tensor, recipient: Tensor, donor: Tensor) -> Tensor:
    """How far a metric has moved from the recipient's value (0) to the donor's (1). It is not clipped.

    Args:
        patched: The metric in the patched run.
        recipient: The metric in the recipient's own run.
        donor: The metric in the donor's own run.

    Example:
        >>> actcache.recovery(torch.tensor(1.0), torch.tensor(-2.0), torch.tensor(4.0))
        tensor(0.5000)
    """
    if torch.as_tensor(donor == recipient).any():
        raise ActcacheError("the donor and the recipient have the same value, so there is nothing to recover")
    return (patched - recipient) / (donor - recipient)
