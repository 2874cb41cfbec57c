"""A result as a person should read it first."""

import statistics
from collections import Counter
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from actcache.runtime.reports.tables import Summary, Table
from actcache.stats.bootstrap import MIN_GROUPS

Row = dict[str, Any]
PLACES_SHOWN = 6
UPDATES_SHOWN = 5
CAUSES_SHOWN = 4
# Below this, as for a lens, the labels are not what the model is about to say.
LEAST_LABEL_MASS = 0.05


def opening(tables: dict[str, pa.Table], units: list[str], settings: dict[str, Any]) -> Summary:
    pairs = tables["pairs"].drop_columns("tokens").to_pylist()
    patched = [row for row in pairs if row["left_out"] is None]
    groups = len({units[row["pair"]] for row in patched})
    both = ", counting each direction" if "controls" in tables else ""
    lines: Summary = [
        f"{len(tables['cells']):,} cells of {settings['model']['name']}, in {settings['dtype']}, "
        f"from {len(patched):,} of {len(pairs):,} pairs{both}; groups: {groups:,}"
    ]
    lines += _counted("Pairs left out", (row["left_out"] for row in pairs))
    for cause, count in Counter(tables["unaligned"]["cause"].to_pylist()).items():
        names = pc.unique(tables["unaligned"].filter(pc.field("cause") == cause)["where"]).to_pylist()
        more = ", ..." if len(names) > PLACES_SHOWN else ""
        lines.append(f"Places left out: {count:,} ({', '.join(names[:PLACES_SHOWN])}{more}), since {cause}")
    masses = [row["label_mass"] for row in pairs if row["label_mass"] is not None]
    if masses and (mass := statistics.median(masses)) < LEAST_LABEL_MASS:
        lines.append(f"The labels have a probability of only {mass:.2g} here, so they are not the model's next words")
    if groups < MIN_GROUPS:
        lines.append(f"With fewer than {MIN_GROUPS} groups there are no intervals")
    if "controls" in tables:
        lines.append(
            f"Pairs with a random donor from another group: {sum(bool(row['random_donor']) for row in pairs):,}"
        )
    return lines


def transfer(means: pa.Table) -> int | None:
    """The first stage at which the last token carries half of the donor's answer."""
    stages = means.filter((pc.field("site") == "stage") & (pc.field("where") == "last") & (pc.field("recovery") >= 0.5))
    return pc.min(stages["layer"]).as_py()


def recovery(means: pa.Table, controls: pa.Table | None, pairs: pa.Table) -> Summary:
    """For each site and place, its strongest cell. The last token's stages end at 1, so they get a line instead."""
    lines: Summary = []
    control_of = {_key(row): row for row in controls.to_pylist()} if controls is not None else {}
    rows = means.filter(pc.field("recovery").is_valid()).to_pylist()
    if len(means) and not rows:
        return ["The donors and the recipients have the same value, so there is nothing to recover"]
    half = transfer(means)
    shown = [row for row in rows if _key(row) == ("stage", "last", half, None)]
    if shown:
        lines.append(f"The last token carries half of the donor's answer from stage {half}")
    for site in dict.fromkeys(row["site"] for row in rows):
        ranked = sorted((row for row in rows if row["site"] == site), key=lambda row: -abs(row["recovery"]))
        if site == "head":
            shown += ranked[:PLACES_SHOWN]
            continue
        strongest: dict[str, Row] = {}
        for row in ranked:
            strongest.setdefault(row["where"], row)
        if site == "stage" and half is not None:
            del strongest["last"]
        shown += list(strongest.values())[:PLACES_SHOWN]
    labels = place_labels(pairs, (row["where"] for row in shown))
    table = [
        [row["site"], labels[row["where"]], _layer(row), *_estimate(row, "recovery"), _share(row["flip_rate"])]
        for row in shown
    ]
    header = ["site", "where", "layer", "recovery", "95% interval", "flips"]
    if control_of:
        header.append("random donor")
        for cells, row in zip(table, shown, strict=True):
            cells.append(_number(control_of.get(_key(row), {}).get("recovery")))
    return [*lines, Table(header, table)] if table else lines


