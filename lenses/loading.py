"""Open a lens of any kind and format."""

import actcache
from actcache.lenses.files import FORMAT_VERSION, LENS_FILE
from actcache.lenses.lens import Lens
from actcache.lenses.template.lens import TemplateLens
from actcache.lenses.tuned.foreign import find_reader
from actcache.lenses.tuned.lens import TunedLens, logit_lens
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.sealed import Sealed
from actcache.store.cache import Cache

KINDS: dict[str, type[TunedLens | TemplateLens]] = {"tuned": TunedLens, "template": TemplateLens}


def load(location: Location, *, readout: Cache | Location | None = None) -> Lens:
    """Open the lens at a path or an fsspec URL.

    Other tools' files hold translators alone, so they need `readout`: any cache of their model.
    """
    folder = Folder.at(location)
    if folder.has(LENS_FILE):
        sealed = Sealed.open(folder, LENS_FILE, FORMAT_VERSION)
        if sealed.fields["kind"] not in KINDS:
            raise ActcacheError(f"{folder} is a {sealed.fields['kind']} lens, which needs a later actcache")
        return KINDS[sealed.fields["kind"]].read(sealed)
    reader = find_reader(folder)
    if reader is None:
        raise ActcacheError(f"{folder} is not a lens: it has no {LENS_FILE}; make one with `actcache fit`")
    if readout is None:
        raise ActcacheError(
            f"{folder} holds translators without a readout; in Python, pass readout=CACHE, of their model"
        )
    return reader(actcache.open(readout))


def as_lens(lens: Lens | Location, cache: Cache) -> Lens:
    """What a command's LENS stands for: a lens, the place of one, or "logit"."""
    if isinstance(lens, Lens):
        return lens
    return logit_lens(cache) if lens == "logit" else load(lens, readout=cache)
