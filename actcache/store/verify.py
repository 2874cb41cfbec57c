"""Read every byte of a cache against its checksums, and set what is damaged aside so that extract refills it."""

import time
import uuid
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from actcache.runtime.errors import DamageError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.options import checks_options
from actcache.runtime.progress import notify, progress
from actcache.runtime.threads import map_ahead
from actcache.store.arrays import chunks_of
from actcache.store.bundle import read_readout, read_tokenizer
from actcache.store.contents import Contents
from actcache.store.header import GROUP_FILE, READOUT_FILE, TOKENIZER_FILE, Header
from actcache.store.manifest import MANIFEST_FILE, Manifest
from actcache.store.parts import PARTS, Part, part_folders

SET_ASIDE = "set-aside"


class Verdict(NamedTuple):
    parts: int
    problems: list[str]
    """One line for each damaged file or part. With `repair`, these have been set aside."""
    missing: int | None
    """How many examples extract has yet to store; None if damage hides the answer."""


@checks_options
def verify(location: Location, *, repair: bool = False) -> Verdict:
    """Check every byte of a cache. A failure to read a file is an error, and is never taken for damage.

    Args:
        location: The cache's path or URL.
        repair: Move damaged files and interrupted writes into the cache's folder `set-aside`, so that the same
            extraction refills them. Nothing is deleted. Repair only while nothing is extracting.

    Returns:
        The number of `parts`, a line for each of the `problems`, and how many examples are `missing`.

    Example:
        >>> actcache.verify("runs/cache").problems
    """
    folder = Folder.at(location)
    if repair:
        folder.require_writable()
    header = Header.read(folder)
    parts = {f"{PARTS}/{part.name}": part for part in part_folders(folder)}
    committed = {name: part for name, part in parts.items() if part.has(GROUP_FILE)}
    files: dict[str, Callable[[], object]] = {
        MANIFEST_FILE: partial(Manifest.read, folder),
        READOUT_FILE: partial(read_readout, folder, header.readout),
        TOKENIZER_FILE: partial(read_tokenizer, folder, header.tokenizer),
    }
    # These come first and alone: the readout's check imports torch, which crawls beside busy threads.
    problems = {name: problem for name, check in files.items() if (problem := _problem(check))}
    checks = (partial(_read_part, part, header) for part in committed.values())
    with progress("verify", len(committed), "parts") as advance:
        for name, problem in zip(committed, map_ahead(_problem, checks, folder.readers), strict=True):
            if problem:
                problems[name] = problem
            advance(1)
    found = list(problems.values())
    opened = cache(partial(Contents, folder))  # A sound cache is opened once. A repair finds it not yet opened.
    if not found and (lost := _problem(opened)):
        found.append(lost)
    if repair:
        if found and MANIFEST_FILE not in problems:
            Manifest.read(folder)._replace(finished=False).write(folder)
        _set_aside(folder, [*problems, *sorted(parts.keys() - committed.keys())])
    readable = not found or (repair and MANIFEST_FILE not in problems)
    return Verdict(len(committed), found, opened().missing if readable else None)


def _set_aside(folder: Folder, names: list[str]) -> None:
    target = folder / SET_ASIDE / f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:4]}"
    for name in filter(folder.has, names):
        folder.move(name, target)
        notify(f"set {name} aside, in {target}")


def _read_part(folder: Folder, header: Header) -> None:
    part = Part.read(folder, header)
    for name in part.files:
        part.file(name)
    for array, layer, number in chunks_of(part.arrays):
        part.fetch(array, layer, number)


def _problem(check: Callable[[], object]) -> str | None:
    try:
        check()
    except DamageError as error:
        return error.cause
    return None
