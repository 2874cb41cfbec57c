"""Read every byte of a cache against its checksums, and drop what is damaged so that extract refills it."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from actcache.runtime.errors import DamageError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.progress import progress
from actcache.runtime.threads import map_ahead
from actcache.store.bundle import read_readout, read_tokenizer
from actcache.store.contents import Contents
from actcache.store.header import GROUP_FILE, READOUT_FILE, TOKENIZER_FILE, Header
from actcache.store.manifest import MANIFEST_FILE, Manifest
from actcache.store.parts import PARTS, Part, part_folders


class Verdict(NamedTuple):
    parts: int
    problems: list[str]
    """One line for each damaged file or part. With `repair`, these have been dropped."""
    missing: int | None
    """How many examples extract has yet to store; None if damage hides the answer."""


def verify(location: Location, *, repair: bool = False) -> Verdict:
    """Check a cache. `repair` also clears interrupted writes, so run it while nothing is extracting."""
    folder = Folder.at(location)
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
        for name in [*problems, *parts.keys() - committed.keys()]:
            if name in committed:  # Uncommit first, so that an interrupted repair leaves no half part.
                committed[name].remove(GROUP_FILE)
            folder.remove(name)
    readable = not found or (repair and MANIFEST_FILE not in problems)
    return Verdict(len(committed), found, opened().missing if readable else None)


def _read_part(folder: Folder, header: Header) -> None:
    part = Part.read(folder, header)
    for name in part.files:
        part.file(name)
    for stage in header.stages:
        for number in range(part.chunk_count):
            part.fetch(stage, number)


def _problem(check: Callable[[], object]) -> str | None:
    try:
        check()
    except DamageError as error:
        return error.cause
    return None
