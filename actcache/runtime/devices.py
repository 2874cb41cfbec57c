"""Which device to compute on, and in which precision."""

import os
from collections.abc import Sequence

import numpy as np
import torch

from actcache.runtime.errors import ActcacheError, first_line, require_choice
from actcache.runtime.ranks import launched_rank


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, proved usable, or else the best one present. Under torchrun, each rank has its own GPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and launched_rank() is not None:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        device = torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ActcacheError(f"cannot use device {name}: {first_line(error)}") from None
    require_choice("the device", device.type, ("cpu", "cuda"))
    return device


def free_bytes(device: torch.device) -> int:
    """Of a GPU's memory, counting what torch's allocator holds in reserve."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch says so only in the message."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`torch.empty`, for large tensors. On a CPU it goes through NumPy, which asks for huge pages as torch does not."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.empty(shape, f"i{dtype.itemsize}")).view(dtype)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to a device without waiting for the work that is queued there."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16. Without it, products are many times slower than float32's."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
