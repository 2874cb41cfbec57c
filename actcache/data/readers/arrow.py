"""Parquet files and Hugging Face datasets. A row is what iterating over the dataset would give.

The one difference is that a stored image stays as its bytes, which saves decoding and encoding it again.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from actcache.data.files import open_file
from actcache.data.readers.lines import Rows, numbered
from actcache.runtime.errors import ActcacheError, first_line

SAVED_MARKERS = ("state.json", "dataset_dict.json")
BATCH_ROWS = 128


class ClassedRow(dict[str, Any]):
    """A row of a dataset that numbers some classes, with the names of its own."""

    def __init__(self, fields: Mapping[str, Any], class_names: dict[str, str]) -> None:
        super().__init__(fields)
        self.class_names = class_names


def read_parquet(path: Path) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # A buffered stream and small batches keep a row group of embedded images out of memory.
        with (
            open_file(path) as source,
            pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False, arrow_extensions_enabled=True) as file,
        ):
            batches = file.iter_batches(batch_size=BATCH_ROWS)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
            row_type = pa.struct(file.schema_arrow)
            if "arrow.json" in str(row_type):
                rows = (_parse_json_values(row, row_type) for row in rows)
            described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            features = described.get("info", {}).get("features", {})
            names = {column: each["names"] for column, each in features.items() if "names" in each and "_type" in each}
            yield from numbered(str(path), _with_class_names(rows, names))
    except (pa.ArrowException, OSError, json.JSONDecodeError) as error:
        raise ActcacheError(f"cannot read {path} as Parquet: {first_line(error)}") from None


def read_dataset(name: str, subset: str | None, split: str | None) -> Rows:
    """A dataset's folder, or its id on the Hub, which is streamed."""
    import datasets

    try:
        if any(Path(name, marker).exists() for marker in SAVED_MARKERS):
            found = datasets.load_from_disk(name)
        else:
            found = datasets.load_dataset(name, subset, streaming=True)
        yield from numbered(name, dataset_rows(found, name, split))
    except ActcacheError:
        raise
    except Exception as error:  # datasets lets its builders' and the Hub client's errors through.
        raise ActcacheError(f"cannot read {name} as a Hugging Face dataset: {first_line(error)}") from None


def dataset_rows(dataset: Any, name: str, split: str | None) -> Iterator[Any]:
    """The rows of a dataset, or of one split of a dictionary of them."""
    if isinstance(dataset, dict):
        if split not in dataset and (split or len(dataset) > 1):
            raise ActcacheError(f"{name} has the splits {', '.join(dataset)}; choose one with --split")
        dataset = dataset[split or next(iter(dataset))]
    # A transform, or a format such as torch's, must get the decoded images that it expects.
    formatting = getattr(dataset, "format", None) or {"type": getattr(dataset, "_formatting", None), "columns": None}
    shows_all = formatting["columns"] in (None, dataset.column_names) or formatting["output_all_columns"]
    if formatting["type"] is None and shows_all and dataset.features:
        dataset = dataset.with_format(None)  # A copy, with features of its own.
        _leave_images_encoded(dataset.info.features)
    features = (dataset.features or {}).items()
    return _with_class_names(
        iter(dataset), {column: each.names for column, each in features if hasattr(each, "int2str")}
    )


def _with_class_names(rows: Iterator[Any], names: dict[str, list[str]]) -> Iterator[Any]:
    """`names` are those of each column of the type ClassLabel, where -1 stands for none."""
    for row in rows:
        own = {
            f"{column}_name": classes[row[column]]
            for column, classes in names.items()
            if row.get(column) in range(len(classes)) and f"{column}_name" not in row
        }
        yield ClassedRow(row, own) if own else row


def _leave_images_encoded(feature: Any) -> None:
    import datasets

    if isinstance(feature, datasets.Image):
        feature.decode = feature.decode and feature.mode is not None  # A mode is applied while decoding.
    elif isinstance(feature, dict):
        for child in feature.values():
            _leave_images_encoded(child)
    elif hasattr(feature, "feature"):
        _leave_images_encoded(feature.feature)


def _parse_json_values(value: Any, kind: Any) -> Any:
    """datasets stores a value of mixed shape, such as a chat's `content`, as its JSON source in Arrow's JSON type."""
    import pyarrow as pa

    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {field.name: _parse_json_values(value[field.name], field.type) for field in kind}
    if isinstance(value, list):
        return [_parse_json_values(item, kind.value_type) for item in value]
    return value
