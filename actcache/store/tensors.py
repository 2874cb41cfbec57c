"""Between tensors and the arrays that a cache stores, without copying."""

import numpy as np
import torch


def to_tensor(stored: np.ndarray) -> torch.Tensor:
    tensor = torch.from_numpy(stored)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor


def to_stored(states: torch.Tensor) -> np.ndarray:
    states = states.cpu()
    return (states.view(torch.uint16) if states.dtype == torch.bfloat16 else states).numpy()
