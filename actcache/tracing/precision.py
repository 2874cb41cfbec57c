"""Which dtype a model computes in. By default it is never coarser than the checkpoint's own.

bfloat16 has three bits fewer than float16. On Pythia-70m, which is saved in float16, they change a fifth of the top
tokens.
"""

import json
import math
from collections import Counter
from pathlib import Path

import torch
from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from actcache.runtime.devices import has_bfloat16
from actcache.runtime.progress import notify

SAFETENSORS_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float32"}


def saved_dtype(name: str, revision: str, declared: torch.dtype | None, download: bool) -> str:
    """That of most of the checkpoint's weights. Configs are often silent or wrong, so the files come first."""

    def find(file: str) -> str | None:
        lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        return cached_file(name, file, revision=revision, local_files_only=not download, **lenient)

    paths = [find(SAFE_WEIGHTS_NAME)]
    if not paths[0] and (index := find(SAFE_WEIGHTS_INDEX_NAME)):
        paths = [find(file) for file in set(json.loads(Path(index).read_bytes())["weight_map"].values())]
    values = Counter[str]()
    for path in paths if all(paths) else ():
        with safe_open(path, "pt") as file:
            for tensor in map(file.get_slice, file.keys()):
                # Not masks and other buffers, of which old checkpoints have large ones.
                if tensor.get_dtype() in SAFETENSORS_DTYPES and len(tensor.get_shape()) == 2:
                    values[SAFETENSORS_DTYPES[tensor.get_dtype()]] += math.prod(tensor.get_shape())
    if values:
        return values.most_common(1)[0][0]
    return dtype_name(declared) if declared in (torch.bfloat16, torch.float16) else "float32"


def automatic_dtype(saved: str, device: torch.device) -> str:
    return saved if is_fast(saved, device) else "float32"


def is_fast(dtype: str, device: torch.device) -> bool:
    if dtype == "float16":
        return device.type == "cuda"
    return dtype == "float32" or has_bfloat16(device)


def mention_if_slow(dtype: str, device: torch.device) -> None:
    if not is_fast(dtype, device):
        hardware = "CPU" if device.type == "cpu" else "GPU"
        notify(f"this {hardware} has no fast {dtype}, so the model may run far slower than with --dtype float32")


def dtype_name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")
