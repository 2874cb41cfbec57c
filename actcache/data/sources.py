"""Records from wherever users keep them, one at a time.

A reader yields `(source, record)`, where `source` says where the record stands. A record that cannot be
read is yielded as its error, so that the caller can stop or skip it.
"""

import codecs
import csv
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from actcache.data.fields import FIELDS
from actcache.runtime.errors import ActcacheError, first_line

Data = str | os.PathLike[str] | Iterable[Any]
Records = Iterator[tuple[str, Any]]

MAX_LINE_CHARACTERS = 1 << 26
MAX_TITLE_ROWS = 20
PLAIN_TEXT = (".txt", ".md", ".rst")
FORMS = {".csv": "table", ".tsv": "table", ".parquet": "arrow"}


class Source(NamedTuple):
    name: str
    records: Records
    base: Path
    """What image paths are relative to."""
    documents: bool = False
    """Whether the records are plain-text documents, of any length."""
    form: str = "json"
    """Or "table", whose values are all text; or "arrow", which gives a column's maps one list of keys."""


def open_source(
    data: Data, key_columns: Collection[str], *, subset: str | None = None, split: str | None = None
) -> Source:
    """Choose the reader for `data`. A table's header is the first row with one of `key_columns`."""
    if not isinstance(data, str | os.PathLike):
        return Source("the records", _iterable(data), Path(), form="arrow" if hasattr(data, "with_format") else "json")
    path, name = Path(data), os.fspath(data)
    suffix = path.suffix.lower()
    readers: dict[str, Callable[[Path], Records]] = {
        **dict.fromkeys((".jsonl", ".ndjson"), _json_lines),
        ".json": _json,
        **dict.fromkeys((".csv", ".tsv"), lambda path: _table(path, key_columns)),
        ".parquet": _parquet,
        **dict.fromkeys(PLAIN_TEXT, _paragraphs),
    }
    if not path.exists() and (suffix in readers or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)):
        raise ActcacheError(f"{name} does not exist")
    if not path.is_file() and not (path.is_dir() and _holds_only_documents(path)):
        return Source(name, _dataset(name, subset, split), path, form="arrow")
    if subset or split:
        raise ActcacheError(f"--subset and --split are for Hugging Face datasets, and {name} is not one")
    if path.is_dir():
        return Source(name, _documents(path), path, documents=True)
    if suffix not in readers:
        raise ActcacheError(f"cannot tell the format of {name}; its name must end in {', '.join(readers)}")
    return Source(name, readers[suffix](path), path.parent, suffix in PLAIN_TEXT, FORMS.get(suffix, "json"))


def _lines(path: Path) -> Iterator[str]:
    # Bad bytes pass the decoder, which works in blocks, so that the error can name their line.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise ActcacheError(f"{path}, line {number}: it has over {MAX_LINE_CHARACTERS:,} characters")
            if re.search("[\0\udc80-\udcff]", line):
                raise ActcacheError(f"{path}, line {number}: it is not UTF-8 text; save the file as UTF-8")
            yield line


def _json_lines(path: Path) -> Records:
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            try:
                record = json.loads(line.rstrip())
            except json.JSONDecodeError as error:
                record = ActcacheError(f"it is not valid JSON: {error.msg} (column {error.colno})")
            yield f"{path}, line {number}", record


def _json(path: Path) -> Records:
    import ijson

    with path.open("rb") as file:
        head = file.read(4096)
        file.seek(len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0)
        opening = head.removeprefix(codecs.BOM_UTF8).lstrip()[:1]
        records = ijson.items(file, "item" if opening == b"[" else "", use_float=True, multiple_values=True)
        number = 0
        try:
            for number, record in enumerate(records if opening else (), 1):
                yield f"{path}, record {number}", record
        except (ijson.JSONError, UnicodeError) as error:
            cause = f"it is not valid UTF-8 JSON: {first_line(error)}"
            raise ActcacheError(f"{path}, record {number + 1}: {cause}") from None


