"""The one self-check: does a fast path give what a plain forward pass gives, up to the model's own rounding noise?

No constant can say how much that is. Pythia-70m's float32 states move by 1e-4 when a batch changes shape, while a
wrong mask in a shallow model may move bfloat16 ones by only a few percent. So the noise is measured, on the very
prompt: the plain pass runs again with its inputs nudged by one rounding error, which changes every rounding after it.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from actcache.tracing.backbone import Backbone, traced
from actcache.tracing.prompts import Prompt

# A gap this small passes without the noise being measured.
NEGLIGIBLE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
NOISE_MULTIPLE = 3
NOISE_DRAWS = 3
States = Float[Tensor, "sites positions d"]


def unexplained_gap(
    fast: States,
    plain_pass: Callable[[int | None], States],
    dtype: torch.dtype,
    parts: Sequence[slice] = (slice(None),),
) -> float:
    """The largest mean relative error that rounding does not explain, or 0 if there is none.

    Args:
        fast: The states to judge.
        plain_pass: Gives the same states by a plain forward pass: as it is for None, or nudged with a seed.
        dtype: What the model computes in.
        parts: Ranges of positions that are judged apart, so that a long shared prefix cannot hide a wrong branch.
    """
    plain = plain_pass(None)
    gaps = _mean_errors(fast, plain, parts)
    tolerances = torch.full_like(gaps, NEGLIGIBLE[dtype])
    for seed in range(NOISE_DRAWS):
        if (gaps <= tolerances).all():
            break
        # A few positions' noise varies much from draw to draw, so the mean over all of them counts too.
        noise = _mean_errors(plain_pass(seed), plain, [*parts, slice(None)])
        tolerances = tolerances.maximum(NOISE_MULTIPLE * noise[:-1].maximum(noise[-1]))
    excess = gaps[~(gaps <= tolerances)]
    return excess.nan_to_num(torch.inf).max().item() if len(excess) else 0.0


def plain_trace(backbone: Backbone, inputs: dict[str, Tensor], body: Callable[[], Tensor], seed: int | None) -> Tensor:
    """The whole model on one prompt. With a seed, its pixels and its embeddings are nudged."""
    if seed is None:
        return traced(backbone.envoy, inputs, body, use_cache=False)

    def nudged_body() -> Tensor:
        backbone.stages[0] = nudge(backbone.stages[0], seed)
        return body()

    nudged = {name: nudge(value, seed) if name == "pixel_values" else value for name, value in inputs.items()}
    return traced(backbone.envoy, nudged, nudged_body, use_cache=False)


def sample_siblings(backbone: Backbone) -> list[Prompt]:
    """Short prompts of one length that open alike, on which a wrong mask shows plainly."""
    ids = backbone.sample_inputs()["input_ids"][0].cpu().numpy()
    opening, rest = np.split(ids, [len(ids) // 3 + 1])
    wrap = backbone.checkpoint.encoder.wrap
    return [wrap(np.concatenate([opening, np.roll(rest, turn)]), None) for turn in range(4)]


def is_causal(backbone: Backbone) -> bool:
    """Whether, in text alone, a later token leaves earlier states as they were."""
    if "causal" not in backbone.learnt:
        inputs = backbone.sample_inputs()
        ids = inputs["input_ids"]
        altered = inputs | {"input_ids": torch.cat([ids[:, :-1], ids[:, 1:2]], dim=1)}

        def earlier_states(given: dict[str, Tensor], seed: int | None) -> Tensor:
            return plain_trace(backbone, given, lambda: backbone.stages[-1][:, 1:-1], seed)

        with torch.no_grad():
            fast = earlier_states(altered, None)
            gap = unexplained_gap(fast, lambda seed: earlier_states(inputs, seed), backbone.module.dtype)
        backbone.learnt["causal"] = not gap
    return backbone.learnt["causal"]


def nudge(values: Tensor, seed: int) -> Tensor:
    """The values, each off by about one rounding error."""
    steps = torch.randn(values.shape, generator=torch.Generator().manual_seed(seed)).to(values.device)
    return (values.double() * (1 + steps.double() * torch.finfo(values.dtype).eps / 2)).to(values.dtype)


def _mean_errors(ours: States, plain: States, parts: Sequence[slice]) -> Float[Tensor, "parts sites"]:
    errors = (ours.float() - plain.float()).norm(dim=-1) / plain.float().norm(dim=-1).clamp_min(1e-12)
    return torch.stack([errors[:, part].mean(1) for part in parts])
