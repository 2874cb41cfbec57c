"""From examples to prompts: token ids with their roles, and pixels.

The processor runs once for a set of images, however many prompts ask about them. It tells us what each image
placeholder expands to; we tokenise the expanded text ourselves, which yields offsets and so roles. Each of
those runs also proves that our tokens are the processor's.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from actcache.data.examples import Example, Turn
from actcache.data.images import ImageFile, load_image, thumbnail
from actcache.runtime.errors import ActcacheError
from actcache.store.header import ROLES
from actcache.tracing.answers import Answers, find_answers, near_labels
from actcache.tracing.chat import STAND_IN, Chat, Span
from actcache.tracing.tokenizer import SafeTokenizer

IMAGE, DELIMITER, TEMPLATE, USER, ASSISTANT = range(len(ROLES))
DELIMITER_IDS = ("vision_start_token_id", "vision_end_token_id")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


@dataclass(eq=False)
class Visuals:
    """A set of images, processed. Prompts share an image set by holding the same object."""

    images: list[Any]
    thumbnails: dict[str, bytes]
    expansions: list[str]
    """The text that each image's placeholder becomes."""
    tensors: dict[str, Tensor]
    typed_ids: dict[str, np.ndarray]
    """For each input of token types that the model takes, the token ids whose type is 1."""


@dataclass(frozen=True, eq=False)
class Prompt:
    example: Example
    ids: np.ndarray
    roles: np.ndarray
    types: dict[str, np.ndarray]
    visuals: Visuals | None
    answers: Answers | None = None
    telling: np.ndarray | None = None
    """In a multiple-choice prompt, the positions at and around its labels, and those at which it is answered."""

    def __len__(self) -> int:
        return len(self.ids)

    def inputs(self) -> dict[str, Tensor]:
        """The arguments of a plain forward pass."""
        rows = {"input_ids": self.ids, "attention_mask": np.ones_like(self.ids), **self.types}
        pixels = self.visuals.tensors if self.visuals else {}
        return {name: torch.from_numpy(row)[None] for name, row in rows.items()} | pixels

    def positions(self, rule: str) -> np.ndarray:
        """The positions that a rule of `--positions` keeps."""
        every, is_text = np.arange(len(self)), self.roles >= TEMPLATE
        if rule == "after-image":
            return every[every[~is_text].max(initial=-1) + 1 :]
        return {"text": every[is_text], "last": every[-1:], "all": every}[rule]

    def trainable(self) -> np.ndarray:
        """VLM-MCQA's position rule, which keeps a translator from becoming a probe for the answer."""
        if self.telling is None:
            return np.ones(len(self), bool)
        return np.isin(np.arange(len(self)), self.positions("after-image")) & ~self.telling


class Tokens(NamedTuple):
    ids: np.ndarray
    roles: np.ndarray
    text: str
    starts: np.ndarray
    ends: np.ndarray
    """Each token's characters in the text."""