def top_heads(sets: pa.Table, ranked: list[tuple[int, int]]) -> Summary:
    if not len(sets):
        return ["No sets of heads were confirmed: that takes right pairs in two unrelated groups"] if ranked else []
    rows = [
        [
            str(row["k"]),
            *_estimate(row, "recovery"),
            _share(row["flip_rate"]),
            _number(row["random_mean"]),
            _number(row["random_max"]),
        ]
        for row in sets.to_pylist()
    ]
    best = ", ".join(f"{layer}.{head}" for layer, head in ranked[:4])
    return [
        f"Heads ranked on half the groups ({best}, ...), then patched in the others' {sets['pairs'][0]} pairs:",
        Table(["top heads", "recovery", "95% interval", "flips", "random sets", "their best"], rows),
    ]


def direct(means: pa.Table) -> Summary:
    strongest = sorted(means.to_pylist(), key=lambda row: -abs(row["logit"]))[:UPDATES_SHOWN]
    rows = [[row["site"], _layer(row), *_estimate(row, "logit")] for row in strongest]
    table = Table(["site", "layer", "logits", "95% interval"], rows)
    return ["The largest direct effects on the recipient's own answer:", table] if rows else []


def knockout(tables: dict[str, pa.Table], change: pa.Table, settings: dict[str, Any]) -> Summary:
    records = tables["records"]
    strongest: dict[tuple[str, str], Row] = {}
    for row in sorted(change.to_pylist(), key=lambda row: -abs(row["change"] or 0)):
        strongest.setdefault((row["queries"], row["keys"]), row)
    rows = [[*flow, str(row["layer"]), *_estimate(row, "change")] for flow, row in strongest.items()]
    metric = "the answer's probability" if settings["metric"] == "probability" else "the metric"
    return [
        f"{len(tables['cells']):,} cells of {settings['model']['name']}, in {settings['dtype']}, "
        f"from {len(records):,} records",
        *_counted("Records with a flow left out", records["left_out"].to_pylist()),
        f"Unblocked, {metric} is {pc.mean(tables['cells']['unblocked']).as_py():.3g} on average. Its largest relative "
        f"change, in windows of {settings['window']} layers:",
        Table(["queries", "keys", "layer", "change", "95% interval"], rows),
    ]


def place_labels(pairs: pa.Table, names: Iterable[str]) -> dict[str, str]:
    """A position is shown with its token in the longest recipient. A tilde says that others have another there."""
    prompts = pairs.filter(pc.field("left_out").is_null())["tokens"].drop_null().to_pylist()
    longest: list[str] = max(prompts, key=len, default=[])
    labels = {}
    for name in dict.fromkeys(names):
        labels[name] = name
        if name.lstrip("-").isdecimal():
            at = int(name)
            varies = any(tokens[at] != longest[at] for tokens in prompts if -len(tokens) <= at < len(tokens))
            labels[name] = f"{'~' if varies else ''}{longest[at]!r} {name}"
    return labels


def _counted(what: str, causes: Iterable[str | None]) -> Summary:
    counts = Counter(filter(None, causes))
    lines: Summary = [f"{what}: {count:,}, since {cause}" for cause, count in counts.most_common(CAUSES_SHOWN)]
    others = sum(count for _, count in counts.most_common()[CAUSES_SHOWN:])
    return [*lines, f"{what}: {others:,}, for other causes"] if others else lines


def _key(row: Row) -> tuple[Any, ...]:
    return row["site"], row["where"], row["layer"], row["head"]


def _layer(row: Row) -> str:
    return str(row["layer"]) if row["head"] is None else f"{row['layer']}.{row['head']}"


def _estimate(row: Row, name: str) -> tuple[str, str]:
    interval = "" if row["ci_low"] is None else f"{row['ci_low']:.2f} to {row['ci_high']:.2f}"
    return _number(row[name]), interval


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _share(value: float | None) -> str:
    return "" if value is None else f"{value:.0%}"
