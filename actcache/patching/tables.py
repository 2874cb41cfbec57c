"""The tables that sweeps and knockouts give. Each is also a Parquet file of that name."""

import pyarrow as pa

CELL = [("site", pa.string()), ("layer", pa.int32()), ("head", pa.int32())]
OUTCOME = [("value", pa.float32()), ("recipient", pa.float32()), ("donor", pa.float32()), ("flipped", pa.bool_())]
PAIR = [("pair", pa.int64())]
CELLS = pa.schema([*PAIR, *CELL, ("where", pa.string()), *OUTCOME])
PAIRS = pa.schema(
    [
        *PAIR,
        ("id", pa.string()),
        ("group", pa.string()),
        ("recipient_answer", pa.string()),
        ("donor_answer", pa.string()),
        ("tokens", pa.list_(pa.string())),
        ("left_out", pa.string()),
        ("label_mass", pa.float32()),
        ("random_donor", pa.string()),
    ]
)
UNALIGNED = pa.schema([*PAIR, ("where", pa.string()), ("cause", pa.string())])
HEAD_SETS = pa.schema([*PAIR, ("k", pa.int32()), ("set", pa.int32()), *OUTCOME])
DIRECT = pa.schema([*PAIR, *CELL, ("logit", pa.float32())])
KNOCKOUT_CELLS = pa.schema(
    [
        ("record", pa.int64()),
        ("queries", pa.string()),
        ("keys", pa.string()),
        ("layer", pa.int32()),
        ("first_layer", pa.int32()),
        ("last_layer", pa.int32()),
        ("value", pa.float32()),
        ("unblocked", pa.float32()),
    ]
)
RECORDS = pa.schema(
    [
        ("record", pa.int64()),
        ("id", pa.string()),
        ("group", pa.string()),
        ("answer", pa.string()),
        ("left_out", pa.string()),
    ]
)


def joined(tables: list[pa.Table], schema: pa.Schema) -> pa.Table:
    return pa.concat_tables([schema.empty_table(), *tables]).combine_chunks()
