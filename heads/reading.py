"""From rows to their last states, through a live trace. Rows about one state share its prefix in one tree.

Under `block` and `parallel` an option's states are not a function of the tokens before it alone, so sharing
stops where the options begin. A bidirectional backbone shares nothing but the images' features.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from actcache.data.images import ImageFile
from actcache.heads.features import Features
from actcache.heads.sequences import Row, Sequences
from actcache.runtime.errors import ActcacheError, first_line
from actcache.tracing.backbone import Backbone, Finished
from actcache.tracing.encoder import IMAGE
from actcache.tracing.packing import FULL, SLIDING, Strand, attention_windows, flat_paths, pack
from actcache.tracing.runner import BATCH_TOKENS, MAX_PADDING, TOLERANCES
from actcache.tracing.tree import batch_trees, grow_trees

Images = tuple[ImageFile, ...]
Edit = Callable[[], None]
"""nnsight code to run within each trace of the decoder."""


class Shown(NamedTuple):
    images: Images
    row: Row


class Reader:
    def __init__(self, backbone: Backbone, sequences: Sequences, attention: str | None) -> None:
        self.backbone, self.sequences, self.attention = backbone, sequences, attention
        self.windows = attention_windows(backbone.checkpoint.text_config)
        self.embed = backbone.module.get_input_embeddings()
        if attention:
            self._prove()

    def read(
        self, shown: list[Shown], features: Features, edit: Edit | None = None
    ) -> Iterator[tuple[int, Float[Tensor, "tokens d"]]]:
        """Each row's number and its states after the final norm, in any order."""
        openings = {images: self._opening(images, features) for images in dict.fromkeys(each.images for each in shown)}
        for pictured in (True, False):  # With images, some decoders take more inputs.
            numbers = [number for number, each in enumerate(shown) if bool(each.images) == pictured]
            some = [shown[number] for number in numbers]
            strands = [self._strand(openings[images], row) for images, row in some]
            families = [images if self.attention else None for images, _ in some]
            yield from ((numbers[at], h) for at, h in self._trace([row for _, row in some], strands, families, edit))

    def _trace(
        self, rows: list[Row], strands: list[Strand], families: list[Images | None], edit: Edit | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        keys = [row.ids.copy() for row in rows]
        if self.attention != "causal":
            for number, row in enumerate(rows):
                keys[number][row.starts[0]] = -1 - number
        hardware = self.backbone.device.type
        for trees in batch_trees(
            grow_trees(keys, families, BATCH_TOKENS[hardware]), BATCH_TOKENS[hardware], MAX_PADDING[hardware]
        ):
            inputs = pack(trees, strands, self.windows, self.embed.weight)
            if not self.attention:
                inputs["attention_mask"] = torch.arange(trees[0].size) < torch.tensor([[tree.size] for tree in trees])
            states = self._last_states(inputs, edit).flatten(0, 1)
            paths = flat_paths(trees)
            gathered = states[torch.from_numpy(np.concatenate(paths)).to(states.device)].split(list(map(len, paths)))
            yield from zip((member for tree in trees for member in tree.members), gathered, strict=True)

    def _last_states(self, inputs: dict[str, Tensor], edit: Edit | None = None) -> Tensor:
        found = []
        with suppress(Finished), self.backbone.decoder.trace(**inputs, use_cache=False):
            if edit:
                edit()
            found.append(self.backbone.norm.output)
            raise Finished
        return found[0]

    def _opening(self, images: Images, features: Features) -> Strand | None:
        """As the model hands it to its decoder, where it has images."""
        if not (visuals := features.visuals(images)):
            return None
        prompt = self.sequences.encoder.wrap(np.array(self.sequences.opening(visuals)), visuals)
        strand = Strand.of_inputs(self.backbone.decoder_inputs(prompt, features.of(images)), list(self.windows))
        first = int(np.argmax(prompt.roles == IMAGE))
        if torch.equal(strand.values["inputs_embeds"][first], self._embedded(prompt.ids[first : first + 1])[0]):
            raise ActcacheError(f"{type(self.backbone.module).__name__} ignores the image features that it is given")
        return strand

    def _strand(self, opening: Strand | None, row: Row) -> Strand:
        device, depth, option = self.backbone.device, np.arange(len(row.ids)), np.full(len(row.ids), -1)
        span = slice(row.starts[0], row.starts[-1])
        option[span] = np.repeat(np.arange(len(row.markers)), np.diff(row.starts))
        if self.attention == "parallel":
            depth[span] -= (row.starts - row.starts[0])[option[span]]
        known = len(opening.values["position_ids"]) if opening else 0
        values = {
            "inputs_embeds": self._embedded(row.ids[known:]),
            "position_ids": torch.from_numpy(depth[known:]).to(device),
        }
        if opening:  # Text goes on from the images' highest position, on every axis of M-RoPE.
            positions = opening.values["position_ids"]
            later = values["position_ids"] - known + positions.max() + 1
            values["position_ids"] = later[:, None].expand(-1, positions.shape[1]) if positions.ndim == 2 else later
            blank = {name: value.new_zeros(len(later), *value.shape[1:]) for name, value in opening.values.items()}
            values = {name: torch.cat([value, (blank | values)[name]]) for name, value in opening.values.items()}
        if not self.attention:
            return Strand(values, {})
        return Strand(values, {kind: self._sight(depth, option, kind, opening) for kind in self.windows})

    def _sight(self, depth: np.ndarray, option: np.ndarray, kind: str, opening: Strand | None) -> Tensor:
        back, both = depth[:, None] - depth, (option[:, None] >= 0) & (option >= 0)
        sees = back >= 0
        if self.attention == "block":
            sees |= both
        elif self.attention == "parallel":
            sees &= ~both | (option[:, None] == option)
        sight = torch.from_numpy(sees & (back < (self.windows[kind] or len(depth))))
        if opening and (own := opening.sights.get(kind)) is not None:
            sight[: len(own), : len(own)] = own
        return sight

    def _embedded(self, ids: np.ndarray) -> Tensor:
        return self.embed(torch.from_numpy(ids).to(self.backbone.device))

    @torch.no_grad()
    def _prove(self) -> None:
        """The decoder must be causal and obey a tree's mask and positions: recurrent layers and ALiBi do not."""
        backbone, encoder = self.backbone, self.sequences.encoder
        refusal = f"{type(backbone.module).__name__} cannot carry a Laya head"
        if not self.windows.keys() <= {FULL, SLIDING} or (encoder.chat.multimodal and not encoder.chat.template):
            raise ActcacheError(f"{refusal}: its prompts are not read by causal attention")
        texts = [f"The capital of France is Paris, and {end}" for end in ("2 + 2 = 4", "that of Peru is Lima")]
        spelt = [np.array(encoder.tokenizer.encode(text, add_special_tokens=True).ids) for text in texts]
        rows = [Row(ids, np.array([len(ids) - 1, len(ids)]), np.array([len(ids) - 1])) for ids in spelt]
        try:
            shared = dict(self._trace(rows, [self._strand(None, row) for row in rows], [(), ()]))
        except (RuntimeError, ValueError, TypeError) as error:
            raise ActcacheError(f"{refusal}: it takes no attention mask ({first_line(error)})") from None
        for number, ids in enumerate(spelt):
            alone = self._last_states({"input_ids": torch.from_numpy(ids)[None]})[0]
            gap = functional.pairwise_distance(shared[number].float(), alone.float()) / alone.float().norm(dim=1)
            if not gap.mean() <= TOLERANCES[alone.dtype]:
                raise ActcacheError(f"{refusal}: under a mask its states differ from a plain pass by {gap.mean():.1%}")
