"""What a cache says about itself: the attributes of its root group, written once and never changed."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from actcache.runtime.errors import ActcacheError, DamageError, first_line
from actcache.runtime.folders import MARKERS, Folder
from actcache.runtime.hashes import digest_json

FORMAT_VERSION = 1
GROUP_FILE = MARKERS["cache"]
READOUT_FILE = "readout.safetensors"
TOKENIZER_FILE = "tokenizer.json"
BYTES_PER_VALUE = {"bfloat16": 2, "float32": 4}
MOST_LAYERS, MOST_WIDTH = 1024, 1 << 16
ROLES = ("image", "delimiter", "template", "user", "assistant")
TEXT_ROLES = ROLES[2:]


@dataclass(frozen=True)
class ModelIdentity:
    name: str
    revision: str | None
    weights: str
    """A digest of the weights, which is what makes two models the same."""
    layers: int
    width: int

    def __post_init__(self) -> None:
        if not (within(self.layers, MOST_LAYERS) and within(self.width, MOST_WIDTH)):
            limits = f"{MOST_LAYERS:,} and {MOST_WIDTH:,}"
            raise DamageError(
                f"a model has {self.layers!r:.20} layers of width {self.width!r:.20}; the limits are {limits}"
            )

    def __str__(self) -> str:
        return f"{self.name} (weights {self.weights[:8]})"


@dataclass(frozen=True)
class Header:
    model: ModelIdentity
    stages: list[int]
    dtype: str
    settings: dict[str, Any]
    """Whatever else decides the states: positions, prefill, processor settings, chat template, config."""
    readout: str
    tokenizer: str
    """The digests of the two bundled files' contents."""
    libraries: dict[str, str]

    @property
    def recipe(self) -> dict[str, Any]:
        """All that two runs must share to write into one cache, each under the name that an error gives it."""
        fixed = {"model": self.model.weights, "stages": self.stages, "dtype": self.dtype}
        return fixed | {"tokenizer": self.tokenizer} | self.settings

    @cached_property
    def fingerprint(self) -> str:
        return digest_json(self.recipe)

    def require(self, recipe: dict[str, Any], folder: Folder) -> None:
        """Refuse a run whose recipe, or the part of it that is known so far, is not this cache's."""
        for name, value in json.loads(json.dumps(recipe)).items():
            if value != (stored := self.recipe.get(name)):
                old, new = (f"{item!r:.60}" for item in (self.model.name if name == "model" else stored, value))
                detail = f"{old} with other weights" if name == "model" else f"{old} there, {new} here"
                raise ActcacheError(
                    f"{folder} was made with another {name} ({detail}); choose another cache or pass --overwrite"
                )

    def create(self, folder: Folder) -> None:
        """Write the header unless a concurrent run got there first, and then agree with what is there."""
        try:
            write_group(folder, asdict(self), replace=False)
        except FileExistsError:
            Header.read(folder).require(self.recipe, folder)

    @classmethod
    def read(cls, folder: Folder) -> "Header":
        if not folder.has(GROUP_FILE):
            raise ActcacheError(f"{folder} is not a cache: it has no {GROUP_FILE}; make one with `actcache extract`")
        fields = read_group(folder)
        with suppress(TypeError, KeyError):
            header = cls(ModelIdentity(**fields.pop("model")), **fields)
            stages = sorted(set(header.stages) & set(range(header.model.layers + 1)))
            if stages and header.stages == stages and header.dtype in BYTES_PER_VALUE:
                return header
        raise DamageError(f"{folder}/{GROUP_FILE} declares a model, stages or a dtype that no cache can have")


def within(size: object, most: int) -> bool:
    return type(size) is int and 0 < size <= most


def write_group(folder: Folder, fields: dict[str, Any], *, replace: bool = True) -> None:
    """Make the folder a Zarr group whose attributes hold the fields, with a format version and a checksum."""
    attributes = {"format_version": FORMAT_VERSION, "checksum": digest_json(fields), **fields}
    group = {"zarr_format": 3, "node_type": "group", "attributes": {"actcache": attributes}}
    folder.write_json(GROUP_FILE, group, replace=replace)


def read_group(folder: Folder) -> dict[str, Any]:
    try:
        fields = dict(folder.read_json(GROUP_FILE)["attributes"]["actcache"])
        version, checksum = fields.pop("format_version"), fields.pop("checksum")
    except (ValueError, KeyError, TypeError) as error:
        raise DamageError(f"{folder}/{GROUP_FILE} is damaged or not actcache's: {first_line(error)}") from None
    if version != FORMAT_VERSION:
        raise ActcacheError(f"{folder} has format version {version}, not {FORMAT_VERSION}; upgrade actcache")
    if checksum != digest_json(fields):
        raise DamageError(f"{folder}/{GROUP_FILE} is damaged: its checksum does not match")
    return fields


def damaged(folder: Folder, name: str, cause: str) -> DamageError:
    return DamageError(f"{folder}/{name} {cause}", "run `actcache verify --repair`, then extract again")


def read_file(folder: Folder, name: str) -> bytes:
    """A file that the cache must have."""
    try:
        return folder.read(name)
    except FileNotFoundError:
        raise damaged(folder, name, "is missing") from None
