"""A record's `messages`, as turns and images. Whatever would not reach the model is refused."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from actcache.data.images import ImageFile
from actcache.runtime.errors import ActcacheError

SPEAKERS = ("system", "user", "assistant", "tool")
UNREAD_KEYS = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking", "image", "images", "audio")
IMAGE_KEYS = ("image", "path", "url")
# The keys that each type of content item may have. TRL's datasets number their images with `index`.
ITEM_KEYS = {"text": {"type", "text"}, "image": {"type", "index", *IMAGE_KEYS}}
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
    items = _content_items(messages[-1]) if len(messages) > 1 and messages[-1]["role"] == "assistant" else []
    text = items[0].get("text") if len(items) == 1 else None
    return text.ids if isinstance(text, Reply) else None


def parse_chat(
    messages: list[Any], own_images: list[ImageFile], find_image: Callable[[Any], ImageFile]
) -> tuple[list[Turn], list[ImageFile]]:
    """The turns, and their images in order. The record's `own_images` fill the chat's empty slots."""
    turns = []
    slots: list[ImageFile | None] = []
    for message in messages:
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
    for item in content:  # type: ignore[union-attr]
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
