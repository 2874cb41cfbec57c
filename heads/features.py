"""What the frozen part of a model makes of each set of images, computed once and kept for as long as a job lasts."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from actcache.data.images import ImageFile
from actcache.runtime.errors import ActcacheError
from actcache.tracing.backbone import Backbone, Finished
from actcache.tracing.encoder import Visuals

MEMORY_BYTES = 1 << 30
# The fields of a model's image features that its decoder reads. The others can be a hundred times as large.
READ = ("pooler_output", "deepstack_features")


class Seen(NamedTuple):
    visuals: Visuals
    """With stand-ins of the right shape for its pixels."""
    output: Callable[[], Any]


class Features:
    """Where the connector trains, this keeps the vision tower's output, and runs the connector every time."""

    def __init__(self, backbone: Backbone, connector_trains: bool = False) -> None:
        self.backbone, self.connector_trains = backbone, connector_trains
        self._seen: dict[tuple[str, ...], Seen] = {}
        self._bytes, self._file = 0, tempfile.TemporaryFile(prefix="actcache-")  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def visuals(self, images: tuple[ImageFile, ...]) -> Visuals | None:
        return self._look(images).visuals if images else None

    def of(self, images: tuple[ImageFile, ...]) -> Any:
        seen = self._look(images)
        if not self.connector_trains:
            return seen.output()
        output, found = seen.output(), []
        with self.backbone.envoy.trace(replace(seen.visuals), fn=self.backbone.image_features) as tracer:
            self._tower.skip(output)
            found.append(tracer.result)
        return found[0]

    @property
    def _tower(self) -> Any:
        return self.backbone.envoy.get(tower_path(self.backbone))

    @torch.no_grad()
    def _look(self, images: tuple[ImageFile, ...]) -> Seen:
        key = tuple(image.digest for image in images)
        if key not in self._seen:
            visuals = self.backbone.checkpoint.encoder.look(list(images))
            assert visuals
            output = self._tower_output(visuals) if self.connector_trains else self._features(visuals)
            tensors = {name: _stand_in(name, value) for name, value in visuals.tensors.items()}
            self._seen[key] = Seen(replace(visuals, images=[], thumbnails={}, tensors=tensors), self._keep(output))
        return self._seen[key]

    def _features(self, visuals: Visuals) -> Any:
        features = self.backbone.image_features(visuals)
        return type(features)(**{name: features[name] for name in READ if name in features})

    def _tower_output(self, visuals: Visuals) -> Any:
        found = []
        with suppress(Finished), self.backbone.envoy.trace(visuals, fn=self.backbone.image_features):
            found.append(self._tower.output)
            raise Finished
        output = found[0]
        if every := getattr(output, "hidden_states", None):  # LLaVA asks for every layer's, and reads a few.
            read = np.atleast_1d(getattr(self.backbone.module.config, "vision_feature_layer", range(len(every))))
            output.hidden_states = tuple(h if at in read % len(every) else None for at, h in enumerate(every))
        return output

    def _keep(self, output: Any) -> Callable[[], Any]:
        """In memory while there is room, and then in a nameless file. Models edit an output, so each gets a new one."""
        leaves, layout = pytree.tree_flatten(output)
        kept = {str(at): leaf.cpu().contiguous().clone() for at, leaf in enumerate(leaves) if leaf is not None}
        content = safetensors.torch.save(kept)
        start, size = self._file.seek(0, 2), len(content)
        self._bytes += size
        if self._bytes > MEMORY_BYTES:
            self._file.write(content)
            content = b""

        def restore() -> Any:
            self._file.seek(start)
            tensors = safetensors.torch.load(content or self._file.read(size))
            placed = {int(at): tensor.to(self.backbone.device) for at, tensor in tensors.items()}
            return pytree.tree_unflatten(map(placed.get, range(layout.num_leaves)), layout)

        return restore


def tower_path(backbone: Backbone) -> str:
    tower = backbone.module.get_encoder(modality="image")
    if tower is backbone.module:
        raise ActcacheError(f"cannot find the vision tower of {backbone.checkpoint.name}; use --train last-n")
    return next(path for path, child in backbone.module.named_modules() if child is tower)


def _stand_in(name: str, value: Tensor) -> Tensor:
    return value.new_ones(()).expand(value.shape) if name.startswith("pixel_") else value
