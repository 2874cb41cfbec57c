"""An example as the model reads it: token ids with their roles, and processed images."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from actcache.data.examples import Example
from actcache.data.images import ImageFile
from actcache.runtime.text.roles import IMAGE, TEMPLATE
from actcache.tracing.choices import ChoiceTokens


class Prefill(NamedTuple):
    """How the model's reply is opened, so that the last position is read after that."""

    text: str = ""
    found: bool = False
    """Whether it is the model's own way to begin an answer. Then only multiple-choice records get it."""
    template_options: dict[str, Any] | None = None
    """For the chat template, such as `enable_thinking`."""

    def of(self, example: Example) -> "Prefill":
        return Prefill() if self.found and not example.choices else self


@dataclass(eq=False)
class ProcessedImages:
    """A prompt's images, after the processor. Prompts about the same images hold the same object."""

    files: tuple[ImageFile, ...]
    pictures: list[Any]
    """As PIL images."""
    expansions: list[str]
    """The text that each image's placeholder becomes."""
    token_count: int
    """How many tokens their features replace."""
    tensors: dict[str, Tensor]
    typed_ids: dict[str, np.ndarray]
    """For each input of token types that the model takes, the token ids whose type is 1."""
    thumbnails: dict[str, bytes] = field(default_factory=dict)
    pixel_digests: list[str] = field(default_factory=list)
    owners: np.ndarray = field(default_factory=lambda: np.arange(0))
    boxes: np.ndarray = field(default_factory=lambda: np.empty((0, 4), np.float32))
    """For each image token: the number of its image, and its box there."""

    @property
    def key(self) -> str:
        return "+".join(file.digest for file in self.files)

    def without_pixels(self) -> "ProcessedImages":
        """A light copy, with stand-ins of the right shape, for use with features that are stored."""
        tensors = {
            name: value.new_ones(()).expand(value.shape) if name.startswith("pixel_") else value
            for name, value in self.tensors.items()
        }
        return replace(self, pictures=[], thumbnails={}, tensors=tensors)


@dataclass(frozen=True, eq=False)
class Prompt:
    example: Example
    ids: np.ndarray
    roles: np.ndarray
    token_types: dict[str, np.ndarray]
    images: ProcessedImages | None
    image_starts: list[int] = field(default_factory=list)
    """The position of each image's first token."""
    choices: ChoiceTokens | None = None
    label_positions: np.ndarray | None = None
    """In a multiple-choice prompt, a mask of the positions at and around its labels, and where it is answered."""
    text: str = ""
    offsets: np.ndarray | None = None
    """[tokens, 2]: each token's characters in `text`."""
    generated: int = 0
    """How many of the last tokens the model itself produced."""
    reply: str | None = None
    finished: bool | None = None
    """Their text, and whether the model ended them itself."""

    def __len__(self) -> int:
        return len(self.ids)

    def inputs(self) -> dict[str, Tensor]:
        """The arguments of a plain forward pass."""
        rows = {"input_ids": self.ids, "attention_mask": np.ones_like(self.ids), **self.token_types}
        pixels = self.images.tensors if self.images else {}
        return {name: torch.from_numpy(row)[None] for name, row in rows.items()} | pixels

    def positions(self, rule: str) -> np.ndarray:
        """The positions that a rule of `--positions` keeps."""
        every = np.arange(len(self))
        is_text = self.roles >= TEMPLATE
        if rule == "after-image":
            last_image = every[~is_text].max(initial=-1)
            return every[last_image + 1 :]
        generated = every[len(self) - self.generated :]
        return {"text": every[is_text], "last": every[-1:], "generated": generated, "all": every}[rule]

    def geometry(self) -> tuple[np.ndarray, np.ndarray]:
        """For each position: the number of its image, or -1; and its box there, or NaN."""
        owners = np.full(len(self), -1)
        boxes = np.full((len(self), 4), np.nan, np.float32)
        if self.images:
            owners[self.roles == IMAGE] = self.images.owners
            boxes[self.roles == IMAGE] = self.images.boxes
        return owners, boxes

    def trainable(self) -> np.ndarray:
        """VLM-MCQA's position rule, which keeps a translator from becoming a probe for the answer."""
        if self.label_positions is None:
            return np.ones(len(self), bool)
        return np.isin(np.arange(len(self)), self.positions("after-image")) & ~self.label_positions
