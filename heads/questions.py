"""What a Laya head is asked: a state, and typed questions about it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from actcache.data.answers import Readings
from actcache.data.fields import as_index, read_index
from actcache.data.images import ImageFile, ImageFinder, looks_like_image
from actcache.heads.settings import TYPES
from actcache.runtime.errors import ActcacheError, require_choice

MAX_OPTIONS = 255
NOUL_TEXTS = {"false": "no, the statement does not hold", "true": "yes, the statement holds"}


class State(NamedTuple):
    images: tuple[ImageFile, ...]
    text: str

    @classmethod
    def parse(cls, state: Any, finder: ImageFinder, base: Path = Path()) -> "State":
        """Text, an image, or a dict whose `image` and `images` are seen and whose other keys are read as JSON."""
        if isinstance(state, str | None):
            return cls((), state or "")
        if isinstance(state, Image.Image | np.ndarray | bytes | os.PathLike):
            state = {"image": state}
        if not isinstance(state, Mapping):
            if looks_like_image(state):
                raise ActcacheError(
                    'the state is a list of images, which would be read as text; give {"images": [...]}'
                )
            return cls((), _json(state, "the state", ensure_ascii=False))
        rest = dict(state)
        one, several = rest.pop("image", None), rest.pop("images", None)
        given = [one, *(several if isinstance(several, list | tuple) else [several])]
        images = tuple(finder.find(image, base) for image in given if image is not None)
        if not images and (unseen := [name for name, value in rest.items() if _holds_image(value)]):
            raise ActcacheError(
                f"the state's `{unseen[0]}` seems to be an image, and would be read as text; name it `image`, "
                "or give the whole state as a text"
            )
        return cls(images, _json(rest, "the state", ensure_ascii=False) if rest else "")

    @property
    def image_key(self) -> str:
        return "+".join(image.digest for image in self.images)


class Question(NamedTuple):
    type: str
    instructions: str
    names: tuple[str, ...]
    """Of the labels, in their own order."""
    descriptions: tuple[str, ...]

    @classmethod
    def parse(cls, question: Any, form: str = "json") -> "Question":
        """`form` is that of the question's source."""
        merged = form == "arrow" and isinstance(question, Mapping) and isinstance(question.get("criteria"), Mapping)
        if isinstance(question, str) and question.lstrip().startswith("{"):  # A table's cell.
            try:
                question = json.loads(question)
            except ValueError:
                raise ActcacheError("the question is not valid JSON") from None
        if not isinstance(question, Mapping) or question.get("instructions") in (None, ""):
            raise ActcacheError("a question is an object with a `type`, `instructions` and `criteria`")
        kind, instructions = str(question.get("type")).strip().lower(), question["instructions"]
        require_choice("the question's type", kind, TYPES)
        if merged and kind == "choice":
            raise ActcacheError(
                "Parquet and datasets merge the rows' maps; give `criteria` as a list, or the question as JSON text"
            )
        options = _options(kind, question.get("criteria"))
        if not 1 <= len(options) <= MAX_OPTIONS:
            raise ActcacheError(f"a question has 1 to {MAX_OPTIONS} options, and this one has {len(options):,}")
        names, texts = zip(*((_text(name), _text(text or "")) for name, text in options), strict=True)
        if len(set(names)) < len(names):
            raise ActcacheError(f"two options are named {max(names, key=names.count)!r}")
        return cls(kind, _text(instructions), names, texts)

    @property
    def options(self) -> list[str]:
        """As the model reads them."""
        lead = "level " * (self.type == "score")
        pairs = zip(self.names, self.descriptions, strict=True)
        return [f"{lead}{name}: {text}" if text or lead else name for name, text in pairs]

    def read_label(self, label: Any, place: str, form: str = "json") -> Readings:
        """A label is an index, an option's name, a level's text, or a truth value.

        Only in a table can it be read in two ways. Elsewhere a number is an index, and a string is a name if it can be.
        """
        as_text = None
        if self.type == "noul" and str(label).strip().lower() in self.names:
            as_text = self.names.index(str(label).strip().lower())
        elif self.type == "score" and isinstance(label, str) and self.descriptions.count(label) == 1:
            as_text = self.descriptions.index(label)
        elif self.type == "choice" and isinstance(label, str) and label in self.names:
            as_text = self.names.index(label)
        if as_text is None:
            index = as_index(label, len(self.names), "the label, unless it is an option's name,")
            return Readings(place, label, None, index)
        return Readings(place, label, as_text, read_index(label, len(self.names)) if form == "table" else None)


def _holds_image(value: Any) -> bool:
    children = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return looks_like_image(value) or any(map(_holds_image, children))


def _options(kind: str, criteria: Any) -> list[tuple[Any, Any]]:
    if kind == "noul":
        given = {str(key).lower(): text for key, text in criteria.items()} if isinstance(criteria, Mapping) else {}
        if given.keys() - NOUL_TEXTS.keys() or (criteria and not given):
            raise ActcacheError("a noul's criteria, if it has any, are texts under `false` and `true`")
        return [(name, given.get(name) or text) for name, text in NOUL_TEXTS.items()]
    if isinstance(criteria, list | tuple):
        return list(enumerate(map(str, criteria))) if kind == "score" else [(name, "") for name in criteria]
    if kind == "choice" and isinstance(criteria, Mapping):
        return list(criteria.items())
    shape = "a list of levels, lowest first" if kind == "score" else "a list of names, or a map to their descriptions"
    raise ActcacheError(f"a {kind} question's `criteria` are {shape}")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else _json(value, "the question")


def _json(value: Any, name: str, **options: Any) -> str:
    try:
        return json.dumps(value, **options)
    except (TypeError, ValueError) as error:
        raise ActcacheError(f"{name} cannot be written as JSON: {error}") from None