class Encoder:
    def __init__(self, processor: Any, config: Any, options: Mapping[str, Any]) -> None:
        self.processor, self.options, self.chat = processor, dict(options), Chat(processor)
        tokenizer = getattr(processor, "tokenizer", processor)
        self.bos: str | None = tokenizer.bos_token
        self.image_id: int = getattr(config, "image_token_id", -1)
        self.delimiter_ids = [getattr(config, name) for name in DELIMITER_IDS if hasattr(config, name)]
        placeholders = [self.image_id, getattr(config, "video_token_id", -1), *self.delimiter_ids]
        self.tokenizer = SafeTokenizer(tokenizer, placeholders)
        self.max_tokens: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
        # PaliGemma's processor takes the BOS over from its tokenizer, and raw text never meets the processor.
        bare = self.chat.multimodal and not self.chat.template and not self.tokenizer.encode("", True).ids
        self._raw_opening = self.bos if bare and self.bos else ""
        # transformers ignores a setting that it does not know.
        known = processor.image_processor.valid_kwargs.__annotations__ if self.chat.multimodal else {}
        for name in self.options.keys() - known.keys():
            settings = ", ".join(sorted(known)) or "none, since it reads no images"
            raise ActcacheError(f"the model's processor has no setting {name!r}; it has {settings}")

    @property
    def image_settings(self) -> dict[str, Any]:
        return self.processor.image_processor.to_dict() | self.options if self.chat.multimodal else {}

    def look(self, files: list[ImageFile]) -> Visuals | None:
        """Process a set of images, for all the prompts that have it."""
        if not files:
            return None
        if not self.chat.multimodal:
            raise ActcacheError("it has an image, and the model reads only text")
        images = [load_image(file) for file in files]
        probe, outputs = _probe(len(images)), self._process([images])
        ids = np.array(outputs["input_ids"][0])
        expansions = [image["replacement"] for image in outputs.get("text_replacement_offsets", [[]])[0]]
        typed = {name: np.unique(ids[np.array(outputs[name][0]) == 1]) for name in TOKEN_TYPES if name in outputs}
        pictures = {file.digest: thumbnail(image) for file, image in zip(files, images, strict=True)}
        visuals = Visuals(images, pictures, expansions, _pixels(outputs), typed)
        if len(expansions) != len(images) or not np.array_equal(self._tokenize(probe, False, visuals).ids, ids):
            raise ActcacheError(f"cannot reproduce the tokens of {type(self.processor).__name__} for its images")
        return visuals

    def pixels(self, sets: list[Visuals]) -> dict[str, Tensor]:
        """Of several prompts' images, as one batch. Each family pads and stacks them in its own way."""
        return _pixels(self._process([visuals.images for visuals in sets]))

    def frame(self, expansions: list[str]) -> tuple[list[int], str]:
        """Around a user's text: the ids before it, with these images, and the text from there to the reply."""
        turns = [Turn("user", [*[None] * len(expansions), STAND_IN])]
        text = self.chat.for_processor(turns) if self.chat.template else STAND_IN
        text = _expand(text, [], self.processor.image_token, expansions)[0] if expansions else text
        opening, _, closing = text.partition(STAND_IN)
        return self.tokenizer.encode(opening.rstrip(" "), self._needs_special_tokens(text, raw=False)).ids, closing

    def wrap(self, ids: np.ndarray, visuals: Visuals) -> Prompt:
        """Ids that were laid out elsewhere, as a prompt of no example."""
        types = {name: np.isin(ids, typed).astype(np.int64) for name, typed in visuals.typed_ids.items()}
        nothing = Example("", "", "", [], False, [], {}, [])
        return Prompt(nothing, ids, np.where(ids == self.image_id, IMAGE, TEMPLATE), types, visuals)

    def encode(self, example: Example, visuals: Visuals | None, prefill: str = "", window: int | None = None) -> Prompt:
        escape = self.tokenizer.escape
        turns = [Turn(speaker, [part and escape(part) for part in parts]) for speaker, parts in example.turns]
        if prefill and turns[-1].speaker == "assistant":
            raise ActcacheError("its last message is the assistant's, which leaves no reply for --prefill to open")
        ids, roles, text, starts, ends = self._tokenize(turns, example.raw, visuals, escape(prefill))
        if example.passage:
            kept = _ending(roles, min(filter(None, (window, self.max_tokens, len(ids)))))
            ids, roles = ids[kept], roles[kept]
        answers = telling = None
        if example.choices:
            lead, answers = find_answers(example.choices, text, ids[-1], self.tokenizer)
            telling = np.append(near_labels(example.choices.labels, text, starts, ends)[:-1], [True] * (1 + len(lead)))
            ids = np.append(ids, np.array(lead, ids.dtype))
            roles = np.append(roles, np.full(len(lead), USER if example.raw else ASSISTANT, roles.dtype))
        if self.max_tokens and len(ids) > self.max_tokens:
            remedy = "pass --window to cut it up" if example.raw else "shorten it or use fewer image tokens"
            raise ActcacheError(f"it is {len(ids):,} tokens and the model's limit is {self.max_tokens:,}; {remedy}")
        types = {name: np.isin(ids, typed) for name, typed in visuals.typed_ids.items()} if visuals else {}
        if not self.chat.template and "token_type_ids" in types:
            types["token_type_ids"] |= roles == ASSISTANT  # PaliGemma's reply is causal; its prompt is not.
        types = {name: row.astype(np.int64) for name, row in types.items()}
        return Prompt(example, ids, roles, types, visuals, answers, telling)

    def _process(self, sets: list[list[Any]]) -> dict[str, Any]:
        texts = [self.chat.for_processor(_probe(len(images))) for images in sets]
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                outputs = self.processor(
                    text=texts,
                    images=sets,
                    add_special_tokens=self._needs_special_tokens(texts[0], raw=False),
                    return_text_replacement_offsets=True,
                    images_kwargs=self.options | {"return_tensors": "pt"},
                    text_kwargs={"return_tensors": None, "padding": len(sets) > 1},
                )
        except Exception as error:  # Its validation raises classes from several libraries.
            raise ActcacheError(f"the model's processor refuses it: {' '.join(str(error).split()):.300}") from None
        return dict(outputs)

    def _needs_special_tokens(self, text: str, raw: bool) -> bool:
        """transformers' own rules, which never double the BOS."""
        if raw or not self.chat.template:
            return True
        return self.chat.multimodal and not (self.bos and text.startswith(self.bos))

    def _tokenize(self, turns: list[Turn], raw: bool, visuals: Visuals | None, prefill: str = "") -> Tokens:
        if raw:
            text = self._raw_opening + (turns[0].parts[0] or "")
            spans = [Span(len(self._raw_opening), len(text), "user")]
        else:
            text, spans = self.chat.render(turns, visuals.images if visuals else [])
        if visuals:
            text, spans = _expand(text, spans, self.processor.image_token, visuals.expansions)
        if prefill:
            spans.append(Span(len(text), len(text + prefill), "user" if raw else "assistant"))
        encoding = self.tokenizer.encode(text + prefill, self._needs_special_tokens(text, raw))
        ids = np.array(encoding.ids, np.int64)
        if not len(ids):
            raise ActcacheError("its text has no tokens")
        starts, ends = np.array(encoding.offsets).T
        starts = np.minimum(starts, np.r_[0, ends[:-1]])  # Some tokenizers leave spaces out of offsets.
        roles = np.full(len(ids), TEMPLATE, np.int8)
        for span in spans:
            roles[(starts < span.end) & (ends > span.start)] = ROLES.index(span.role)
        if visuals:
            roles[np.isin(ids, self.delimiter_ids)] = DELIMITER
            roles[ids == self.image_id] = IMAGE
        return Tokens(ids, roles, text + prefill, starts, ends)


