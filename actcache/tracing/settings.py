"""The options of loading a model. The command line shows these same defaults."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from actcache.runtime.errors import ActcacheError, require_choice

DTYPES = ("auto", "bfloat16", "float16", "float32")
PROCESSOR_HELP = """
processor: Settings of the image processor, as in `{"do_image_splitting": False}`.
"""
TEMPLATE_HELP = """
template: Arguments of the chat template, as in `{"enable_thinking": False}`.
"""
WEIGHTS_HELP = """
adapter: A LoRA adapter's folder or Hub id, to put on the model. An adapter may also stand in for the model's name.
bits: Load the weights in 4 or 8 bits, with bitsandbytes.
"""
MODEL_HELP = f"""
revision: A branch, tag or commit on the Hub.
dtype: "bfloat16", "float16" or "float32". "auto" is the checkpoint's own where the hardware is fast at it,
    and else float32, so it never rounds the weights.
device: As in "cpu" or "cuda:1". By default the best one present.
device_map: "auto", or another of transformers' device maps, to spread the layers over several GPUs.
{PROCESSOR_HELP.strip()}
"""


@dataclass(frozen=True)
class ModelSettings:
    revision: str | None = None
    dtype: str = "auto"
    device: str | None = None
    device_map: str | Mapping[str, Any] | None = None
    processor: Mapping[str, Any] | None = None
    template: Mapping[str, Any] | None = None
    adapter: str | os.PathLike[str] | None = None
    bits: int | None = None

    def __post_init__(self) -> None:
        require_choice("dtype", self.dtype, DTYPES)
        require_choice("bits", self.bits, (None, 4, 8))
        if self.device and self.device_map:
            raise ActcacheError("give either --device or --device-map, not both")
