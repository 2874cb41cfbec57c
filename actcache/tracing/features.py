"""The one store of image features: what the frozen part of a model makes of each set of images, computed once.

The latest stay on the device. A job that comes back to its images, as training does, also keeps them as bytes, in
memory and then in a scratch file. Whatever has been forgotten is computed again.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from actcache.data.images import ImageFile
from actcache.runtime.errors import ActcacheError
from actcache.runtime.products import full_precision
from actcache.runtime.scratch import ByteStore
from actcache.tracing.anatomy import find_tower
from actcache.tracing.backbone import Backbone, traced
from actcache.tracing.prompts import ProcessedImages

DEVICE_BYTES = 1 << 28
MEMORY_BYTES = 1 << 30
# The most pixel values in one call of the tower. A CPU gains nothing from a batch.
BATCH_VALUES = {"cpu": 0, "cuda": 1 << 25}
Images = tuple[ImageFile, ...]


class ImageFeatures:
    def __init__(self, backbone: Backbone, *, lasting: bool = False, connector_trains: bool = False) -> None:
        """
        Args:
            backbone: The model.
            lasting: Keep features that leave the device.
            connector_trains: Keep the vision tower's own output, and run the connector every time.
        """
        self.backbone = backbone
        self.connector_trains = connector_trains
        self.batch_values = 0 if connector_trains else BATCH_VALUES[backbone.device.type]
        self._recent: OrderedDict[str, list[Tensor | None]] = OrderedDict()
        self._recent_bytes = 0
        self._lasting = ByteStore(MEMORY_BYTES) if lasting else None
        self._layouts: dict[str, Any] = {}
        """How each output's tensors are nested. Models edit an output, so every use gets a new one."""
        self._processed: dict[Images, ProcessedImages] = {}

    def processed(self, sets: Sequence[Images]) -> list[ProcessedImages | None]:
        """Each set of files after the processor, for a job that holds no pixels itself. Their features are stored."""
        new = [files for files in dict.fromkeys(sets) if files and files not in self._processed]
        for batch in self._batches(map(self._process, new)):
            self.compute(batch)
            self._processed |= {images.files: images.without_pixels() for images in batch}
        return [self._processed.get(files) for files in sets]

    def compute(self, sets: Sequence[ProcessedImages]) -> None:
        """Run the tower, in batches, on those of the sets that the store lacks."""
        lacking = {images.key: images for images in sets if not self._has(images.key)}.values()
        with torch.no_grad(), full_precision():
            for batch in self._batches(
                images if images.pictures else self._process(images.files) for images in lacking
            ):
                for images, output in zip(batch, self._run_tower(batch), strict=True):
                    self._keep(images.key, output)

    def of(self, images: ProcessedImages) -> Any:
        """The features, as the model takes them in place of pixels."""
        self.compute([images])
        output = self._restore(images.key)
        if not self.connector_trains:
            return output
        results = []
        with self.backbone.envoy.trace(**self.backbone.place(images), fn=self.backbone.image_features) as tracer:
            self._tower().skip(output)
            results.append(tracer.result)
        return results[0]

    def _process(self, files: Images) -> ProcessedImages:
        images = self.backbone.checkpoint.encoder.process_images(files)
        assert images
        return images

    def _batches(self, sets: Iterator[ProcessedImages]) -> Iterator[list[ProcessedImages]]:
        """Runs of sets whose tensors can simply be joined, within the limit."""
        batch: list[ProcessedImages] = []
        for images in sets:
            values = sum(each.tensors["pixel_values"].numel() for each in [*batch, images])
            if batch and (values > self.batch_values or _inner_shapes(images) != _inner_shapes(batch[0])):
                yield batch
                batch = []
            batch.append(images)
        if batch:
            yield batch

    def _run_tower(self, batch: list[ProcessedImages]) -> list[Any]:
        placed = [self.backbone.place(images) for images in batch]
        pixels = {name: torch.cat([tensors[name] for tensors in placed]) for name in placed[0]}
        if not self.connector_trains:
            return split_features(self.backbone.image_features(**pixels), batch)
        output = traced(self.backbone.envoy, pixels, lambda: self._tower().output, fn=self.backbone.image_features)
        if every := getattr(output, "hidden_states", None):  # LLaVA asks for every layer's, and reads a few.
            read = np.atleast_1d(getattr(self.backbone.module.config, "vision_feature_layer", range(len(every))))
            output.hidden_states = tuple(h if layer in read % len(every) else None for layer, h in enumerate(every))
        return [output]

    def _tower(self) -> Any:
        if not (path := find_tower(self.backbone.module)):
            raise ActcacheError(f"cannot find the vision tower of {self.backbone.checkpoint.name}; use --train last-n")
        return self.backbone.envoy.get(path)

    def _has(self, key: str) -> bool:
        return key in self._recent or (self._lasting is not None and key in self._lasting)

    def _keep(self, key: str, output: Any) -> None:
        leaves, self._layouts[key] = pytree.tree_flatten(output)
        leaves = [None if leaf is None else leaf.contiguous().clone() for leaf in leaves]
        if self._lasting is not None:
            named = {str(number): leaf.cpu() for number, leaf in enumerate(leaves) if leaf is not None}
            self._lasting.put(key, safetensors.torch.save(named))
        self._recent[key] = leaves
        self._recent_bytes += _size(leaves)
        while len(self._recent) > 1 and self._recent_bytes > DEVICE_BYTES:
            oldest, dropped = self._recent.popitem(last=False)
            self._recent_bytes -= _size(dropped)
            if not self._has(oldest):
                del self._layouts[oldest]

    def _restore(self, key: str) -> Any:
        layout = self._layouts[key]
        if key in self._recent:
            self._recent.move_to_end(key)
            return pytree.tree_unflatten(self._recent[key], layout)
        assert self._lasting is not None
        named = safetensors.torch.load(self._lasting.get(key) or b"")
        placed = {int(number): leaf.to(self.backbone.device) for number, leaf in named.items()}
        return pytree.tree_unflatten(map(placed.get, range(layout.num_leaves)), layout)


