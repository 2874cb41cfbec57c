"""From a record, as a user wrote it, to an example: checked, named and grouped."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from actcache.data.chats import Turn, is_given, parse_chat, reply_ids, require_text
from actcache.data.choices import Choices, parse_choices
from actcache.data.fields import (
    CHATS,
    CONTENT,
    GROUPS,
    IDS,
    IMAGES,
    PASSAGE,
    UNAPPLIED,
    as_json,
    as_list,
    list_fields,
    lowered,
    name_fields,
)
from actcache.data.images import ImageFile, ImageFinder, looks_like_image
from actcache.data.locations import is_inline
from actcache.data.marks import numbered_images, numbered_parts, prompt_parts
from actcache.data.sources import Record
from actcache.runtime.errors import ActcacheError
from actcache.runtime.hashes import digest_json


@dataclass(frozen=True)
class Example:
    id: str
    group: str
    place: str
    """Where the record stands, for messages."""
    turns: list[Turn]
    raw: bool
    """Whether the one turn is raw text, which no chat template touches."""
    images: list[ImageFile]
    columns: dict[str, Any]
    subjects: list[str]
    """Digests of what it is about: its images, or else its document and its text. They outlast ids and groups."""
    choices: Choices | None = None
    passage: bool = False
    """Whether it is the text before a word, of which only the last state is wanted."""
    reply_ids: list[int] | None = None
    """The tokens of its last message, if that came straight from a model."""
    class_names: dict[str, str] = field(default_factory=dict)
    """More columns, which name the classes that others number. They are no part of its digest."""

    @property
    def may_repeat_its_id(self) -> bool:
        """LLaVA's files name a conversation after its image."""
        return any(name.strip().lower() in CHATS for name in self.columns)

    @property
    def texts(self) -> list[str]:
        return [part for turn in self.turns for part in turn.parts if part is not None]

    @property
    def image_key(self) -> str:
        """Equal for examples with the same images in the same order, and empty for those with none."""
        return "+".join(image.digest for image in self.images)

    @property
    def digest(self) -> str:
        """Changes with anything but the place of the record and of its images. Stored caches resume by it."""
        columns = {name: value for name, value in self.columns.items() if name not in (*IMAGES, "messages")}
        # A group that merely repeats a passage's document counts as none given, which is the digest of its text.
        group = self.subjects[-1] if self.passage and self.group == self.subjects[0] else self.group
        content = [self.id, group, self.turns, self.raw, self.image_key, columns]
        return digest_json([*content, self.reply_ids] if self.reply_ids else content)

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


def parse_example(record: Record, number: int, finder: ImageFinder, columns: Mapping[str, str]) -> Example:
    """`number` names a record that has no id. `columns` gives the column of each field that has another name."""
    fields = name_fields(record.read(), columns)
    is_passage = all(fields.get(name) is None for name in CONTENT) and {"t", "w"} <= lowered(fields).keys()
    find_image = partial(finder.find, base=record.base)
    if is_passage:
        example = _parse_passage(fields, number, record.place, find_image)
    else:
        example = _parse(fields, number, record.place, find_image, columns)
    for name, value in fields.items():
        lower = name.strip().lower()
        # Beside raw text, the others only describe it.
        applies = lower in UNAPPLIED and (lower == "prefill" or not example.raw)
        if lower == "system" and example.turns[0] == Turn("system", [value]):
            continue
        if applies and lower not in columns and is_given(value):
            raise ActcacheError(
                f"its `{name}` would not reach the model; {UNAPPLIED[lower]}, or keep it as a mere column with "
                f"--column {lower}="
            )
    return replace(example, class_names=record.class_names)


def text_digest(text: str) -> str:
    """The subject of an example that is this raw text, or a window of it."""
    return digest_json([Turn("user", [text])])


