"""The one way in for records, wherever users keep them. A record means the same from every source."""

import glob
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from actcache.data.files import COMPRESSIONS, format_of, zip_of
from actcache.data.images import IMAGE_SUFFIXES
from actcache.data.locations import HUB_ID
from actcache.data.readers import arrow, documents, lines, listing, references, tables
from actcache.data.readers.listing import DOCUMENT_SUFFIXES, RECORD_SUFFIXES
from actcache.runtime.errors import ActcacheError

Data = str | os.PathLike[str] | Iterable[Any]
SUFFIXES = (*RECORD_SUFFIXES, *DOCUMENT_SUFFIXES, *COMPRESSIONS, ".zip")


class Record(NamedTuple):
    place: str
    """Where it stands, for messages."""
    value: Any
    """Its fields, or the error of reading them."""
    base: Path
    """What its image paths are relative to."""
    form: str
    """"json"; "table", whose values are all text; or "arrow", which gives a column's maps one list of keys."""

    def read(self) -> Any:
        if isinstance(self.value, ActcacheError):
            raise self.value
        return self.value

    @property
    def class_names(self) -> dict[str, str]:
        """For each column `NAME` in which a dataset numbers classes, `NAME_name` with the name of this record's."""
        return getattr(self.value, "class_names", {})

    def with_fields(self, fields: dict[str, Any]) -> "Record":
        return self._replace(value=arrow.ClassedRow(fields, self.class_names))


class Source(NamedTuple):
    name: str
    records: Iterator[Record]
    files: list[Path]
    """What is read, and so must not be written."""
    documents: bool = False
    """Whether the records are plain-text documents, of any length."""


def open_source(
    data: Data,
    key_columns: Collection[str],
    *,
    subset: str | None = None,
    split: str | None = None,
    pictures: bool = False,
) -> Source:
    """Choose the readers for `data`. A table's header is the first row with one of `key_columns`.

    With `pictures`, a folder's images are its data rather than any documents beside them.
    """
    if not (isinstance(data, str | os.PathLike) or names_files(data)):
        if subset or (split and not isinstance(data, dict)):
            raise ActcacheError("--subset and --split choose within a dataset's folder or id, not among records")
        return open_records(data, split)
    names = [os.fspath(data)] if isinstance(data, str | os.PathLike) else [os.fspath(each) for each in data]
    name = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"
    path = Path(names[0])
    if len(names) == 1 and _is_dataset(names[0], subset):
        return Source(name, _records(arrow.read_dataset(name, subset, split), path, "arrow"), [path])
    if subset or (split and not all(Path(each).is_dir() or zip_of(Path(each)) for each in names)):
        raise ActcacheError(f"--subset and --split are for Hugging Face datasets, and {name} is not one")
    files = list({file.resolve(): file for each in names for file in _expand(each, split, pictures)}.values())
    prose = [file for file in files if format_of(file) in DOCUMENT_SUFFIXES]
    read = [*map(Path, names), *files]
    root = Path(os.path.commonpath([_fixed_folder(each).absolute() for each in names]))
    if any(format_of(file) in IMAGE_SUFFIXES for file in files):
        if other := next((file for file in files if format_of(file) not in IMAGE_SUFFIXES), None):
            raise ActcacheError(
                f"{name} has both images and {other}; name the file that lists the images, or them alone"
            )
        return Source(name, _records((_picture(file.absolute(), root) for file in files), root), read)
    if not prose:
        return Source(name, (record for file in files for record in _read_file(file, key_columns)), read)
    if len(prose) < len(files):
        other = next(file for file in files if file not in prose)
        raise ActcacheError(
            f"{name} has both documents ({prose[0]}) and records ({other}); name those to read, as in *{other.suffix}"
        )
    if files == [path]:
        return Source(name, _records(documents.read_paragraphs(path), path.parent), read, documents=True)
    rows = (row for file in files for row in documents.read_document(file.absolute(), root))
    return Source(name, _records(rows, root), read, documents=True)


def open_records(records: Any, split: str | None = None) -> Source:
    """Records in memory. A string among them is a `text`."""
    name = "the records"
    form = "json"
    if hasattr(records, "with_format"):
        records = arrow.dataset_rows(records, name, split)
        form = "arrow"
    elif isinstance(records, Mapping):
        raise ActcacheError("the data is one dict; pass a list of records")
    elif hasattr(records, "iloc") and hasattr(records, "columns"):  # A DataFrame iterates over its column names.
        records = records.to_dict("records")
    rows = ({"text": row} if isinstance(row, str) else row for row in records)
    return Source(name, _records(lines.numbered(name, rows), Path(), form), [])


def names_files(data: Any) -> bool:
    """Whether a list is of files, and not of texts."""

    def is_file_name(item: Any) -> bool:
        if not isinstance(item, str):
            return isinstance(item, os.PathLike)
        return item.lower().endswith(SUFFIXES) and (len(item.split()) == 1 or os.path.isfile(item))  # noqa: PTH113

    return isinstance(data, list | tuple) and bool(data) and all(map(is_file_name, data))


def _records(rows: lines.Rows, base: Path, form: str = "json") -> Iterator[Record]:
    return (Record(place, value, base, form) for place, value in rows)


def _picture(file: Path, root: Path) -> tuple[str, dict[str, str]]:
    """An image alone. Within `root`, its folder names its class."""
    name = file.relative_to(root)
    label = {"label": name.parent.name} if name.parent.name else {}
    return str(file), {"id": name.as_posix(), "image": name.as_posix(), **label}


def _is_dataset(name: str, subset: str | None) -> bool:
    path = Path(name)
    if path.is_dir():
        return bool(subset) or listing.is_dataset_folder(path)
    return not path.exists() and path.suffix.lower() not in SUFFIXES and bool(HUB_ID.fullmatch(name))


def _expand(name: str, split: str | None, pictures: bool) -> list[Path]:
    """The files that a path, a folder or a glob stands for."""
    paths = [Path(name)] if Path(name).exists() else sorted(map(Path, glob.glob(name, recursive=True)))  # noqa: PTH207
    if not paths:
        raise ActcacheError(f"{name} does not exist")
    files = []
    for path in paths:
        if path.is_dir() and listing.is_dataset_folder(path):
            raise ActcacheError(f"{path} is a Hugging Face dataset, which must be given alone")
        if path.is_dir() or path.suffix.lower() == ".zip":
            files += listing.data_files(path, split, pictures)
        elif format_of(path) in (*RECORD_SUFFIXES, *DOCUMENT_SUFFIXES, *IMAGE_SUFFIXES):
            files.append(path)
        else:
            raise ActcacheError(f"cannot tell the format of {path}; its name must end in {', '.join(SUFFIXES)}")
    return files


def _fixed_folder(name: str) -> Path:
    """The deepest folder or zip that holds all that a path or a glob can match."""
    path = Path(name)
    return next(folder for folder in (path, *path.parents) if folder.is_dir() or zip_of(folder) == folder)


def _read_file(path: Path, key_columns: Collection[str]) -> Iterator[Record]:
    suffix = format_of(path)
    if suffix in (".csv", ".tsv"):
        return _records(
            references.with_referenced_images(partial(tables.read_table, path, key_columns)), path.parent, "table"
        )
    if suffix == ".parquet":
        return _records(arrow.read_parquet(path), path.parent, "arrow")
    read = lines.read_json if suffix == ".json" else lines.read_json_lines
    return _records(read(path), path.parent)