def _table(path: Path, key_columns: Collection[str]) -> Records:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    skipped, delimiter, header, spaced = _find_header(path, key_columns)
    rows = csv.reader(islice(_lines(path), skipped, None), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        source = f"{path}, line {skipped + rows.line_num + 1}"
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            raise ActcacheError(f"{source}: a quotation mark is misplaced or never closed ({error})") from None
        if any(cell.strip() for at, cell in enumerate(cells) if at >= len(header) or (at and not header[at])):
            yield (
                source,
                ActcacheError(f"it has a cell under no column name; quote text that holds {delimiter!r}"),
            )
        elif delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            raise ActcacheError(f"{source}: a quotation mark opens a cell that swallows the following rows")
        elif len({cell.strip().lower() for cell in cells} & {*FIELDS, *key_columns} - {"image"}) > 1:
            raise ActcacheError(f"{source}: it looks like a header, and so does line {skipped}; keep one of them")
        elif any(cell.strip() for cell in cells):
            cells += [""] * (len(header) - len(cells))
            yield source, {name: cell or None for name, cell in zip(header, cells, strict=False) if name}


def _find_header(path: Path, key_columns: Collection[str]) -> tuple[int, str, list[str], bool]:
    """The header's line number, its separator, its names, and whether a space follows each separator."""
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    for number, line in enumerate(islice(_lines(path), MAX_TITLE_ROWS + 1), 1):
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = [cell.strip().lower() for cell in cells]
            if set(header) & set(key_columns):
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise ActcacheError(f"{path}, line {number}: two columns are named {twice[0]!r}")
                return number, delimiter, header, 0 < line.count(f"{delimiter} ") == line.count(delimiter)
    raise ActcacheError(
        f"{path}: found no header row with a column named {' or '.join(key_columns)}; "
        "choose a column with --column prompt=NAME"
    )


def _parquet(path: Path) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # A buffered stream and small batches keep a row group of embedded images out of memory.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(batch_size=128) for row in batch.to_pylist())
            yield from _numbered(str(path), rows)
    except (pa.ArrowException, OSError) as error:
        raise ActcacheError(f"cannot read {path} as Parquet: {first_line(error)}") from None


def _paragraphs(path: Path) -> Records:
    """One file of plain text: blank lines separate its documents."""
    for has_text, run in groupby(enumerate(_lines(path), 1), lambda line: bool(line[1].strip())):
        if has_text:
            numbers, lines = zip(*run, strict=True)
            yield f"{path}, line {numbers[0]}", {"text": "".join(lines).removesuffix("\n")}


def _visible_files(folder: Path) -> Iterator[Path]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return (path for path in files if not any(part[0] == "." for part in path.relative_to(folder).parts))


def _holds_only_documents(folder: Path) -> bool:
    return all(path.suffix.lower() in PLAIN_TEXT for path in _visible_files(folder))


def _documents(folder: Path) -> Records:
    """A folder of plain text: each file is a document."""
    for path in sorted(_visible_files(folder)):
        if text := "".join(_lines(path)).strip():
            yield str(path), {"id": path.relative_to(folder).as_posix(), "text": text}


def _dataset(name: str, subset: str | None, split: str | None) -> Records:
    import datasets

    try:
        if any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json")):
            found = datasets.load_from_disk(name)
        else:
            found = datasets.load_dataset(name, subset, streaming=True)
        splits = found if isinstance(found, dict) else {split or "train": found}
        if split not in splits and (split or len(splits) > 1):
            raise ActcacheError(f"{name} has the splits {', '.join(splits)}; choose one with --split")
        yield from _numbered(name, _undecoded(splits[split or next(iter(splits))]))
    except ActcacheError:
        raise
    except Exception as error:  # datasets lets its builders' and the Hub client's errors through.
        raise ActcacheError(f"cannot read {name} as a Hugging Face dataset: {first_line(error)}") from None


def _undecoded(dataset: Any) -> Iterator[Any]:
    """A dataset's rows with images left as files or bytes, which saves decoding and encoding them again."""
    return (row for table in dataset.with_format("arrow").iter(batch_size=128) for row in table.to_pylist())


def _iterable(records: Iterable[Any]) -> Records:
    if isinstance(records, dict):
        raise ActcacheError("the data is one dict; pass a list of records")
    if hasattr(records, "iloc") and hasattr(records, "columns"):  # A DataFrame iterates over its column names.
        records = records.to_dict("records")  # type: ignore[attr-defined]
    rows = _undecoded(records) if hasattr(records, "with_format") else records
    return _numbered("the records", ({"text": row} if isinstance(row, str) else row for row in rows))


def _numbered(name: str, rows: Iterable[Any]) -> Records:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))
