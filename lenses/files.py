"""The folder of a saved lens, of any kind."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from actcache.lenses.exposure import Exposure
from actcache.lenses.lens import Lens
from actcache.runtime.cards import write_card
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import MARKERS, Folder, Location
from actcache.runtime.ranks import Ranks
from actcache.runtime.sealed import Sealed
from actcache.runtime.stages import format_stages
from actcache.store.header import TOKENIZER_FILE, ModelIdentity

FORMAT_VERSION = 1
LENS_FILE = MARKERS["lens"]
TRANSLATORS_FILE = "translators.safetensors"
CONTENTS = {
    "tuned": "This holds the model's unembedding and tokenizer, and the names of the groups that it was fitted on.",
    "template": "This holds each word's mean state, and the names of the groups that it was fitted on.",
}


def require_room(folder: Folder, overwrite: bool) -> None:
    folder.require_room("lens", overwrite)
    # This is a model's file name too, and only a lens or an interrupted save of one may lose it.
    if folder.has(TOKENIZER_FILE) and not folder.has(TRANSLATORS_FILE):
        raise ActcacheError(f"{folder} holds a {TOKENIZER_FILE} that is not a lens's; choose another folder")


def describe(lens: Lens) -> dict[str, Any]:
    return {"name": lens.name, "model": asdict(lens.model), "fit": lens.fit, "seen": asdict(lens.seen)}


def described(fields: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `Lens` that `describe` wrote."""
    model, seen = ModelIdentity(**fields["model"]), Exposure(**fields["seen"])
    return {"name": fields["name"], "model": model, "fit": fields["fit"], "seen": seen}


def write_lens(
    lens: Lens,
    kind: str,
    files: Iterable[tuple[str, bytes]],
    location: Location,
    overwrite: bool,
    ranks: Ranks | None = None,
) -> None:
    folder, fields = Folder.at(location), {"kind": kind, "stages": lens.stages} | describe(lens)
    require_room(folder, overwrite)
    Sealed.write(folder, LENS_FILE, FORMAT_VERSION, fields, files, ranks)
    if not ranks or ranks.leads:
        facts: dict[str, object] = {
            "model": lens.model.name,
            "revision": lens.model.revision,
            "stages": format_stages(lens.stages),
        }
        write_card(folder, f"A {lens.name}", facts, "lenses.load", CONTENTS[kind])
