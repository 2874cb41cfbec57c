"""One-sided SOAP (Vyas et al., 2024, arXiv:2409.11321): AdamW in the eigenbasis of a matrix's own gradients.

A language model's states vary mostly along a few directions, and what tells options apart lies in the others.
AdamW scales each coordinate alone, so those few take up its steps. In the eigenbasis they are a few coordinates.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from actcache.runtime.products import multiply

MOMENTUM, SQUARES, GRAM = 0.9, 0.99, 0.95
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
            weight, gradient = (each.T if len(each) < each.shape[1] else each for each in (matrix, matrix.grad))
            if state := self.state[matrix]:
                _update(weight, gradient, state, group["lr"], group["weight_decay"])
            else:  # The first gradient only finds the basis: in its own, it is a few columns and rounding.
                gram = multiply(gradient.T, gradient)
                basis = torch.linalg.eigh(gram.double())[1].flip(1).to(gram).contiguous()
                state |= {"step": torch.zeros(()), "gram": gram, "basis": basis}
                state |= {name: gradient.new_zeros(gradient.shape) for name in ("mean", "square")}


def _update(weight: Tensor, gradient: Tensor, state: dict[str, Tensor], rate: float, decay: float) -> None:
    """In place wherever it can be: on a CPU, fresh memory costs more than the arithmetic."""
    step, basis = int(state["step"].add_(1)), state["basis"]
    rotated = multiply(gradient, basis)
    mean = state["mean"].lerp_(rotated, 1 - MOMENTUM)
    square = state["square"].lerp_(rotated.square_(), 1 - SQUARES)
    spread = torch.div(square, 1 - SQUARES**step, out=rotated).sqrt_().add_(EPSILON)
    direction = multiply(torch.div(mean, spread, out=spread), basis.T)
    weight.mul_(1 - rate * decay).sub_(direction, alpha=rate / (1 - MOMENTUM**step))
    multiply(gradient.T, gradient, into=state["gram"].mul_(GRAM))
    if step % REFRESH_EVERY == 0:  # One power iteration follows the eigenvectors, in their order.
        state["basis"] = torch.linalg.qr(multiply(state["gram"], basis))[0].contiguous()
        state["mean"] = multiply(mean, multiply(basis.T, state["basis"]))
