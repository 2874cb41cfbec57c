"""One vector for each example, from its rows in a view, in memory that follows the number of examples."""

import numpy as np
import torch
from torch import Tensor

from actcache.runtime.errors import require_choice
from actcache.runtime.threads import map_ahead
from actcache.store.tensors import to_tensor
from actcache.store.view import View

POOLINGS = ("mean", "sum", "max", "first", "last")


def pool_examples(view: View, site: str, layer: int, how: str) -> Tensor:
    require_choice("how", how, POOLINGS)
    layer = view.choose_layer(site, layer)
    places = view.example_places
    if how in ("first", "last"):
        order = np.lexsort((view.rows if how == "first" else -view.rows, places))
        chosen = order[np.diff(places[order], prepend=-1) > 0]
        return View(view.contents, view.rows[chosen]).read(site, layer).float()
    shape = view.header.shape_of(site)
    pooled = torch.full((len(view.example_numbers), *shape), -torch.inf if how == "max" else 0.0)
    chunks = view.contents.chunk_reads(view.rows)
    for rows, stored in map_ahead(lambda chunk: (chunk.places, chunk.read(site, layer)), chunks, view.folder.readers):
        values = to_tensor(stored.copy()).float()
        owners = torch.from_numpy(places[rows])
        if how == "max":
            pooled.scatter_reduce_(0, owners.view(-1, *[1] * len(shape)).expand_as(values), values, "amax")
        else:
            pooled.index_add_(0, owners, values)
    if how == "mean":
        pooled /= torch.from_numpy(np.bincount(places)).view(-1, *[1] * len(shape))
    return pooled
