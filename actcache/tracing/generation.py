"""The options that `generate` is given, so that greedy means greedy.

A checkpoint's `generation_config.json` may set a repetition penalty, beams or banned tokens, and transformers applies
those even without sampling.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from actcache.runtime.options import UnknownOption, suggestion
from actcache.runtime.products import full_precision

# These say which tokens are special and how to keep keys and values. They do not choose among tokens.
HARMLESS = ("bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "cache_implementation", "cache_config")
HOUSEKEEPING = ("transformers_version", "_from_model_config", "_commit_hash")
# `generate` takes these beside its named parameters and the config's fields.
EXTRAS = ("tokenizer", "assistant_tokenizer", "cache", "past_key_values")


def generation_options(module: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The caller's options, over a neutral value for each that the checkpoint sets. Sampling keeps the checkpoint's."""
    blank = GenerationConfig().to_dict()
    known = [*blank, *inspect.signature(module.generate).parameters, *EXTRAS]
    for name in given:
        if name not in known:
            raise UnknownOption(f"generate has no option {name!r}", suggestion(name, known))
    if given.get("do_sample"):
        return given
    defaults = blank | GenerationConfig._get_default_generation_params() | {"max_length": None}
    stored = module.generation_config.to_diff_dict()
    neutral = {name: defaults[name] for name in stored if name in defaults and name not in HARMLESS + HOUSEKEEPING}
    if chosen := given.get("generation_config"):
        return {name: value for name, value in neutral.items() if getattr(chosen, name) is None} | given
    return neutral | {"do_sample": False} | given


def stop_tokens(module: Any, given: Any = None) -> set[int]:
    """Those at which `generate` ends a reply: the `given` ones, or else the checkpoint's."""
    stops = module.generation_config.eos_token_id if given is None else given
    return set() if stops is None else set(torch.as_tensor(stops).flatten().tolist())


@full_precision()
def generate_plainly(
    module: Any, inputs: dict[str, Tensor], steps: int, choose: Callable[[Tensor, int], Tensor]
) -> list[int]:
    """One prompt's reply, by transformers' own loop. `choose` gives the token from a step's logits and its number."""
    length = inputs["input_ids"].shape[1]

    def force_choice(ids: Tensor, logits: Tensor) -> Tensor:
        chosen = choose(logits, ids.shape[1] - length)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0.0)

    options = generation_options(module, {"max_new_tokens": steps})
    ids = module.generate(**inputs, **options, logits_processor=LogitsProcessorList([force_choice]))
    return ids[0, length:].tolist()
