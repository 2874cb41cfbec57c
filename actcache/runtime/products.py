"""Matrix products, by the fastest route that each device has."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import torch
from torch import Tensor

# torch's default library for float32 leaves half of an AMD core unused. oneDNN, which torch also ships, does not.
ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


@contextmanager
def full_precision() -> Iterator[None]:
    """Make float32 mean float32, whatever the caller's process has set: no TF32, no bfloat16 products, no autocast."""
    backends = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    with ExitStack() as stack:
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        if not set(before) <= {"none", "ieee"}:
            for backend, precision in zip(backends, before, strict=True):
                stack.callback(setattr, backend, "fp32_precision", precision)
            with suppress(RuntimeError):  # torch will not report the older setting once the newer ones are in use.
                stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield


def multiply_doubles(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """`a @ b` in float64. Of `rows.T @ rows`, NumPy computes only one triangle, which torch does not."""
    if not a.is_cpu:
        return torch.mm(a, b, out=out)
    np.matmul(a.numpy(), b.numpy(), out=out.numpy())
    return out


@contextmanager
def yielding_to_numpy() -> Iterator[None]:
    """Keep torch to one thread. NumPy's threads spin after a product, and a team of torch's crawls among them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def multiply(a: Tensor, b: Tensor, dtype: torch.dtype = torch.float32, into: Tensor | None = None) -> Tensor:
    """`a @ b`, added to `into` if given, with operands in `dtype` and accumulation in float32. It has no gradient."""
    a = a.to(dtype)
    b = b.to(dtype)
    if a.is_cuda and dtype != torch.float32:
        result = (torch.mm if a.ndim == 2 else torch.bmm)(a, b, out_dtype=torch.float32)
    elif a.is_cpu and ONEDNN and a.shape[:-2].numel() == 1 and a.numel():
        result = torch.ops.mkldnn._linear_pointwise(a.float(), b.flatten(0, -2).T.float(), None, "none", [], "")
    else:
        result = a.float() @ b.float()
    return result if into is None else into.add_(result)