def _probe(images: int) -> list[Turn]:
    return [Turn("user", [*[None] * images, "What is this?"])]


def _pixels(outputs: dict[str, Any]) -> dict[str, Tensor]:
    textual = ("input_ids", "attention_mask", "labels", "text_replacement_offsets", *TOKEN_TYPES)
    return {name: torch.as_tensor(value) for name, value in outputs.items() if name not in textual}


def _ending(roles: np.ndarray, limit: int) -> np.ndarray:
    """Of a passage's positions: any BOS, then as much of its end as fits, and no EOS."""
    own = np.flatnonzero(roles == USER)
    return np.concatenate([np.arange(own[0]), own[-max(limit - own[0], 1) :]])


def _expand(text: str, spans: list[Span], placeholder: str, expansions: list[str]) -> tuple[str, list[Span]]:
    """Put each image's text in its place. Its span goes first, so a token shared with words counts as words."""
    if text.count(placeholder) != len(expansions):
        raise ActcacheError(f"the chat template placed {text.count(placeholder)} of its {len(expansions)} images")
    images, at = [], 0
    for expansion in expansions:
        at, growth = text.index(placeholder, at), len(expansion) - len(placeholder)
        text = text[:at] + expansion + text[at + len(placeholder) :]
        spans = [Span(start + growth * (start > at), end + growth * (end > at), role) for start, end, role in spans]
        images.append(Span(at, at + len(expansion), "delimiter"))
        at += len(expansion)
    return text, images + spans
