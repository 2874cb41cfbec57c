"""What a view says of itself: its facts, and one table of its tokens and examples."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actcache.runtime.errors import ActcacheError
from actcache.runtime.options import Names, listed, suggestion
from actcache.runtime.text.spelling import spell_tokens
from actcache.store.view import View


def describe(view: View, roles: pa.ChunkedArray, causal: bool) -> dict[str, Any]:
    header = view.header
    contents = view.contents
    examples = contents.examples.take(view.example_numbers)
    is_whole = len(view) == sum(part.rows for part in contents.parts)
    nodes = sum(part.nodes for part in contents.parts) if is_whole else len(np.unique(contents.node_of_row[view.rows]))
    return {
        "format_version": header.version,
        "model": header.model.name,
        "revision": header.model.revision,
        "weights": header.model.weights,
        "width": header.model.width,
        "stages": list(header.stages),
        "sites": header.sites,
        "dtype": header.dtype,
        "store": header.store,
        "causal": causal,
        "examples": len(examples),
        "groups": len(pc.unique(examples["group"])),
        "tokens": len(view),
        "nodes": nodes,
        "roles": {role["values"]: role["counts"] for role in pc.value_counts(roles).to_pylist()},
        "finished_replies": pc.sum(examples["finished"]).as_py(),
        "state_bytes": nodes * header.node_bytes,
        "parts": len(contents.parts),
        "missing": contents.missing,
        "skipped": contents.manifest.records["error"].drop_null().to_pylist(),
        "settings": header.settings,
        "prefill_found": header.prefill_found,
        "libraries": header.libraries,
    }


def joined_table(view: View, names: Names | None) -> pa.Table:
    """An example's own texts are dictionary-encoded, or a long prompt would be there once for each of its tokens."""
    table = view.contents.tokens.take(view.rows)
    ids, places = np.unique(table["token_id"].to_numpy(), return_inverse=True)
    spellings = pa.array(spell_tokens(view.contents.tokenizer, ids.tolist()), pa.string())
    table = table.add_column(table.column_names.index("token_id"), "token", spellings.take(places))
    examples = view.contents.columns
    for name in examples.column_names if names is None else listed("columns", names) if len(names) else []:
        if name not in examples.column_names:
            raise ActcacheError(f"{view.folder} has no column `{name}`", suggestion(name, examples.column_names))
        column = examples[name].combine_chunks()
        if pa.types.is_string(column.type) and name != "group":
            column = column.dictionary_encode()
        if name != "example_id":
            own_name = f"examples.{name}" if name in table.column_names else name
            table = table.append_column(own_name, column.take(view.example_of_row))
    return table