def split_features(features: Any, sets: Sequence[ProcessedImages]) -> list[Any]:
    """One output for each set of images, from the output for them all.

    A family gives a tensor, or a list of them, whose first axis runs over images, tiles or tokens. Counting tokens
    along that axis finds where each set ends.
    """

    def piece(number: int, values: Any) -> Any:
        if len(sets) == 1:
            return values
        sizes = [value.shape[:-1].numel() for value in values] if isinstance(values, list | tuple) else None
        totals = np.cumsum([0, *(sizes or [values.shape[1:-1].numel()] * len(values))]).tolist()
        start = sum(images.token_count for images in sets[:number])
        return values[totals.index(start) : totals.index(start + sets[number].token_count)]

    return [_combine([features], lambda values, n=number: piece(n, values[0])) for number in range(len(sets))]  # type: ignore[misc]


def join_features(outputs: Sequence[Any]) -> Any:
    return _combine(outputs, lambda values: torch.cat(values) if torch.is_tensor(values[0]) else tuple(chain(*values)))


def _combine(outputs: Sequence[Any], combine: Callable[[list[Any]], Any]) -> Any:
    """Field by field, over those that a decoder reads. The others can be a hundred times as large."""
    fields = {"pooler_output": combine([output.pooler_output for output in outputs])}
    if "deepstack_features" in outputs[0]:
        by_layer = zip(*(output.deepstack_features for output in outputs), strict=True)
        fields["deepstack_features"] = [combine(list(values)) for values in by_layer]
    return type(outputs[0])(**fields)


def _inner_shapes(images: ProcessedImages) -> list[torch.Size]:
    return [value.shape[1:] for value in images.tensors.values()]


def _size(leaves: list[Tensor | None]) -> int:
    return sum(leaf.nbytes for leaf in leaves if leaf is not None)
