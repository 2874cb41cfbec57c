"""From cells to means over pairs, each with an interval that resamples whole groups.

Recovery is a ratio of means, mean(value - recipient) / mean(donor - recipient). A mean of each pair's own ratio would
be ruled by the pairs whose two unpatched values are nearly equal.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actcache.stats.bootstrap import ratio_intervals

CELL_KEYS = ("site", "where", "layer", "head")


def recovery_table(
    cells: pa.Table, units: Sequence[str], keys: Sequence[str] = CELL_KEYS, *, orient: bool = False
) -> pa.Table:
    """A row for each value of `keys`. `units` says, for each pair, what it is resampled with."""
    table = ratio_table(cells, keys, "pair", units, "recovery", *moves_and_gaps(cells, orient))
    numbers, _ = _key_numbers(cells, keys)
    flipped = doubles(cells["flipped"])
    flips, known = (np.bincount(numbers, flags, len(table)) for flags in (flipped == 1, ~np.isnan(flipped)))
    return table.append_column("flip_rate", pa.array(flips / np.maximum(known, 1), mask=known == 0))


def moves_and_gaps(cells: pa.Table, orient: bool) -> tuple[np.ndarray, np.ndarray]:
    """How far each cell moves the metric from the recipient's, and how far the donor's is.

    A custom metric has no direction of its own, so a pair and its reverse would cancel. With `orient`, each counts
    towards its own donor.
    """
    recipient = doubles(cells["recipient"])
    gaps = doubles(cells["donor"]) - recipient
    signs = np.sign(gaps) if orient else 1
    return signs * (doubles(cells["value"]) - recipient), signs * gaps


def ratio_table(
    rows: pa.Table,
    keys: Sequence[str],
    owner: str,
    units: Sequence[str],
    name: str,
    numerators: np.ndarray,
    denominators: np.ndarray,
) -> pa.Table:
    """For each value of `keys`: the ratio `name`, its interval, and how many rows it is over.

    The column `owner` numbers each row's pair or record, and `units` has an entry for each of those.
    """
    numbers, firsts = _key_numbers(rows, keys)
    unit_numbers = np.unique(units, return_inverse=True)[1][rows[owner].to_numpy()]
    ratios, lows, highs = ratio_intervals(numerators, denominators, unit_numbers, numbers)
    table = rows.select(list(keys)).take(firsts)
    for column, values in {name: ratios, "ci_low": lows, "ci_high": highs}.items():
        table = table.append_column(column, pa.array(values, from_pandas=True))
    return table.append_column(f"{owner}s", pa.array(np.bincount(numbers, minlength=len(firsts))))


def from_the_end(cells: pa.Table, pairs: pa.Table) -> pa.Table:
    """Where recipients differ in length, positions are pooled as they are aligned, and so are named -1, -2, ..."""
    lengths = pc.list_value_length(pairs["tokens"]).take(cells["pair"])
    if len(pc.unique(lengths.drop_null())) < 2:
        return cells
    is_position = pc.utf8_is_decimal(cells["where"])
    offsets = pc.subtract(pc.if_else(is_position, cells["where"], None).cast(pa.int32()), lengths)
    where = pc.coalesce(offsets.cast(pa.string()), cells["where"])
    return cells.set_column(cells.column_names.index("where"), "where", where)


def doubles(column: pa.ChunkedArray) -> np.ndarray:
    """With NaN for null."""
    return column.cast(pa.float64()).to_numpy()


def _key_numbers(rows: pa.Table, keys: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the number of its keys; and for each number, its first row. Values keep their order of arrival."""
    codes = np.zeros(len(rows), np.int64)
    for key in keys:
        encoded = rows[key].combine_chunks().dictionary_encode(null_encoding="encode")
        codes = codes * len(encoded.dictionary) + encoded.indices.to_numpy()
    _, firsts, numbers = np.unique(codes, return_index=True, return_inverse=True)
    return numbers, firsts
