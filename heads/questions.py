"""What a Laya head is asked: a state, and typed questions about it.

A state is images and text. A question is a `choice` among names, a `score` on ordered levels, or a `noul`, which is
true or false. All three come down to a list of options, each with a name and perhaps a description.
"""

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
        if state is None or isinstance(state, str):
            return cls(images=(), text=state or "")
        if isinstance(state, Image.Image | np.ndarray | bytes | os.PathLike):
            return cls(images=(finder.find(state, base),), text="")
        if isinstance(state, Mapping):
            return cls._from_dict(state, finder, base)
        if looks_like_image(state):
            raise ActcacheError('the state is a list of images, which would be read as text; give {"images": [...]}')
        return cls(images=(), text=_as_json(state, "the state", ensure_ascii=False))

    @classmethod
    def _from_dict(cls, state: Mapping[str, Any], finder: ImageFinder, base: Path) -> "State":
        rest = dict(state)
        given = [rest.pop("image", None)]
        more = rest.pop("images", None)
        given += more if isinstance(more, list | tuple) else [more]
        images = tuple(finder.find(image, base) for image in given if image is not None)
        for name, value in rest.items():
            if not images and _holds_image(value):
                raise ActcacheError(
                    f"the state's `{name}` seems to be an image, and would be read as text; name it `image`, "
                    "or give the whole state as a text"
                )
        text = _as_json(rest, "the state", ensure_ascii=False) if rest else ""
        return cls(images, text)

    @property
    def image_key(self) -> str:
        """The same for states that have the same images."""
        return "+".join(image.digest for image in self.images)


class Question(NamedTuple):
    type: str
    instructions: str
    names: tuple[str, ...]
    """Of the options, in the labels' own order. A score's are "0", "1" and so on."""
    descriptions: tuple[str, ...]
    """Of the options, or empty strings. A score's are its levels."""

    @classmethod
    def parse(cls, question: Any, form: str = "json") -> "Question":
        """`form` is that of the question's source: "json", "table" or "arrow"."""
        is_json_text = isinstance(question, str) and question.lstrip().startswith("{")
        if is_json_text:
            try:
                question = json.loads(question)
            except ValueError:
                raise ActcacheError("the question is not valid JSON") from None
        if not isinstance(question, Mapping) or question.get("instructions") in (None, ""):
            raise ActcacheError("a question is an object with a `type`, `instructions` and `criteria`")
        kind = str(question.get("type")).strip().lower()
        require_choice("the question's type", kind, TYPES)
        criteria = question.get("criteria")
        if kind == "choice" and isinstance(criteria, Mapping) and form == "arrow" and not is_json_text:
            raise ActcacheError(
                "Parquet and datasets merge the rows' maps; give `criteria` as a list, or the question as JSON text"
            )
        options = _options(kind, criteria)
        if not 1 <= len(options) <= MAX_OPTIONS:
            raise ActcacheError(f"a question has 1 to {MAX_OPTIONS} options, and this one has {len(options):,}")
        names = tuple(_as_text(name) for name, _ in options)
        descriptions = tuple(_as_text(description or "") for _, description in options)
        if len(set(names)) < len(names):
            raise ActcacheError(f"two options are named {max(names, key=names.count)!r}")
        return cls(kind, _as_text(question["instructions"]), names, descriptions)

    @property
    def options(self) -> list[str]:
        """As the model reads them."""
        pairs = zip(self.names, self.descriptions, strict=True)
        if self.type == "score":
            return [f"level {name}: {description}" for name, description in pairs]
        return [f"{name}: {description}" if description else name for name, description in pairs]

    def read_label(self, label: Any, place: str, form: str = "json") -> Readings:
        """Which option a label could mean: as an option's name, a level's text or a truth value, and as an index."""
        named = self._option_named(label, in_table=form == "table")
        if named is None:
            index = as_index(label, len(self.names), "the label, unless it is an option's name,")
            return Readings(place, label, as_text=None, as_index=index)
        return Readings(place, label, as_text=named, as_index=read_index(label, len(self.names)))

    def _option_named(self, label: Any, in_table: bool) -> int | None:
        if self.type == "noul":
            truth = str(label).strip().lower()
            return self.names.index(truth) if truth in self.names else None
        texts = self.descriptions if self.type == "score" else self.names
        matches = [index for index, text in enumerate(texts) if isinstance(label, str) and text == label]
        if not matches and in_table and (number := _as_number(label)) is not None:
            # A spreadsheet or pandas may write the level 3 as "3.0".
            matches = [index for index, text in enumerate(texts) if _as_number(text) == number]
        return matches[0] if len(matches) == 1 else None


def _options(kind: str, criteria: Any) -> list[tuple[Any, Any]]:
    """Each option's name and description."""
    is_list = isinstance(criteria, list | tuple)
    if kind == "noul":
        given = {str(key).lower(): text for key, text in criteria.items()} if isinstance(criteria, Mapping) else {}
        if given.keys() - NOUL_TEXTS.keys() or (criteria and not given):
            raise ActcacheError("a noul's criteria, if it has any, are texts under `false` and `true`")
        return [(name, given.get(name) or text) for name, text in NOUL_TEXTS.items()]
    if kind == "score":
        if not is_list:
            raise ActcacheError("a score question's `criteria` are a list of levels, lowest first")
        return [(level, str(text)) for level, text in enumerate(criteria)]
    if is_list:
        return [(name, "") for name in criteria]
    if isinstance(criteria, Mapping):
        return list(criteria.items())
    raise ActcacheError("a choice question's `criteria` are a list of names, or a map to their descriptions")


def _holds_image(value: Any) -> bool:
    """At any depth."""
    if looks_like_image(value):
        return True
    if isinstance(value, Mapping):
        return any(map(_holds_image, value.values()))
    return isinstance(value, list | tuple) and any(map(_holds_image, value))


def _as_number(value: Any) -> float | None:
    try:
        return float(str(value))
    except ValueError:
        return None


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else _as_json(value, "the question", ensure_ascii=True)


def _as_json(value: Any, name: str, *, ensure_ascii: bool) -> str:
    """Laya Vision escapes what is not ASCII in a question, and does not in a state."""
    try:
        return json.dumps(value, ensure_ascii=ensure_ascii)
    except (TypeError, ValueError) as error:
        raise ActcacheError(f"{name} cannot be written as JSON: {error}") from None
