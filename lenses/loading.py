"""Open a lens of any kind and format."""

from actcache.lenses.files import FORMAT_VERSION, LENS_FILE
from actcache.lenses.kinds import kind_named, kind_names
from actcache.lenses.lens import Lens
from actcache.lenses.tuned.lens import logit_lens
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.options import checks_options
from actcache.runtime.records import Sealed
from actcache.store.cache import Cache


@checks_options
def load(location: Location, *, readout: Cache | Location | None = None) -> Lens:
    """Open a lens that actcache saved, or one of VLM-MCQA, of the tuned-lens package, or a Jacobian lens.

    Args:
        location: A path or an fsspec URL.
        readout: Any cache of the lens's model. Other tools' files hold translators alone, and need it.

    Example:
        >>> lens = actcache.lenses.load("runs/lens")
    """
    folder = Folder.at(location)
    if sealed := Sealed.find(folder, LENS_FILE, FORMAT_VERSION):
        kind = sealed.fields["kind"]
        if kind not in kind_names():
            raise ActcacheError(f"{folder} is a {kind} lens, which needs a later actcache")
        return kind_named(kind).read(sealed)
    for name in kind_names():
        if lens := kind_named(name).read_foreign(folder, readout):
            return lens
    raise ActcacheError(f"{folder} is not a lens: it has no {LENS_FILE}; make one with `actcache fit`")


def as_lens(lens: Lens | Location, cache: Cache) -> Lens:
    """What a command's LENS stands for: a lens, the place of one, or "logit"."""
    if isinstance(lens, Lens):
        return lens
    return logit_lens(cache) if lens == "logit" else load(lens, readout=cache)
