"""From a head's rows to their last states, through the packed trace. Rows about one state share its prefix.

Under `block` and `parallel` an option's states are not a function of the tokens before it alone, so a row forks where
its options begin. A bidirectional backbone shares nothing but the images' features.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from einops import rearrange, repeat
from jaxtyping import Float
from torch import Tensor

from actcache.heads.sequences import Sequences, TokenRow
from actcache.runtime.devices import is_out_of_memory
from actcache.runtime.errors import ActcacheError, first_line
from actcache.runtime.text.roles import IMAGE
from actcache.tracing.backbone import Backbone, traced
from actcache.tracing.checks import plain_trace, unexplained_gap
from actcache.tracing.features import ImageFeatures, Images
from actcache.tracing.inputs import DecoderInputs, attention_windows, obeys_masks
from actcache.tracing.memory import TokenBudget
from actcache.tracing.packing import pack, plan_batches
from actcache.tracing.tree import common_prefix

NO_OPTION = -1
Edit = Callable[[], None]
"""nnsight code to run within each trace of the decoder."""
States = Float[Tensor, "tokens d"]


class RowWithImages(NamedTuple):
    images: Images
    row: TokenRow


class RowTracer:
    def __init__(self, backbone: Backbone, sequences: Sequences, attention: str | None) -> None:
        """`attention` is how the options see each other, or None for a bidirectional backbone."""
        self.backbone = backbone
        self.sequences = sequences
        self.attention = attention
        self.windows = attention_windows(backbone.checkpoint.text_config)
        self.budget = TokenBudget(backbone.device)
        if attention:
            self._require_masks_obeyed()

    def last_states(self, rows: list[RowWithImages], features: ImageFeatures, edit: Edit | None = None) -> list[States]:
        """Each row's states after the final norm."""
        distinct_images = dict.fromkeys(images for images, _ in rows)
        openings = {images: self._opening(images, features) for images in distinct_images}
        inputs = [self._decoder_inputs(openings[images], row) for images, row in rows]
        # With images, some decoders take more arguments, so the two kinds cannot share a batch.
        with_images = [each for each in inputs if each.images]
        without_images = [each for each in inputs if not each.images]
        states: dict[DecoderInputs, States] = {}
        for alike in (with_images, without_images):
            for batch_states in self.budget.run(alike, partial(self._trace, edit), _too_large):
                states |= batch_states
        return [states[each] for each in inputs]

    def _trace(
        self, edit: Edit | None, rows: list[DecoderInputs]
    ) -> Iterator[tuple[list[DecoderInputs], dict[DecoderInputs, States]]]:
        """For each batch that the budget allows, its rows and their states."""

        def read_norm() -> Tensor:
            if edit:
                edit()
            return self.backbone.norm.output

        for trees in plan_batches(rows, self.budget, short_rows=False):
            batch = pack(self.backbone, rows, trees)
            output = traced(self.backbone.decoder, batch.inputs, read_norm)
            by_node = rearrange(output, "rows tokens d -> (rows tokens) d")
            nodes = torch.from_numpy(np.concatenate(batch.nodes)).to(by_node.device)
            members = [rows[member] for member in batch.members]
            by_member = by_node[nodes].split([len(row) for row in members])
            yield members, dict(zip(members, by_member, strict=True))

    def _opening(self, images: Images, features: ImageFeatures) -> DecoderInputs | None:
        """The start of a row, as far as its images, as the model hands it to its decoder."""
        (processed,) = features.processed([images])
        if processed is None:
            return None
        prompt = self.sequences.encoder.wrap(np.array(self.sequences.opening(processed)), processed)
        opening = DecoderInputs.of(self.backbone, prompt, features.of(processed))
        first_image_token = int(np.argmax(prompt.roles == IMAGE))
        (placeholder,) = self._embed(prompt.ids[[first_image_token]])
        if torch.equal(opening.values["inputs_embeds"][first_image_token], placeholder):
            raise ActcacheError(f"{type(self.backbone.module).__name__} ignores the image features that it is given")
        return opening

    def _decoder_inputs(self, opening: DecoderInputs | None, row: TokenRow) -> DecoderInputs:
        """The whole row: the opening, if it has images, and then its text."""
        options = slice(row.starts[0], row.starts[-1])
        option_of = np.full(len(row.ids), NO_OPTION)
        option_of[options] = np.repeat(np.arange(len(row.markers)), np.diff(row.starts))
        positions = np.arange(len(row.ids))
        if self.attention == "parallel":  # Every option starts at the first one's position.
            offsets = row.starts - row.starts[0]
            positions[options] -= offsets[option_of[options]]
        text_start = len(opening) if opening else 0
        values = {
            "inputs_embeds": self._embed(row.ids[text_start:]),
            "position_ids": torch.from_numpy(positions[text_start:] - text_start).to(self.backbone.device),
        }
        if opening:
            values = _continued(opening.values, values)
        images = opening.images if opening else ""
        if not self.attention:
            return DecoderInputs(row.ids, images, values, masks={}, fork=0)
        masks = {kind: self._mask(positions, option_of, kind, opening) for kind in self.windows}
        fork = len(row.ids) if self.attention == "causal" else int(row.starts[0])
        return DecoderInputs(row.ids, images, values, masks, fork)

    def _mask(self, positions: np.ndarray, option_of: np.ndarray, kind: str, opening: DecoderInputs | None) -> Tensor:
        """[tokens, tokens], for the layers of one kind: whether the first token attends to the second."""
        distance = positions[:, None] - positions
        in_option = option_of != NO_OPTION
        both_in_options = in_option[:, None] & in_option
        sees = distance >= 0
        if self.attention == "block":
            sees |= both_in_options
        elif self.attention == "parallel":
            same_option = option_of[:, None] == option_of
            sees &= same_option | ~both_in_options
        if window := self.windows[kind]:
            sees &= distance < window
        mask = torch.from_numpy(sees)
        if opening and kind in opening.masks:
            mask[: len(opening), : len(opening)] = opening.masks[kind]
        return mask

    def _embed(self, ids: np.ndarray) -> Tensor:
        return self.backbone.module.get_input_embeddings()(torch.from_numpy(ids).to(self.backbone.device))

    @torch.no_grad()
    def _require_masks_obeyed(self) -> None:
        """The decoder must be causal and obey a tree's mask and positions: recurrent layers and ALiBi do not."""
        backbone = self.backbone
        encoder = self.sequences.encoder
        refusal = f"{type(backbone.module).__name__} cannot carry a Laya head"
        is_prefix_lm = encoder.chat.multimodal and not encoder.chat.template  # As PaliGemma is.
        if is_prefix_lm or not obeys_masks(backbone.checkpoint.text_config):
            raise ActcacheError(f"{refusal}: its prompts are not read by causal attention")
        texts = [f"The capital of France is Paris, and {end}" for end in ("2 + 2 = 4", "that of Peru is Lima")]
        prompts = [encoder.wrap(np.array(encoder.tokenizer.encode(text, True).ids), None) for text in texts]
        rows = [DecoderInputs.of(backbone, prompt, embed=True) for prompt in prompts]
        try:
            ((_, packed),) = self._trace(None, rows)
        except (RuntimeError, ValueError, TypeError) as error:
            if is_out_of_memory(error):
                raise
            raise ActcacheError(f"{refusal}: it takes no attention mask ({first_line(error)})") from None
        fork = common_prefix(*(prompt.ids for prompt in prompts))
        for prompt, row in zip(prompts, rows, strict=True):
            plain_pass = partial(plain_trace, backbone, backbone.plain_inputs(prompt), lambda: backbone.norm.output)
            parts = [slice(fork), slice(fork, None)]
            if gap := unexplained_gap(packed[row][None], plain_pass, backbone.module.dtype, parts):
                raise ActcacheError(f"{refusal}: under a mask its states differ from a plain pass by {gap:.1%}")


def _continued(opening: dict[str, Tensor], text: dict[str, Tensor]) -> dict[str, Tensor]:
    """Text goes on from the images' highest position, on every axis of M-RoPE, and has no other image inputs."""
    positions = opening["position_ids"]
    text_positions = text["position_ids"] + positions.max() + 1
    if positions.ndim == 2:
        text_positions = repeat(text_positions, "tokens -> tokens axes", axes=positions.shape[1])
    zeros = {name: value.new_zeros(len(text_positions), *value.shape[1:]) for name, value in opening.items()}
    rest = zeros | text | {"position_ids": text_positions}
    return {name: torch.cat([value, rest[name]]) for name, value in opening.items()}


def _too_large(row: DecoderInputs) -> NoReturn:
    raise ActcacheError(f"a row of {len(row):,} tokens does not fit in memory; use smaller images, or smaller batches")
