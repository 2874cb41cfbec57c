"""One-sided SOAP (Vyas et al., 2024, arXiv:2409.11321): AdamW in the eigenbasis of a matrix's own gradients.

A language model's states vary mostly along a few directions, and what tells options apart lies in the others.
AdamW scales each coordinate alone, so those few take up its steps. In the eigenbasis they are a few coordinates.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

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
            state = self.state[matrix]
            if not state:  # The first gradient only finds the basis: in its own, it is a few columns and rounding.
                gram = gradient.T @ gradient
                state |= {
                    "step": torch.zeros(()),
                    "gram": gram,
                    "basis": torch.linalg.eigh(gram.double())[1].flip(1).to(gram).contiguous(),
                }
                state |= {name: gradient.new_zeros(gradient.shape) for name in ("mean", "square")}
                continue
            step, basis = int(state["step"].add_(1)), state["basis"]
            rotated = gradient @ basis
            mean, square = (
                state["mean"].lerp_(rotated, 1 - MOMENTUM),
                state["square"].lerp_(rotated.square(), 1 - SQUARES),
            )
            direction = mean / (square / (1 - SQUARES**step)).sqrt_().add_(EPSILON)
            decay, rate = 1 - group["lr"] * group["weight_decay"], group["lr"] / (1 - MOMENTUM**step)
            weight.addmm_(direction, basis.T, beta=decay, alpha=-rate)
            state["gram"].addmm_(gradient.T, gradient, beta=GRAM)
            if step % REFRESH_EVERY == 0:  # One power iteration follows the eigenvectors, in their order.
                state["basis"] = torch.linalg.qr(state["gram"] @ basis)[0].contiguous()
                state["mean"] = mean @ (basis.T @ state["basis"])
