"""From examples to prompts: token ids with their roles, and pixels.

The processor runs once for a set of images, however many prompts ask about them. It tells us what each image
placeholder expands to; we tokenise the expanded text ourselves, which yields offsets and so roles. Each of
those runs also proves that our tokens are the processor's.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from actcache.data.chats import Turn
from actcache.data.examples import Example
from actcache.data.images import ImageFile, load_image, pixel_digest, thumbnail
from actcache.runtime.errors import ActcacheError
from actcache.runtime.options import suggestion
from actcache.runtime.text.roles import ASSISTANT, DELIMITER, IMAGE, TEMPLATE, USER
from actcache.tracing.chat import STAND_IN, Chat, Span
from actcache.tracing.choices import find_choice_tokens, near_labels
from actcache.tracing.geometry import image_boxes
from actcache.tracing.prompts import Prefill, ProcessedImages, Prompt
from actcache.tracing.tokenizer import SafeTokenizer

DELIMITER_IDS = ("vision_start_token_id", "vision_end_token_id")
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
PIXEL_LIMITS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
NO_PREFILL = Prefill()


class Tokens(NamedTuple):
    ids: np.ndarray
    roles: np.ndarray
    text: str
    offsets: np.ndarray
    image_starts: list[int]


class Encoder:
    def __init__(self, processor: Any, config: Any, options: Mapping[str, Any], template: Mapping[str, Any]) -> None:
        """`options` are settings of the image processor, and `template` has arguments of the chat template."""
        self.processor = processor
        self.config = config
        self.options = dict(options)
        tokenizer = getattr(processor, "tokenizer", processor)
        self.bos: str | None = tokenizer.bos_token
        self.image_id: int = getattr(config, "image_token_id", -1)
        self.delimiter_ids = [getattr(config, name) for name in DELIMITER_IDS if hasattr(config, name)]
        self.placeholder_ids = [self.image_id, getattr(config, "video_token_id", -1), *self.delimiter_ids]
        self.tokenizer = SafeTokenizer(tokenizer, self.placeholder_ids)
        self.chat = Chat(processor, self.tokenizer.special_spellings, template)
        self.max_tokens: int | None = getattr(config.get_text_config(), "max_position_embeddings", None)
        self.vocabulary_size: int = config.get_text_config().vocab_size
        # PaliGemma's processor takes the BOS over from its tokenizer, and raw text never meets the processor.
        lacks_bos = self.chat.multimodal and not self.chat.template and not self.tokenizer.encode("", True).ids
        self._raw_opening = self.bos if lacks_bos and self.bos else ""
        # transformers ignores a setting that it does not know.
        known = processor.image_processor.valid_kwargs.__annotations__ if self.chat.multimodal else {}
        for name in self.options.keys() - known.keys():
            remedy = suggestion(name, sorted(known)) if known else "it has none, since it reads no images"
            raise ActcacheError(f"the model's processor has no setting {name!r}; {remedy}")

    def image_settings(self, format_version: int = 2) -> dict[str, Any]:
        """As they are used. A processor has defaults of its own over its image processor's, which format 1 left out."""
        if not self.chat.multimodal:
            return {}
        saved = self.processor.image_processor.to_dict()
        if format_version == 1:
            return saved | self.options
        defaults = getattr(self.processor, "images_kwargs", {})
        return saved | defaults | self._image_options

    @cached_property
    def _used_settings(self) -> dict[str, Any]:
        return self.image_settings()

    @cached_property
    def _image_options(self) -> dict[str, Any]:
        """transformers now takes Qwen's limits on pixels as the two edges of its `size`."""
        options = dict(self.options)
        edges = {edge: options.pop(name) for name, edge in PIXEL_LIMITS.items() if name in options}
        if edges:
            size = options.get("size") or self.processor.image_processor.to_dict()["size"]
            options["size"] = {edge: value for edge, value in (dict(size) | edges).items() if value is not None}
        return options

    def process_images(self, files: Sequence[ImageFile]) -> ProcessedImages | None:
        """Process a set of images, for all the prompts that have it."""
        if not files:
            return None
        if not self.chat.multimodal:
            raise ActcacheError("it has an image, and the model reads only text")
        pictures = [load_image(file) for file in files]
        outputs = self._run_processor([pictures])
        ids = np.array(outputs["input_ids"][0])
        types = {name: np.array(outputs[name][0]) for name in TOKEN_TYPES if name in outputs}
        images = ProcessedImages(
            files=tuple(files),
            pictures=pictures,
            expansions=[image["replacement"] for image in outputs.get("text_replacement_offsets", [[]])[0]],
            token_count=int((ids == self.image_id).sum()),
            tensors=_pixels(outputs),
            typed_ids={name: np.unique(ids[values == 1]) for name, values in types.items()},
            thumbnails={file.digest: thumbnail(picture) for file, picture in zip(files, pictures, strict=True)},
            pixel_digests=[pixel_digest(picture) for picture in pictures],
        )
        tokens = (
            self._tokenize(_sample_turns(len(files)), False, images) if len(images.expansions) == len(files) else None
        )
        if tokens is None or not np.array_equal(tokens.ids, ids):
            raise ActcacheError(f"cannot reproduce the tokens of {type(self.processor).__name__} for its images")
        images.owners = np.searchsorted(tokens.image_starts, np.flatnonzero(tokens.roles == IMAGE), side="right") - 1
        counts = np.bincount(images.owners, minlength=len(files)).tolist()
        images.boxes = image_boxes(images, counts, self._used_settings, self.config)
        return images

    def joint_pixels(self, sets: Sequence[ProcessedImages]) -> dict[str, Tensor]:
        """Of several prompts' images, as one batch. Each family pads and stacks them in its own way."""
        if len(sets) == 1:
            return sets[0].tensors
        return _pixels(self._run_processor([images.pictures for images in sets]))

    def frame(self, expansions: list[str]) -> tuple[list[int], str]:
        """Around a user's text: the ids before it, with these images, and the text from there to the reply."""
        turns = [Turn("user", [*[None] * len(expansions), STAND_IN])]
        text = self.chat.for_processor(turns) if self.chat.template else STAND_IN
        if expansions:
            text, _ = _expand_images(text, [], self.processor.image_token, expansions)
        opening, _, closing = text.partition(STAND_IN)
        return self.tokenizer.encode(opening.rstrip(" "), self._needs_special_tokens(text, raw=False)).ids, closing

    def wrap(self, ids: np.ndarray, images: ProcessedImages | None) -> Prompt:
        """Ids that were laid out elsewhere, as a prompt of no example."""
        nothing = Example(id="", group="", place="", turns=[], raw=False, images=[], columns={}, subjects=[])
        roles = np.where(ids == self.image_id, IMAGE, TEMPLATE)
        return Prompt(nothing, ids, roles, self._token_types(ids, roles, images), images)

    def encode(
        self, example: Example, images: ProcessedImages | None, prefill: Prefill = NO_PREFILL, window: int | None = None
    ) -> Prompt:
        """`images` are the example's, processed. `window` is the most tokens that a passage keeps."""
        prefill = prefill.of(example)
        if prefill.text and example.turns[-1].speaker == "assistant":
            raise ActcacheError("its last message is the assistant's, which leaves no reply for --prefill to open")
        if example.reply_ids and self._said(example):
            asked = replace(example, turns=example.turns[:-1], reply_ids=None)
            prompt = replace(self.replied(self.encode(asked, images), example.reply_ids), example=example)
        elif example.passage:
            prompt = self._encode_passage(example, window)
        else:
            self._refuse_misfits(example)
            tokens = self._tokenize(self._escaped(example.turns), example.raw, images, prefill)
            prompt = Prompt(example, token_types={}, images=images, **tokens._asdict())
        if example.choices:
            prompt = self._with_choices(prompt)
        if self.max_tokens and len(prompt) > self.max_tokens:
            raise self._too_long(example, f"{len(prompt):,}")
        unknown = prompt.ids[(prompt.ids >= self.vocabulary_size) & (prompt.roles != IMAGE)].tolist()
        if unknown:
            raise ActcacheError(
                f"its token {self.tokenizer.spell(unknown)[0]!r} has the id {unknown[0]:,}, "
                f"and the model has only {self.vocabulary_size:,} embeddings"
            )
        return replace(prompt, token_types=self._token_types(prompt.ids, prompt.roles, images))

    def encode_open(self, example: Example, images: ProcessedImages | None, prefill: Prefill) -> Prompt:
        """For a model that is to reply. Nothing is added for a multiple-choice record's labels."""
        if example.turns[-1].speaker == "assistant":
            raise ActcacheError("its last message is the assistant's, which leaves nothing to --generate")
        prompt = replace(self.encode(replace(example, choices=None), images, prefill), example=example)
        if len(prompt) == self.max_tokens:
            raise self._too_long(example, f"{len(prompt):,} with no reply")
        return replace(prompt, label_positions=_label_positions(prompt)) if example.choices else prompt

    def replied(self, prompt: Prompt, ids: list[int], finished: bool | None = None) -> Prompt:
        """The prompt with a reply that the model produced."""
        longer = self.extended(prompt, ids, ASSISTANT)
        return replace(longer, generated=len(ids), reply=self.tokenizer.decode(ids), finished=finished)

    def _said(self, example: Example) -> bool:
        """Whether the tokens that came with its last message are this tokenizer's for that text."""
        return [self.tokenizer.decode(example.reply_ids or [])] == example.turns[-1].parts

    def _refuse_misfits(self, example: Example) -> None:
        """What can be seen without tokenising the whole."""
        if self.max_tokens and self.tokenizer.clearly_exceeds(example.texts, self.max_tokens):
            raise self._too_long(example, f"over {self.max_tokens:,}")
        if len(example.turns) == 1 and "messages" not in example.columns and self.chat.is_rendered(example.texts[0]):
            raise ActcacheError(
                "it is a chat that the model's template has rendered, and its special tokens would be spelt out "
                "as text; give it as `messages`"
            )

    def _too_long(self, example: Example, size: str) -> ActcacheError:
        remedy = "pass --window to cut it up" if example.raw else "shorten it or use fewer image tokens"
        return ActcacheError(f"it is {size} tokens and the model's limit is {self.max_tokens:,}; {remedy}")

    def _encode_passage(self, example: Example, window: int | None) -> Prompt:
        """Any BOS, then as much of the text's end as fits, and no EOS."""
        text = example.texts[0]
        limit = min(filter(None, (window, self.max_tokens)), default=None)
        if limit:
            text = self.tokenizer.ending(text, limit)
        tokens = self._tokenize(self._escaped([Turn("user", [text])]), raw=True, images=None)
        own = np.flatnonzero(tokens.roles == USER)
        room = max(limit - own[0], 1) if limit else len(own)
        kept = np.concatenate([np.arange(own[0]), own[-room:]])
        return Prompt(example, tokens.ids[kept], tokens.roles[kept], token_types={}, images=None)

    def _with_choices(self, prompt: Prompt) -> Prompt:
        """Add the tokens that all the labels begin with, and mark the positions that would give the answer away."""
        example = prompt.example
        assert example.choices
        choices = find_choice_tokens(example.choices, prompt.text, prompt.ids[-1], self.tokenizer)
        prompt = replace(prompt, choices=choices, label_positions=_label_positions(prompt))
        return self.extended(prompt, choices.lead)

    def extended(self, prompt: Prompt, ids: list[int], role: int | None = None) -> Prompt:
        """The prompt with more tokens, which by default have the prefill's role."""
        role = role or (USER if prompt.example.raw else ASSISTANT)
        longer = np.append(prompt.ids, np.array(ids, prompt.ids.dtype))
        roles = np.append(prompt.roles, np.full(len(ids), role, prompt.roles.dtype))
        prompt = replace(prompt, ids=longer, roles=roles, token_types=self._token_types(longer, roles, prompt.images))
        if prompt.offsets is not None:
            prompt = replace(
                prompt, offsets=np.pad(prompt.offsets, ((0, len(ids)), (0, 0)), constant_values=len(prompt.text))
            )
        if prompt.label_positions is not None:
            prompt = replace(prompt, label_positions=np.append(prompt.label_positions, np.ones(len(ids), bool)))
        return prompt

    def _token_types(self, ids: np.ndarray, roles: np.ndarray, images: ProcessedImages | None) -> dict[str, np.ndarray]:
        if images is None:
            return {}
        types = {name: np.isin(ids, typed) for name, typed in images.typed_ids.items()}
        # Gemma 3 gives type 1 to images. PaliGemma gives it to the reply, which alone is causal.
        if "token_type_ids" in types and self.image_id not in images.typed_ids["token_type_ids"]:
            types["token_type_ids"] |= roles == ASSISTANT
        return {name: row.astype(np.int64) for name, row in types.items()}

    def _escaped(self, turns: list[Turn]) -> list[Turn]:
        return [Turn(speaker, [part and self.tokenizer.escape(part) for part in parts]) for speaker, parts in turns]

    def _run_processor(self, sets: list[list[Any]]) -> dict[str, Any]:
        texts = [self.chat.for_processor(_sample_turns(len(pictures))) for pictures in sets]
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                outputs = self.processor(
                    text=texts,
                    images=sets,
                    add_special_tokens=self._needs_special_tokens(texts[0], raw=False),
                    return_text_replacement_offsets=True,
                    images_kwargs=self._image_options | {"return_tensors": "pt"},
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

    def _tokenize(
        self, turns: list[Turn], raw: bool, images: ProcessedImages | None, prefill: Prefill = NO_PREFILL
    ) -> Tokens:
        if raw:
            text = self._raw_opening + (turns[0].parts[0] or "")
            spans = [Span(len(self._raw_opening), len(text), USER)]
        else:
            text, spans = self.chat.render(turns, images.pictures if images else [], prefill.template_options)
        if images:
            text, spans = _expand_images(text, spans, self.processor.image_token, images.expansions)
        add_special_tokens = self._needs_special_tokens(text, raw)
        if prefill.text:
            reply_start = len(text)
            text += self.tokenizer.escape(prefill.text)
            spans.append(Span(reply_start, len(text), USER if raw else ASSISTANT))
        encoding = self.tokenizer.encode(text, add_special_tokens)
        ids = np.array(encoding.ids, np.int64)
        if not len(ids):
            raise ActcacheError("its text has no tokens")
        starts, ends = np.array(encoding.offsets).T
        starts = np.minimum(starts, np.r_[0, ends[:-1]])  # Some tokenizers leave spaces out of offsets.
        roles = np.full(len(ids), TEMPLATE, np.int8)
        for span in spans:
            roles[(starts < span.end) & (ends > span.start)] = span.role
        if images:
            roles[np.isin(ids, self.delimiter_ids)] = DELIMITER
            roles[ids == self.image_id] = IMAGE
        image_spans = [span for span in spans if span.role == DELIMITER]
        image_starts = [int(np.argmax((roles == IMAGE) & (ends > span.start))) for span in image_spans]
        return Tokens(ids, roles, text, np.column_stack([starts, ends]), image_starts)


def _label_positions(prompt: Prompt) -> np.ndarray:
    assert prompt.example.choices and prompt.offsets is not None
    marked = near_labels(prompt.example.choices.labels, prompt.text, *prompt.offsets.T)
    marked[-1] = True
    return marked


def _sample_turns(images: int) -> list[Turn]:
    return [Turn("user", [*[None] * images, "What is this?"])]


def _pixels(outputs: dict[str, Any]) -> dict[str, Tensor]:
    textual = ("input_ids", "attention_mask", "labels", "text_replacement_offsets", *TOKEN_TYPES)
    return {name: torch.as_tensor(value) for name, value in outputs.items() if name not in textual}


def _expand_images(text: str, spans: list[Span], placeholder: str, expansions: list[str]) -> tuple[str, list[Span]]:
    """Put each image's text in its place. Its span goes first, so a token shared with words counts as words."""
    if text.count(placeholder) != len(expansions):
        raise ActcacheError(f"the chat template placed {text.count(placeholder)} of its {len(expansions)} images")
    image_spans = []
    place = 0
    for expansion in expansions:
        place = text.index(placeholder, place)
        text = text[:place] + expansion + text[place + len(placeholder) :]
        spans = [span.shifted(place, len(expansion) - len(placeholder)) for span in spans]
        image_spans.append(Span(place, place + len(expansion), DELIMITER))
        place += len(expansion)
    return text, image_spans + spans
