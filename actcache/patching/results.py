"""What a sweep, a study and a knockout return: tables, a summary and figures, which a notebook displays."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actcache.patching import summaries
from actcache.patching.recovery import CELL_KEYS, doubles, from_the_end, ratio_table, recovery_table
from actcache.runtime.folders import Location
from actcache.runtime.options import public_names
from actcache.runtime.outputs import Draft, Output
from actcache.runtime.reports.metrics import claim_report
from actcache.runtime.reports.notebooks import as_html
from actcache.runtime.reports.tables import Summary
from actcache.store.parts import to_parquet

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Result:
    TABLES: ClassVar[tuple[str, ...]]
    FIGURES: ClassVar[tuple[str, ...]]
    __dir__ = public_names

    def __init__(self, tables: dict[str, pa.Table], units: list[str], settings: dict[str, Any]) -> None:
        """`units` has, for each pair or record, what it is resampled with."""
        self.tables = tables
        self.units = units
        self.settings = settings
        """The model, the prefill and the options that made it."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.settings['model']['name']}: {len(self.cells):,} cells>"

    def _repr_html_(self) -> str:
        return as_html(self.summary(), self.figures.values())

    @property
    def cells(self) -> pa.Table:
        """A row for each edited run, as a pyarrow table."""
        return self.tables["cells"]

    @property
    def figures(self) -> dict[str, "Figure"]:
        """matplotlib figures, by name."""
        raise NotImplementedError

    def summary(self) -> Summary:
        raise NotImplementedError

    def metrics(self) -> dict[str, Any]:
        raise NotImplementedError

    def publish(self, draft: Draft) -> None:
        from actcache.runtime.reports.figures import to_bytes

        files = {f"{name}.parquet": to_parquet(getattr(self, name)) for name in self.TABLES}
        files |= {f"{name}.png": to_bytes(figure) for name, figure in self.figures.items()}
        for name, content in files.items():
            draft.write(name, content)
        draft.publish(list(files), self.settings | self.metrics() | {"files": list(files)})


def claim_result(kind: type[Result], out: Location | None, overwrite: bool, inputs: Iterable[Any]) -> Output | None:
    names = [*(f"{name}.parquet" for name in kind.TABLES), *(f"{name}.png" for name in kind.FIGURES)]
    return None if out is None else claim_report(out, names, overwrite, inputs)


class Sweep(Result):
    """The cells of a sweep, with their means over pairs. A notebook shows its summary and heat maps.

    In `cells`, `value` is the patched metric, and `recipient` and `donor` are the same metric in the two clean runs.

    Example:
        >>> result = actcache.patching.sweep(model, pairs, positions="each")
        >>> result.figures["stage"].savefig("stage.pdf")
    """

    PUBLIC: ClassVar[tuple[str, ...]] = ("cells", "pairs", "unaligned", "recovery", "figures", "settings")
    TABLES: ClassVar[tuple[str, ...]] = ("cells", "pairs", "unaligned", "recovery")
    FIGURES: ClassVar[tuple[str, ...]] = ("last", "stage", "attention", "mlp", "head")

    @property
    def pairs(self) -> pa.Table:
        """A row for each pair: its id, group and answers, and the recipient's tokens if positions were swept."""
        return self.tables["pairs"]

    @property
    def unaligned(self) -> pa.Table:
        """Each place of a pair that was left out, with the cause."""
        return self.tables["unaligned"]

    @cached_property
    def recovery(self) -> pa.Table:
        """For each site, place, layer and head: the recovery over all pairs, its 95% interval, and the flip rate."""
        return self._recovery_of(from_the_end(self.cells, self.pairs))

    @property
    def figures(self) -> dict[str, "Figure"]:
        """matplotlib figures, by name: `last` for the last token, and a heat map for each kind of site."""
        from actcache.patching.figures import sweep_figures

        return sweep_figures(self.recovery, None, self.pairs)

    def summary(self) -> Summary:
        opening = summaries.opening(self.tables, self.units, self.settings)
        return opening + summaries.recovery(self.recovery, None, self.pairs)

    def metrics(self) -> dict[str, Any]:
        patched = self.pairs["left_out"].null_count
        counts = {"pairs": patched, "pairs_left_out": len(self.pairs) - patched, "cells": len(self.cells)}
        return counts | {"places_left_out": len(self.unaligned), "transfer_stage": summaries.transfer(self.recovery)}

    def _recovery_of(self, cells: pa.Table, keys: Sequence[str] = CELL_KEYS) -> pa.Table:
        return recovery_table(cells, self.units, keys, orient=self.settings["metric"] == "custom")


