"""Direct logit attribution: what each update adds to the answer by itself, with no later layer in between.

With the final norm's scale held at its value in the clean run, a logit is linear in the final state, and so it is a sum
over the updates (Elhage et al., 2021). It is the logit before any softcap.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from actcache.patching.cells import CleanRun
from actcache.store.readout import Readout
from actcache.tracing.sites import Site


def direct_effects(
    run: CleanRun, sites: Sequence[Site], readout: Readout, favoured: int, rival: int
) -> Iterator[tuple[str, int, int | None, float]]:
    """Site, layer, head and effect, on the logit of the token `favoured` less that of `rival`, at the last position."""
    last = np.array([len(run.prompt) - 1])
    direction = _direction(run.final[0].float().cpu(), readout, favoured, rival)
    for site in sites:
        if site.kind == "head":
            effects = _head_updates(run, site, last).cpu() @ direction
            yield from ((site.kind, site.layer, head, effect) for head, effect in enumerate(effects.tolist()))
        elif site.kind != "stage":
            yield site.kind, site.layer, None, (run.at(site, last)[0].float().cpu() @ direction).item()


def _direction(final: Float[Tensor, "d"], readout: Readout, favoured: int, rival: int) -> Float[Tensor, "d"]:
    direction = (readout.weight[favoured].float() - readout.weight[rival].float()) * readout.gain
    if readout.centred:
        direction = direction - direction.mean()
        final = final - final.mean()
    return direction / (final.square().mean() + readout.eps).sqrt()


def _head_updates(run: CleanRun, site: Site, last: np.ndarray) -> Float[Tensor, "heads d"]:
    """Each head alone through the output projection, less its bias; and through Gemma's norm, at its clean scale."""
    backbone = run.backbone
    parts = backbone.layer_parts[site.layer]
    layer = backbone.module.get_submodule(backbone.anatomy.layers)[site.layer]
    projection = layer.get_submodule(parts.output_projection)
    heads = run.at(site, last)[0].to(next(projection.parameters()).device)
    # A row for each head, and a last row with none.
    chosen = torch.eye(len(heads) + 1, len(heads)).to(heads)
    projected = projection(rearrange(chosen[:, :, None] * heads, "rows heads width -> rows (heads width)")).float()
    updates = projected[:-1] - projected[-1]
    if not parts.normalises_attention:
        return updates
    whole = updates.sum(0) + projected[-1]
    return updates * (layer.get_submodule(parts.attention)(whole) / whole).nan_to_num(0, 0, 0)
