"""The folder of a saved lens, of any kind."""

from collections.abc import Iterable, Sequence
from typing import Any

from actcache.lenses.lens import Lens
from actcache.runtime.folders import Location
from actcache.runtime.identity import ModelIdentity
from actcache.runtime.outputs import MARKERS, Draft, Output
from actcache.runtime.ranks import Ranks
from actcache.runtime.records import Sealed, publish_sealed
from actcache.runtime.reports.cards import write_card
from actcache.runtime.stages import format_stages
from actcache.stats.seen import PREFIXES_FILE, Seen

FORMAT_VERSION = 2
LENS_FILE = MARKERS["lens"]


def claim_lens(location: Location, names: Iterable[str], overwrite: bool, inputs: Iterable[Any] = ()) -> Output:
    """Check that a lens with the files `names` may go there."""
    return Output.claim(location, LENS_FILE, [*names, PREFIXES_FILE], overwrite=overwrite, inputs=inputs)


def publish_lens(lens: Lens, draft: Draft, names: Sequence[str], contents: str, ranks: Ranks | None = None) -> None:
    """Make the draft's files `names` the folder's lens. `contents` tells the card's reader what they hold."""
    publish_described(lens, draft, names, {"kind": lens.kind, "stages": lens.stages}, ranks)
    if not ranks or ranks.is_first:
        facts: dict[str, object] = {
            "model": lens.model.name,
            "revision": lens.model.revision,
            "stages": format_stages(lens.stages),
        }
        write_card(draft.output.folder, f"A {lens.name}", facts, "lenses.load", contents)


def publish_described(
    lens: Lens, draft: Draft, names: Sequence[str], fields: dict[str, Any], ranks: Ranks | None = None
) -> None:
    """Publish files under a record of the lens's model, its fit and what that has seen."""
    if not ranks or ranks.is_first:
        draft.write(PREFIXES_FILE, lens.seen.to_bytes())
    description = {"name": lens.name, "model": lens.model.to_json(), "fit": lens.fit, "seen": lens.seen.to_json()}
    publish_sealed(draft, FORMAT_VERSION, fields | description, [*names, PREFIXES_FILE], ranks)


def read_description(sealed: Sealed) -> dict[str, Any]:
    """The arguments of `Lens` that `publish_described` wrote."""
    fields = sealed.fields
    prefixes = sealed.read(PREFIXES_FILE) if sealed.version > 1 else b""
    return {
        "name": fields["name"],
        "model": ModelIdentity(**fields["model"]),
        "fit": fields["fit"],
        "seen": Seen.from_stored(fields["seen"], prefixes),
    }