def _parse(
    fields: dict[str, Any], number: int, place: str, find_image: Callable[[Any], ImageFile], columns: Mapping[str, str]
) -> Example:
    """`columns` are those that the user chose, which leaves no other to be read for the same field."""
    content = _content_field(fields)
    images = [find_image(value) for name in IMAGES for value in as_list(fields.get(name))]
    messages = None
    if content not in ("text", "prompt"):
        messages = as_list(fields[content])
        turns, images = parse_chat(messages, images, find_image)
        if (
            not images
            and columns.keys().isdisjoint(IMAGES)
            and any(map(looks_like_image, numbered_images(fields).values()))
        ):
            raise ActcacheError("a chat does not read `image_1` and the like; list them in `images`")
        system = next((value for name, value in fields.items() if name.strip().lower() == "system"), None)
        if system and isinstance(system, str) and "system" not in columns and turns and turns[0].speaker != "system":
            turns.insert(0, Turn("system", [system]))
    else:
        text = require_text(fields[content], f"`{content}`")
        parts = prompt_parts(text, len(images))
        if (
            content == "prompt"
            and not images
            and columns.keys().isdisjoint(IMAGES)
            and (numbered := numbered_images(fields))
        ):
            parts, values = numbered_parts(text, numbered)
            images = list(map(find_image, values))
        turns = [Turn("user", parts)]
    if content == "text" and images:
        raise ActcacheError("`text` is raw text and takes no image; name it `prompt` (--column prompt=text)")
    if not images and not any(part and part.strip() for turn in turns for part in turn.parts):
        raise ActcacheError(f"`{content}` is empty")
    choices = parse_choices(fields)
    if choices and turns[-1].speaker == "assistant":
        raise ActcacheError("a multiple-choice record must end before the reply; open that with --prefill")
    subjects = [image.digest for image in images] or [digest_json(turns)]
    kept = {name: as_json(value) for name, value in fields.items() if name not in ("id", "example_id", "group")}
    return Example(
        id=_first_given(fields, IDS) or str(number),
        group=_first_given(fields, GROUPS) or subjects[0],
        place=place,
        turns=turns,
        raw=content == "text",
        images=images,
        columns=_without_inline_images(kept) if images else kept,
        subjects=subjects,
        choices=choices,
        reply_ids=reply_ids(messages) if messages else None,
    )


def _parse_passage(fields: dict[str, Any], number: int, place: str, find_image: Callable[[Any], ImageFile]) -> Example:
    fields = {name.strip().lower() if name.strip().lower() in PASSAGE else name: fields[name] for name in fields}
    word = require_text(fields["w"] or "", "`w`").rstrip()
    text = require_text(fields["t"] or "", "`t`").rstrip()
    if not (word and text):
        raise ActcacheError("a passage needs a word `w` and a text `t`")
    example = _parse(fields | {"text": text}, number, place, find_image, {})
    document = _first_given(fields, ("document",))
    subjects = [document, *example.subjects] if document else example.subjects
    return replace(
        example,
        passage=True,
        group=_first_given(fields, GROUPS) or subjects[0],
        subjects=subjects,
        columns={name: value for name, value in example.columns.items() if name != "text"},
    )


def _content_field(fields: dict[str, Any]) -> str:
    given = [name for name in CONTENT if fields.get(name) is not None]
    given = given or [name for name, value in fields.items() if name.strip().lower() in CHATS and value is not None]
    if len(given) == 1:
        return given[0]
    if not given and (blank := [name for name in CONTENT if name in fields]):
        raise ActcacheError(f"`{blank[0]}` is empty")
    if not given and any(fields.get(name) is not None for name in IMAGES) and fields.keys() <= {"id", "label", *IMAGES}:
        raise ActcacheError("it is an image with nothing to ask of it; pass --prompt")
    raise ActcacheError(
        f"it needs exactly one of `text`, `prompt` and `messages`, and has {list_fields(fields)}; "
        "choose a column with --column prompt=NAME"
    )


def _without_inline_images(value: Any) -> Any:
    """A cache keeps thumbnails, and has no use for an image's base64."""
    if isinstance(value, dict):
        return {name: _without_inline_images(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_inline_images, value))
    return None if isinstance(value, str) and is_inline(value.lstrip("['\" ")) else value


def _first_given(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    values = (str(as_json(fields[name])).strip() for name in names if fields.get(name) is not None)
    return next(filter(None, values), None)
