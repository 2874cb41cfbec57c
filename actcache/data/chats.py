"""A record's `messages`, as turns and images. Whatever would not reach the model is refused."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from actcache.data.images import ImageFile
from actcache.data.marks import MARK, split_at_marks
from actcache.runtime.errors import ActcacheError

SPEAKERS = ("system", "user", "assistant", "tool")
SHAREGPT_SPEAKERS = {"human": "user", "gpt": "assistant", "observation": "tool"}
UNREAD_KEYS = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking", "image", "images", "audio")
IMAGE_KEYS = ("image", "path", "url")
# The keys that each type of content item may have. TRL's datasets number their images with `index`.
ITEM_KEYS = {"text": {"type", "text"}, "image": {"type", "index", *IMAGE_KEYS}}
# OpenAI's types, each with ours.
OPENAI_TYPES = {"input_text": "text", "output_text": "text", "image_url": "image", "input_image": "image"}
ITEMS_AS_JSON = re.compile(r'\s*\[\s*\{.*"type"\s*:\s*"(?:text|image)".*\}\s*\]\s*', re.DOTALL)


class Turn(NamedTuple):
    speaker: str
    parts: list[str | None]
    """Texts, with None wherever the example's next image goes."""


class Reply(str):
    """A model's reply, which remembers its tokens. As a chat's last message it is traced as exactly those."""

    ids: list[int]


def reply_ids(messages: list[Any]) -> list[int] | None:
    """Of a chat that `parse_chat` has accepted, if it ends with such a reply."""
    last = _from_sharegpt(messages[-1])
    items = _content_items(last) if len(messages) > 1 and last["role"] == "assistant" else []
    text = items[0].get("text") if len(items) == 1 else None
    return text.ids if isinstance(text, Reply) else None


def parse_chat(
    messages: list[Any], own_images: list[ImageFile], find_image: Callable[[Any], ImageFile]
) -> tuple[list[Turn], list[ImageFile]]:
    """The turns, and their images in order. The record's `own_images` fill the chat's empty slots."""
    turns = []
    slots: list[ImageFile | None] = []
    for message in map(_from_sharegpt, messages):
        items = _content_items(message)
        turn = Turn(message["role"], [])
        for item in items:
            if item["type"] == "text":
                turn.parts.append(require_text(item.get("text"), "a message's content"))
                continue
            if item.get("index", slots.count(None)) != slots.count(None):
                raise ActcacheError("an image item's `index` is out of order; list `images` in the order of use")
            given = [item[key] for key in IMAGE_KEYS if key in item]
            turn.parts.append(None)
            slots.append(find_image(given[0]) if given else None)
        turns.append(turn)
    first_user = next((turn for turn in turns if turn.speaker == "user"), None)
    marks = sum(part.count(MARK) for turn in turns for part in turn.parts if part)
    if own_images and not slots and marks == len(own_images):
        return [
            Turn(speaker, [each for part in parts for each in split_at_marks(part or "")]) for speaker, parts in turns
        ], own_images
    if own_images and not slots and first_user:
        first_user.parts[:0] = [None] * len(own_images)
        return turns, own_images
    if slots.count(None) != len(own_images):
        raise ActcacheError(f"the messages have {slots.count(None)} empty image slots for {len(own_images)} images")
    spare = iter(own_images)
    return turns, [slot or next(spare) for slot in slots]


def require_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ActcacheError(f"{name} must be a string, not {type(value).__name__}")
    return str(value)


def _from_sharegpt(message: Any) -> Any:
    if not isinstance(message, Mapping) or message.get("from") is None or message.get("role") is not None:
        return message
    speaker = str(message["from"]).strip().lower()
    return {**message, "role": SHAREGPT_SPEAKERS.get(speaker, speaker), "content": message.get("value")}


def _from_openai(item: Any) -> Any:
    """`detail` says how OpenAI's own service is to size the image, and means nothing to another model."""
    if not isinstance(item, Mapping) or not isinstance(item.get("type"), str) or item["type"] not in OPENAI_TYPES:
        return item
    ours = {key: value for key, value in item.items() if key not in ("image_url", "detail")}
    ours["type"] = OPENAI_TYPES[item["type"]]
    url = item.get("image_url")
    return ours | {"url": url.get("url") if isinstance(url, Mapping) else url}


def _content_items(message: Any) -> list[dict[str, Any]]:
    """A message's content as typed items, less the null keys that Arrow gives every item of a column."""
    if not isinstance(message, Mapping) or message.get("role") not in SPEAKERS:
        raise ActcacheError(f"each message needs `content` and a `role` out of {', '.join(SPEAKERS)}")
    for key in UNREAD_KEYS:
        if is_given(message.get(key)):
            raise ActcacheError(f"a message's `{key}` is not supported; put it into the message's `content`")
    content = message.get("content")
    if isinstance(content, str) and ITEMS_AS_JSON.fullmatch(content):
        raise ActcacheError(
            "a message's content is the JSON source of a list of items; parse it, or make it a text item"
        )
    if not isinstance(content, list | tuple) and getattr(content, "ndim", None) != 1:
        return [{"type": "text", "text": content}]
    items = []
    for item in map(_from_openai, content):  # type: ignore[arg-type]
        kind = item.get("type") if isinstance(item, Mapping) else type(item).__name__
        if kind not in ITEM_KEYS:
            raise ActcacheError(f"message content of type {kind!r} is not supported; use text or image")
        given = {key: value for key, value in item.items() if value is not None}
        if unread := [key for key, value in given.items() if key not in ITEM_KEYS[kind] and is_given(value)]:
            remedy = "size images with --processor" if kind == "image" else "remove it"
            raise ActcacheError(f"`{unread[0]}` in an item of type {kind} would not be applied; {remedy}")
        items.append(given)
    return items


def is_given(value: Any) -> bool:
    """Whether a field says anything. Tables fill those that do not with null, an empty text or an empty list."""
    if isinstance(value, str | list | tuple | Mapping):
        return bool(value)
    return value is not None and getattr(value, "size", 1) != 0
