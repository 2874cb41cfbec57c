"""What a cache says about itself: the attributes of its root group, written once and never changed."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from actcache.runtime.drafts import finish_publishing
from actcache.runtime.errors import ActcacheError, DamageError, first_line
from actcache.runtime.folders import Folder
from actcache.runtime.hashes import digest_json
from actcache.runtime.identity import MOST_WIDTH, ModelIdentity, within
from actcache.runtime.outputs import MARKERS
from actcache.runtime.records import seal, unseal
from actcache.runtime.stages import SITE_KINDS, STORES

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
    sites: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    """For each kind of site but stages: its `layers`, and the `shape` of one token's values."""
    store: str = STORES[0]
    version: int = FORMAT_VERSION
    """A cache keeps its format version when it is appended to or copied."""

    @property
    def stored_sites(self) -> list[tuple[str, int]]:
        """Each kind and layer, in the order in which the model reaches them."""
        sites = [(kind, layer) for kind in ("stage", *self.sites) for layer in self.layers_of(kind)]
        return sorted(sites, key=lambda site: (site[1], SITE_KINDS.index(site[0])))

    def layers_of(self, site: str) -> list[int]:
        return self.stages if site == "stage" else self.sites[site]["layers"]

    def shape_of(self, site: str) -> list[int]:
        return [self.model.width] if site == "stage" else self.sites[site]["shape"]

    @property
    def node_bytes(self) -> int:
        """Of one token's values at every site."""
        size = 0
        for site, layer in self.stored_sites:
            is_final = (site, layer) == ("stage", self.model.layers)
            size += stored_bytes(math.prod(self.shape_of(site)), self.dtype, "exact" if is_final else self.store)
        return size

    @property
    def recipe(self) -> dict[str, Any]:
        """All but the model that two runs must share to write into one cache, under the names that errors use."""
        stored = {"stages": self.stages, "dtype": self.dtype, "tokenizer": self.tokenizer}
        return stored | {"sites": self.sites, "store": self.store} | self.settings

    @cached_property
    def fingerprint(self) -> str:
        recipe = self.recipe
        if self.version == 1:
            del recipe["sites"], recipe["store"]
        return digest_json({"model": self.model.weights} | recipe)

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
            del fields["prefill_found"], fields["sites"], fields["store"], fields["model"]["unordered_weights"]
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
        with suppress(TypeError, KeyError, AttributeError):
            header = cls(ModelIdentity(**fields.pop("model")), **fields, version=version)
            if header._plausible():
                return header
        raise DamageError(f"{folder}/{GROUP_FILE} declares a model, sites or a dtype that no cache can have")

    def _plausible(self) -> bool:
        """A stranger's cache could name any folder, and any size for us to allocate."""
        for site in {"stage", *self.sites}:
            layers = self.layers_of(site)
            shape = self.shape_of(site)
            sized = all(within(size, MOST_WIDTH) for size in (*shape, math.prod(shape)))
            possible = set(range(self.model.layers + (site == "stage")))
            if not (site in SITE_KINDS and sized and layers and layers == sorted(possible.intersection(layers))):
                return False
        return self.dtype in BYTES_PER_VALUE and self.store in STORES and "stage" not in self.sites


def stored_bytes(width: int, dtype: str, store: str) -> int:
    """Of one vector. In int8 it has a scale of its own."""
    return width + BYTES_PER_VALUE["float32"] if store == "int8" else width * BYTES_PER_VALUE[dtype]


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
