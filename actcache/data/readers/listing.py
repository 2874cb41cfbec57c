"""Which of a folder's files are its data. Whatever is passed over is named."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from actcache.data.files import format_of, zip_members
from actcache.data.images import IMAGE_SUFFIXES
from actcache.data.readers.arrow import SAVED_MARKERS
from actcache.runtime.errors import ActcacheError
from actcache.runtime.outputs import MARKERS
from actcache.runtime.progress import notify
from actcache.runtime.reports.metrics import METRICS_FILE

DOCUMENT_SUFFIXES = (".txt", ".md", ".rst")
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
# Only `datasets` reads these.
DATASET_SUFFIXES = (".arrow", ".tar", ".zip")
ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|copying|notice|changelog|citation|dataset_infos?)\b.*", re.IGNORECASE)
CARD_WITH_CONFIGS = re.compile(r"---\n(?:(?!\n---).)*?^configs:", re.DOTALL | re.MULTILINE)
SPLIT_NAMES = {"train": "train|training", "validation": "validation|valid|dev|val", "test": "test|testing|eval"}
NAMES_SHOWN = 5


def is_dataset_folder(folder: Path) -> bool:
    """Whether `datasets` saved or described it, or it is one of that library's folders of images or archives."""
    if any((folder / marker).exists() for marker in SAVED_MARKERS):
        return True
    card = folder / "README.md"
    if card.is_file() and CARD_WITH_CONFIGS.match(card.read_text(encoding="utf-8", errors="replace")):
        return True
    files = [path for path in _walk(folder) if not ABOUT_THE_DATA.fullmatch(path.name)]
    tables = [path for path in files if format_of(path) in RECORD_SUFFIXES]
    if tables:
        return all(path.stem == "metadata" and _names_files(path) for path in tables)
    suffixes = set(map(format_of, files))
    return suffixes.isdisjoint(DOCUMENT_SUFFIXES + IMAGE_SUFFIXES) and not suffixes.isdisjoint(DATASET_SUFFIXES)


def data_files(folder: Path, split: str | None, pictures: bool) -> list[Path]:
    """A folder's or a zip's files of records, or else its documents, or else its images.

    With `split`, those whose paths have that word. With `pictures`, images go before documents.
    """
    entries = sorted(_walk(folder) if folder.is_dir() else zip_members(folder))
    candidates = [path for path in entries if not ABOUT_THE_DATA.fullmatch(path.name)]
    chosen = [path for path in candidates if format_of(path) in RECORD_SUFFIXES]
    prose = [path for path in candidates if format_of(path) in DOCUMENT_SUFFIXES]
    images = [path for path in entries if path.suffix.lower() in IMAGE_SUFFIXES]
    if chosen:
        chosen += prose
        entries = [path for path in entries if path.suffix.lower() not in IMAGE_SUFFIXES]  # Records refer to these.
    elif images and (pictures or not prose):
        chosen = images
    else:
        chosen = [path for path in entries if format_of(path) in DOCUMENT_SUFFIXES]
    if passed_over := sorted(path.relative_to(folder).as_posix() for path in set(entries).difference(chosen)):
        more = f" and {len(passed_over) - NAMES_SHOWN:,} more" if len(passed_over) > NAMES_SHOWN else ""
        notify(f"{folder}: passing over {', '.join(passed_over[:NAMES_SHOWN])}{more}")
    if not chosen:
        raise ActcacheError(f"{folder} has no file that ends in {', '.join(RECORD_SUFFIXES + DOCUMENT_SUFFIXES)}")
    return _in_split(folder, chosen, split) if split else chosen


def _walk(folder: Path) -> Iterator[Path]:
    """The visible files. A link to a folder, or a folder of actcache's results, is given as one entry."""

    def fail(error: OSError) -> None:
        raise error  # By default, a folder that cannot be listed would seem empty.

    for parent, folders, names in os.walk(folder, onerror=fail):
        here = Path(parent)
        folders[:] = [name for name in folders if not name.startswith(".")]
        if here != folder and not {*MARKERS.values(), METRICS_FILE}.isdisjoint(names):
            folders.clear()
            yield here
            continue
        yield from (here / name for name in folders if (here / name).is_symlink())
        yield from (here / name for name in names if not name.startswith("."))


def _names_files(table: Path) -> bool:
    with table.open("rb") as file:
        return table.suffix == ".parquet" or b"file_name" in file.readline()


def _in_split(folder: Path, files: list[Path], split: str) -> list[Path]:
    """The outermost part of a path that names any split decides, since a class or a file may be called "train" too."""
    usual = "|".join(SPLIT_NAMES.values())

    def says(pattern: str, part: str) -> bool:
        return bool(re.search(rf"(?<![a-z])(?:{pattern})(?![a-z])", part, re.IGNORECASE))

    def deciding_part(path: Path) -> str:
        return next((part for part in path.relative_to(folder).parts if says(f"{usual}|{re.escape(split)}", part)), "")

    deciding = {path: deciding_part(path) for path in files}
    for pattern in (re.escape(split), SPLIT_NAMES.get(split, "(?!)")):
        if found := [path for path in files if says(pattern, deciding[path])]:
            return found
    if split == "train" and not any(deciding.values()):
        return files
    raise ActcacheError(f"no file of {folder} has the split {split!r} in its name")
