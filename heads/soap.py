"""One-sided SOAP (Vyas et al., 2024, arXiv:2409.11321): AdamW in the eigenbasis of a matrix's own gradients.

A language model's states vary mostly along a few directions, and what tells options apart lies in the others.
AdamW scales each coordinate alone, so those few take up its steps. In the eigenbasis they are a few coordinates.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from actcache.runtime.products import multiply

# What each step keeps of the running means: of the gradient, of its square, and of its Gram matrix.
MOMENTUM = 0.9
SQUARE_DECAY = 0.99
GRAM_DECAY = 0.95
REFRESH_EVERY = 10
EPSILON = 1e-10


class Soap(torch.optim.Optimizer):
    """For matrices. The basis is that of the shorter side, or of the inputs if the sides are equal."""

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for matrix in group["params"]:
            weight = matrix
            gradient = matrix.grad
            if matrix.shape[0] < matrix.shape[1]:  # From here on, the columns are the shorter side.
                weight = weight.T
                gradient = gradient.T
            state = self.state[matrix]
            if state:
                _update(weight, gradient, state, group["lr"], group["weight_decay"])
            else:
                state.update(_first_state(gradient))


def _first_state(gradient: Tensor) -> dict[str, Tensor]:
    """The first gradient takes no step. In its own eigenbasis it is a few columns and rounding, which Adam inflates."""
    gram = multiply(gradient.T, gradient)
    _, eigenvectors = torch.linalg.eigh(gram.double())
    return {
        "step": torch.zeros(()),
        "gram": gram,
        "basis": eigenvectors.flip(1).to(gram).contiguous(),  # The largest eigenvalue's comes first.
        "mean": gradient.new_zeros(gradient.shape),
        "square": gradient.new_zeros(gradient.shape),
    }


def _update(weight: Tensor, gradient: Tensor, state: dict[str, Tensor], rate: float, decay: float) -> None:
    """In place wherever it can be: on a CPU, fresh memory costs more than the arithmetic."""
    step = int(state["step"].add_(1))
    basis = state["basis"]

    rotated = multiply(gradient, basis)
    mean = state["mean"].lerp_(rotated, 1 - MOMENTUM)
    square = state["square"].lerp_(rotated.square_(), 1 - SQUARE_DECAY)
    spread = torch.div(square, 1 - SQUARE_DECAY**step, out=rotated).sqrt_().add_(EPSILON)
    rotated_direction = torch.div(mean, spread, out=spread)

    weight.mul_(1 - rate * decay)
    weight.sub_(multiply(rotated_direction, basis.T), alpha=rate / (1 - MOMENTUM**step))

    gram = state["gram"].mul_(GRAM_DECAY)
    multiply(gradient.T, gradient, into=gram)
    if step % REFRESH_EVERY == 0:  # One power iteration follows the eigenvectors, in their order.
        state["basis"] = torch.linalg.qr(multiply(gram, basis)).Q.contiguous()
        state["mean"] = multiply(mean, multiply(basis.T, state["basis"]))
