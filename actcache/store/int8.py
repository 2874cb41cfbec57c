"""States in eight bits: value = centre + spread * scale * code.

A few channels of a residual stream are far larger than the rest, and one scale for a whole row would round the others
away. So each channel has its own centre and spread, and each row is scaled after that.
"""

import numpy as np
import torch

from actcache.store.tensors import to_stored, to_tensor

LARGEST_CODE = 127
SAMPLED_ROWS = 256
# A first token's state is often this many times the usual size, and must not set the channels' spreads.
OUTLYING = 4
# A spread is this quantile of the distance from the centre.
SPREAD_QUANTILE = 0.9
# Of the mean spread. A channel that is still in the sample may move in another row, and must not then set its scale.
LEAST_SPREAD = 0.1
# Of values that are worked on at once, so that they stay in a core's cache.
BLOCK_VALUES = 1 << 17


def quantise(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The codes of `values` [nodes, width]; and as one vector the centres, the spreads and the scales."""
    states = to_tensor(values)
    drawn = np.random.default_rng(0).permutation(len(states))[:SAMPLED_ROWS]
    sample = states[torch.from_numpy(drawn)].float()
    norms = sample.norm(dim=1)
    sample = sample[norms <= OUTLYING * norms.quantile(0.25, interpolation="higher")].T.contiguous()
    centres = sample.median(1).values
    distances = (sample - centres[:, None]).abs()
    spreads = distances.kthvalue(int(SPREAD_QUANTILE * (sample.shape[1] - 1)) + 1, 1).values
    spreads = spreads.clamp_min(LEAST_SPREAD * spreads.mean()) if spreads.any() else torch.ones_like(spreads)
    codes = torch.empty(states.shape, dtype=torch.int8)
    scales = torch.empty(len(states))
    for rows in _blocks(values):
        standard = (states[rows] - centres).div_(spreads)
        scales[rows] = standard.abs().amax(1) / LARGEST_CODE
        codes[rows] = standard.div_(scales[rows, None].clamp_min(torch.finfo().tiny)).round_()
    return codes.numpy(), torch.cat([centres, spreads, scales]).numpy()


def dequantise(codes: np.ndarray, channels: np.ndarray, scales: np.ndarray, dtype: str) -> np.ndarray:
    """`channels` are the centres and then the spreads. `scales` are those of these rows."""
    centres, spreads = torch.tensor(channels).chunk(2)
    row_scales = torch.tensor(scales)[:, None]
    out = torch.empty(codes.shape, dtype=getattr(torch, dtype))
    for rows in _blocks(codes):
        values = torch.from_numpy(codes[rows].astype(np.float32)).mul_(row_scales[rows])
        torch.addcmul(centres, values, spreads, out=values)
        # A value next to float16's limit could be rounded past it.
        out[rows] = values.clamp_(-65504, 65504) if dtype == "float16" else values
    return to_stored(out)


def _blocks(values: np.ndarray) -> list[slice]:
    size = max(BLOCK_VALUES // values.shape[1], 1)
    return [slice(start, start + size) for start in range(0, len(values), size)]
