"""From a record, as a user wrote it, to an example: checked, named and grouped."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from actcache.data.choices import Choices, parse_choices
from actcache.data.fields import CONTENT, GROUPS, IDS, IMAGES, PASSAGE, as_list, list_fields, lowered
from actcache.data.images import ImageFile, ImageFinder
from actcache.runtime.errors import ActcacheError
from actcache.runtime.hashes import digest_json

SPEAKERS = ("system", "user", "assistant", "tool")
UNREAD_KEYS = ("tool_calls", "reasoning_content", "thinking", *IMAGES)


class Turn(NamedTuple):
    speaker: str
    parts: list[str | None]
    """Texts, with None wherever the example's next image goes."""


@dataclass(frozen=True)
class Example:
    id: str
    group: str
    source: str
    """Where the record stands, for messages."""
    turns: list[Turn]
    raw: bool
    """Whether the one turn is raw text, which no chat template touches."""
    images: list[ImageFile]
    columns: dict[str, Any]
    subjects: list[str]
    """Digests of what it is about: its images, or else its whole text. They outlast a change of ids or groups."""
    choices: Choices | None = None
    passage: bool = False
    """Whether it is the text before a word, of which only the last state is wanted."""

    @property
    def texts(self) -> list[str]:
        return [part for turn in self.turns for part in turn.parts if part is not None]

    @property
    def image_key(self) -> str:
        """Equal for examples with the same images in the same order, and empty for those with none."""
        return "+".join(image.digest for image in self.images)

    @property
    def digest(self) -> str:
        """Changes with anything but the place of the record and of its images."""
        columns = {name: value for name, value in self.columns.items() if name not in (*IMAGES, "messages")}
        return digest_json([self.id, self.group, self.turns, self.raw, self.image_key, columns])

    def window(self, number: int, text: str) -> "Example":
        """A piece of this raw text, as an example of the same group."""
        columns = self.columns | {"text": text}
        return replace(self, id=f"{self.id}#{number}", turns=[Turn("user", [text])], columns=columns)

    def to_json(self) -> str:
        return json.dumps(vars(self), ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str) -> "Example":
        fields = json.loads(text)
        fields["turns"] = [Turn(*turn) for turn in fields["turns"]]
        fields["images"] = [ImageFile(*image) for image in fields["images"]]
        fields["choices"] = fields["choices"] and Choices(*fields["choices"])
        return cls(**fields)


def parse_example(record: dict[str, Any], number: int, source: str, finder: ImageFinder) -> Example:
    given = [name for name in CONTENT if record.get(name) is not None]
    if not given and {"t", "w"} <= lowered(record).keys():
        return _parse_passage(record, number, source, finder)
    if not given and (blank := [name for name in CONTENT if name in record]):
        raise ActcacheError(f"`{blank[0]}` is empty")
    if len(given) != 1:
        raise ActcacheError(
            f"it needs exactly one of `text`, `prompt` and `messages`, and has {list_fields(record)}; "
            "choose a column with --column prompt=NAME"
        )
    field = given[0]
    images = [finder.find(value) for name in IMAGES for value in as_list(record.get(name))]
    if field == "messages":
        turns, images = _parse_chat(as_list(record[field]), images, finder)
    else:
        turns = [Turn("user", [*[None] * len(images), _text(record[field], f"`{field}`")])]
    if field == "text" and images:
        raise ActcacheError("`text` is raw text and takes no image; name it `prompt` (--column prompt=text)")
    if not images and not any(part and part.strip() for turn in turns for part in turn.parts):
        raise ActcacheError(f"`{field}` is empty")
    # With no group given, equal inputs still share one, so a duplicate never lands on both sides of a split.
    subjects = [image.digest for image in images] or [digest_json(turns)]
    group = _name(record, GROUPS) or subjects[0]
    kept = {name: _plain(value) for name, value in record.items() if name not in ("id", "example_id", "group")}
    if (choices := parse_choices(record)) and turns[-1].speaker == "assistant":
        raise ActcacheError("a multiple-choice record must end before the reply; open that with --prefill")
    name = _name(record, IDS) or str(number)
    return Example(name, group, source, turns, field == "text", images, kept, subjects, choices)


def text_digest(text: str) -> str:
    """The subject of an example that is this raw text, or a window of it."""
    return digest_json([Turn("user", [text])])


def _parse_passage(record: dict[str, Any], number: int, source: str, finder: ImageFinder) -> Example:
    record = {key if (key := name.strip().lower()) in PASSAGE else name: value for name, value in record.items()}
    word, text = (_text(record[name] or "", f"`{name}`").rstrip() for name in ("w", "t"))
    if not (word and text):
        raise ActcacheError("a passage needs a word `w` and a text `t`")
    example = parse_example(record | {"text": text}, number, source, finder)
    columns = {name: value for name, value in example.columns.items() if name != "text"}
    subjects = [*filter(None, [_name(record, ("document",))]), *example.subjects]
    return replace(example, passage=True, columns=columns, subjects=subjects)


def _parse_chat(messages: list[Any], loose: list[ImageFile], finder: ImageFinder) -> tuple[list[Turn], list[ImageFile]]:
    """The turns and their images in order. The record's own images, `loose`, fill the chat's empty slots."""
    turns, slots = [], []
    for message in messages:
        if not isinstance(message, Mapping) or message.get("role") not in SPEAKERS:
            raise ActcacheError(f"each message needs `content` and a `role` out of {', '.join(SPEAKERS)}")
        if extra := next((key for key in UNREAD_KEYS if message.get(key)), None):
            raise ActcacheError(f"a message's `{extra}` is not supported; put it into the message's `content`")
        content = message.get("content")
        turns.append(Turn(message["role"], []))
        for item in content if isinstance(content, list) else [{"type": "text", "text": content}]:
            kind = item.get("type") if isinstance(item, Mapping) else type(item).__name__
            if kind == "text":
                turns[-1].parts.append(_text(item.get("text"), "a message's content"))
            elif kind == "image":
                turns[-1].parts.append(None)
                value = next((item[key] for key in ("image", "path", "url") if item.get(key) is not None), None)
                slots.append(None if value is None else finder.find(value))
            else:
                raise ActcacheError(f"message content of type {kind!r} is not supported; use text or image")
    first_user = next((turn for turn in turns if turn.speaker == "user"), None)
    if loose and not slots and first_user:
        first_user.parts[:0] = [None] * len(loose)
        return turns, loose
    if slots.count(None) != len(loose):
        raise ActcacheError(f"the messages have {slots.count(None)} empty image slots for {len(loose)} images")
    spare = iter(loose)
    return turns, [slot or next(spare) for slot in slots]


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ActcacheError(f"{name} must be a string, not {type(value).__name__}")
    return value


def _name(record: dict[str, Any], fields: tuple[str, ...]) -> str | None:
    names = (str(record[field]).strip() for field in fields if record.get(field) is not None)
    return next(filter(None, names), None)


def _plain(value: Any) -> Any:
    """The value as JSON can hold it. Embedded images and other binary values become null."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return None if isinstance(value, bytes) or hasattr(value, "tobytes") else str(value)