class Study(Sweep):
    """A sweep with its controls. Reversed pairs are numbered after those that were given.

    Example:
        >>> result = actcache.patching.study(model, "pairs.jsonl")
        >>> result.top_heads.to_pandas()
    """

    TABLES = (*Sweep.TABLES, "controls", "control_recovery", "head_sets", "top_heads", "direct", "direct_means")
    PUBLIC = (*TABLES, "figures", "settings")
    FIGURES = (*Sweep.FIGURES, "top_heads", "direct")

    @property
    def controls(self) -> pa.Table:
        """As `cells`, with a random donor's values patched in. `donor` is still the matched donor's metric."""
        return self.tables["controls"]

    @cached_property
    def control_recovery(self) -> pa.Table:
        """As `recovery`, for the random donors."""
        joined = from_the_end(pa.concat_tables([self.cells, self.controls]), self.pairs)
        return self._recovery_of(joined.slice(len(self.cells)))

    @property
    def head_sets(self) -> pa.Table:
        """As `cells`, for sets of `k` heads at the last token. `set` 0 is the top heads, and the others are random."""
        return self.tables["head_sets"]

    @cached_property
    def top_heads(self) -> pa.Table:
        """For each `k`: the top heads' recovery on the confirmation half, and the random sets' mean and greatest."""
        sets = self._recovery_of(self.head_sets, ("k", "set"))
        top = sets.filter(pc.field("set") == 0).drop_columns("set")
        drawn = sets.filter(pc.field("set") > 0).group_by("k").aggregate([("recovery", "mean"), ("recovery", "max")])
        drawn = drawn.rename_columns({"recovery_mean": "random_mean", "recovery_max": "random_max"})
        return top.join(drawn, "k").sort_by("k")

    @property
    def direct(self) -> pa.Table:
        """For each pair and update: its direct effect on the recipient's own answer less the donor's, in logits."""
        return self.tables["direct"]

    @cached_property
    def direct_means(self) -> pa.Table:
        """For each update, the mean of those effects, with its 95% interval."""
        effects = doubles(self.direct["logit"])
        keys = "site", "layer", "head"
        return ratio_table(self.direct, keys, "pair", self.units, "logit", effects, np.ones(len(effects)))

    @property
    def figures(self) -> dict[str, "Figure"]:
        """matplotlib figures, by name: those of a sweep, `top_heads` and `direct`."""
        from actcache.patching.figures import study_figures, sweep_figures

        own = study_figures(self.top_heads, self.direct_means)
        return sweep_figures(self.recovery, self.control_recovery, self.pairs) | own

    def summary(self) -> Summary:
        return [
            *summaries.opening(self.tables, self.units, self.settings),
            *summaries.recovery(self.recovery, self.control_recovery, self.pairs),
            *summaries.top_heads(self.top_heads, self.settings["ranked_heads"]),
            *summaries.direct(self.direct_means),
        ]

    def metrics(self) -> dict[str, Any]:
        return super().metrics() | {"top_heads": self.top_heads.to_pylist()}


class Knockout(Result):
    """The cells of a knockout, with their means over records. A notebook shows its summary and curves.

    In `cells`, `value` is the metric with the attention blocked from `first_layer` to `last_layer`.

    Example:
        >>> result = actcache.patching.knockout(model, records)
        >>> result.change.to_pandas()
    """

    TABLES = ("cells", "records", "change")
    PUBLIC = (*TABLES, "figures", "settings")
    FIGURES = ("knockout",)

    @property
    def records(self) -> pa.Table:
        """A row for each record: its id, group and answer, and why any of its flows was left out."""
        return self.tables["records"]

    @cached_property
    def change(self) -> pa.Table:
        """For each flow and layer: the mean change in the metric, as a share of its mean size, with a 95% interval."""
        unblocked = doubles(self.cells["unblocked"])
        moved = doubles(self.cells["value"]) - unblocked
        keys = "queries", "keys", "layer"
        return ratio_table(self.cells, keys, "record", self.units, "change", moved, np.abs(unblocked))

    @property
    def figures(self) -> dict[str, "Figure"]:
        """One matplotlib figure, named `knockout`."""
        from actcache.patching.figures import knockout_figure

        return {"knockout": knockout_figure(self.change, self.settings)}

    def summary(self) -> Summary:
        return summaries.knockout(self.tables, self.change, self.settings)

    def metrics(self) -> dict[str, Any]:
        whole = self.records["left_out"].null_count
        return {"records": len(self.records), "records_left_out": len(self.records) - whole, "cells": len(self.cells)}
