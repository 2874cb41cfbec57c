"""What a cache says about itself: the attributes of its root group, written once and never changed."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from actcache.runtime.drafts import finish_publishing
from actcache.runtime.errors import ActcacheError, DamageError, first_line
from actcache.runtime.folders import Folder
from actcache.runtime.hashes import digest_json
from actcache.runtime.identity import ModelIdentity
from actcache.runtime.outputs import MARKERS
from actcache.runtime.records import seal, unseal

FORMAT_VERSION = 2
GROUP_FILE = MARKERS["cache"]
READOUT_FILE = "readout.safetensors"
TOKENIZER_FILE = "tokenizer.json"
BYTES_PER_VALUE = {"bfloat16": 2, "float16": 2, "float32": 4}
HEADER_REMEDY = "restore it from a copy, or extract again with --overwrite"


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
    prefill_found: bool = False
    """Whether the prefill is the model's own lead-in, which only multiple-choice records get."""
    version: int = FORMAT_VERSION
    """A cache keeps its format version when it is appended to or copied."""

    @property
    def recipe(self) -> dict[str, Any]:
        """All but the model that two runs must share to write into one cache, under the names that errors use."""
        return {"stages": self.stages, "dtype": self.dtype, "tokenizer": self.tokenizer} | self.settings

    @cached_property
    def fingerprint(self) -> str:
        return digest_json({"model": self.model.weights} | self.recipe)

    def require_recipe(self, recipe: dict[str, Any], folder: Folder) -> None:
        """Refuse a run whose recipe, or the part of it that is known so far, is not this cache's."""
        for name, value in json.loads(json.dumps(recipe)).items():
            stored = self.recipe.get(name)
            if value != stored:
                raise _differs(folder, name, f"{stored!r:.60} there, {value!r:.60} here")

    def require_same(self, other: "Header", folder: Folder) -> None:
        self.require_recipe(other.recipe, folder)
        if not self.model.matches(other.model):
            raise _differs(folder, "model", f"{self.model.name!r:.60} with other weights")

    def create(self, folder: Folder) -> None:
        """Write the header unless a concurrent run got there first, and then agree with what is there."""
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__ if name != "version"}
        fields["model"] = self.model.to_json()
        if self.version == 1:
            del fields["prefill_found"], fields["model"]["unordered_weights"]
        try:
            write_group(folder, fields, self.version, replace=False)
        except FileExistsError:
            Header.read(folder).require_same(self, folder)

    @classmethod
    def read(cls, folder: Folder) -> "Header":
        finish_publishing(folder, GROUP_FILE)
        if not folder.has(GROUP_FILE):
            raise ActcacheError(f"{folder} is not a cache: it has no {GROUP_FILE}; make one with `actcache extract`")
        try:
            fields, version = read_group(folder)
        except DamageError as error:
            raise DamageError(error.cause, HEADER_REMEDY) from None
        with suppress(TypeError, KeyError):
            header = cls(ModelIdentity(**fields.pop("model")), **fields, version=version)
            stages = sorted(set(header.stages) & set(range(header.model.layers + 1)))
            if stages and header.stages == stages and header.dtype in BYTES_PER_VALUE:
                return header
        raise DamageError(f"{folder}/{GROUP_FILE} declares a model, stages or a dtype that no cache can have")


def write_group(folder: Folder, fields: dict[str, Any], version: int, *, replace: bool = True) -> None:
    """Make the folder a Zarr group whose attributes hold the fields as a checksummed record."""
    group = {"zarr_format": 3, "node_type": "group", "attributes": {"actcache": seal(fields, version)}}
    folder.write_json(GROUP_FILE, group, replace=replace)


def read_group(folder: Folder) -> tuple[dict[str, Any], int]:
    """The group's fields, and its format version."""
    try:
        return unseal(folder.read_json(GROUP_FILE)["attributes"]["actcache"], FORMAT_VERSION, folder)
    except (ValueError, KeyError, TypeError) as error:
        raise DamageError(f"{folder}/{GROUP_FILE} is damaged or not actcache's: {first_line(error)}") from None


def damaged(folder: Folder, name: str, cause: str) -> DamageError:
    return DamageError(f"{folder}/{name} {cause}", "run `actcache verify --repair`, then extract again")


def read_file(folder: Folder, name: str) -> bytes:
    """A file that the cache must have."""
    try:
        return folder.read(name)
    except FileNotFoundError:
        raise damaged(folder, name, "is missing") from None


def _differs(folder: Folder, name: str, detail: str) -> ActcacheError:
    return ActcacheError(f"{folder} was made with another {name} ({detail}); choose another cache or pass --overwrite")
