"""Weights in 4 or 8 bits: by bitsandbytes as they load, or as a checkpoint has them."""

from typing import Any

import torch
import transformers
from transformers.quantizers import AutoHfQuantizer

from actcache.runtime.errors import ActcacheError, require_package


def saved_quantisation(config: Any) -> dict[str, Any] | None:
    saved = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    return saved if isinstance(saved, dict | None) else saved.to_dict()


def describe_quantisation(config: Any, bits: int | None) -> str | None:
    """For a cache's provenance. It also refuses what cannot be loaded."""
    saved = saved_quantisation(config)
    if saved is None:
        if bits:
            require_package("bitsandbytes", "bits")
        return {4: "bitsandbytes, 4 bits, nf4", 8: "bitsandbytes, 8 bits", None: None}[bits]
    method = saved.get("quant_method", "bitsandbytes")
    method = getattr(method, "value", method)
    if bits:
        raise ActcacheError(f"the checkpoint is already quantised, by {method}; leave out --bits")
    # transformers would pass over a method that it does not know, and load the numbers as they are.
    if not AutoHfQuantizer.supports_quant_method(saved):
        raise ActcacheError(f"the checkpoint is quantised by {method}, which transformers cannot load")
    if method == "bitsandbytes":
        require_package("bitsandbytes", "bits")
    size = 4 if saved.get("load_in_4bit") else 8 if saved.get("load_in_8bit") else saved.get("bits")
    return f"{method}, {size} bits, as saved" if size else f"{method}, as saved"


def loading_options(bits: int | None, dtype: torch.dtype) -> dict[str, Any]:
    """For `from_pretrained`."""
    if bits is None:
        return {}
    four = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    return {"quantization_config": transformers.BitsAndBytesConfig(**(four if bits == 4 else {"load_in_8bit": True}))}
