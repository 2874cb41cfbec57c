"""From pairs to their cells: one for each site, head and place, with the donor's values in it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from actcache.patching import tables
from actcache.patching.answers import AnswerTokens, Scores, answer_tokens, score
from actcache.patching.cells import Cell, CleanRun, Patch
from actcache.patching.groups import own_groups
from actcache.patching.job import PARTS, Advance, Job
from actcache.patching.pairs import Pair
from actcache.patching.places import Alignment, Place, align, require_known
from actcache.patching.settings import SITES, SweepSettings
from actcache.runtime.errors import ActcacheError, blaming
from actcache.runtime.options import listed
from actcache.runtime.stages import choose_stages
from actcache.tracing.checkpoint import Checkpoint
from actcache.tracing.prompts import Prompt
from actcache.tracing.sites import Site

CellKey = tuple[str, int, int | None, str]
"""Site, layer, head and place."""


class EncodedPair(NamedTuple):
    number: int
    pair: Pair
    recipient: Prompt
    donor: Prompt
    answers: AnswerTokens | None
    alignment: Alignment


def check_sweep(pairs: Sequence[Pair], settings: SweepSettings, checkpoint: Checkpoint) -> list[int]:
    """Refuse what can be seen without weights, and return the layers."""
    spans: set[str] = set()
    for pair in pairs:
        with blaming(pair.place):
            spans.update(own_groups(pair.recipient), own_groups(pair.donor))
            if not (pair.answers or settings.metric or (pair.recipient.choices and pair.donor.choices)):
                raise ActcacheError("it needs `answers`, the recipient's and then the donor's, or `answer_ids`")
    require_known("positions", listed("positions", settings.positions), spans, ("each", "text", "groups", "regions"))
    final = checkpoint.layers
    return choose_stages(settings.layers, range(final + 1), checkpoint.name, final)


class Sweeper:
    def __init__(self, job: Job, settings: SweepSettings, layers: list[int]) -> None:
        self.job = job
        self.metric = settings.metric
        self.places = listed("positions", settings.positions)
        self.sites = _choose_sites(job, settings, layers)
        self.brancher = job.brancher(self.sites)

    def describe(self) -> dict[str, Any]:
        return {
            "sites": list(dict.fromkeys(site.kind for site in self.sites)),
            "layers": sorted({site.layer for site in self.sites}),
            "positions": self.places,
            "metric": "custom" if self.metric else "logit difference",
        }

    def encode(self, number: int, pair: Pair, make_prompt: Callable[..., Prompt]) -> EncodedPair:
        with blaming(pair.place):
            answers = answer_tokens(pair, make_prompt(pair.recipient), self.job.encoder)
            lead = answers.lead if answers else []
            recipient = make_prompt(pair.recipient, lead)
            donor = make_prompt(pair.donor, () if pair.donor.choices else lead)
            return EncodedPair(number, pair, recipient, donor, answers, self.align(recipient, donor))

    def align(self, recipient: Prompt, donor: Prompt) -> Alignment:
        return align(recipient, donor, self.places, self.job.encoder.tokenizer)

    def clean_runs(self, alignments: Iterable[tuple[Prompt, Prompt, Alignment]]) -> dict[Prompt, CleanRun]:
        """Of each recipient and donor, from the first position that is patched or donated."""
        firsts: dict[Prompt, int] = {}
        for recipient, donor, (places, _) in alignments:
            for prompt, used in ((recipient, [p.recipient for p in places]), (donor, [p.donor for p in places])):
                firsts[prompt] = min([firsts.get(prompt, len(prompt) - 1), *(int(each[0]) for each in used)])
        return self.brancher.clean_runs(firsts)

    def cells(self, recipient: CleanRun, donor: CleanRun, places: list[Place]) -> dict[CellKey, Cell]:
        """A cell holds only the positions that would change, and that could still reach the last one."""
        if not places:
            return {}
        ours = np.concatenate([place.recipient for place in places])
        theirs = np.concatenate([place.donor for place in places])
        rows_of = np.split(np.arange(len(ours)), np.cumsum([len(place.recipient) for place in places])[:-1])
        cells = {}
        for site in self.sites:
            donated = donor.at(site, theirs)
            matters = (donated != recipient.at(site, ours)).any(-1).cpu().numpy()
            if not self._attention_follows(site):
                matters[ours != len(recipient.prompt) - 1] = False
            for head, values, flags in _by_head(site, donated, matters):
                for place, rows in zip(places, rows_of, strict=True):
                    rows = rows[flags[rows]]
                    patches = [Patch(site, head, ours[rows], _take(values, rows))] if len(rows) else []
                    cells[site.kind, site.layer, head, place.name] = Cell(patches)
        return cells

    def outcomes(
        self, pair: EncodedPair, runs: dict[Prompt, CleanRun], cells: Sequence[Cell], advance: Advance
    ) -> pa.Table:
        """A row for each cell: its pair, value and flip, and the pair's two unpatched values. It advances by PARTS."""
        recipient = runs[pair.recipient]
        clean = self.score(pair, recipient.final)
        values = np.repeat(clean.values, len(cells))
        can_flip = clean.flipped is not None and not clean.flipped[0]
        flipped = np.zeros(len(cells), bool) if can_flip else None
        left = sum(not cell.is_empty for cell in cells)
        parts_left = PARTS
        for numbers, finals in self.brancher.finals(recipient, cells):
            scores = self.score(pair, finals)
            values[numbers] = scores.values
            if flipped is not None and scores.flipped is not None:
                flipped[numbers] = scores.flipped
            parts = parts_left * len(numbers) // left
            advance(parts)
            parts_left -= parts
            left -= len(numbers)
        advance(parts_left)
        columns = {
            "pair": np.full(len(cells), pair.number),
            "value": values,
            "recipient": np.repeat(clean.values, len(cells)),
            "donor": np.repeat(self.score(pair, runs[pair.donor].final).values, len(cells)),
            "flipped": pa.nulls(len(cells), pa.bool_()) if flipped is None else flipped,
        }
        return pa.table(columns)

    def score(self, pair: EncodedPair, finals: Any) -> Scores:
        return score(finals, self.job.readout, pair.answers, self.metric)

    def pair_row(self, encoded: EncodedPair) -> dict[str, Any]:
        spell = self.job.encoder.tokenizer.spell
        row = {"pair": encoded.number, "id": encoded.pair.id, "group": encoded.pair.group}
        if encoded.answers:
            row["recipient_answer"], row["donor_answer"] = spell(encoded.answers.ids[:2])
        if any(place.name.isdecimal() for place in encoded.alignment.places):
            row["tokens"] = spell(encoded.recipient.ids.tolist())
        return row

    def _attention_follows(self, site: Site) -> bool:
        layers = self.job.checkpoint.layers
        return site.layer < (layers if site.kind == "stage" else layers - 1)


def with_keys(keys: Sequence[tuple[Any, ...]], outcomes: pa.Table, schema: pa.Schema) -> pa.Table:
    """A table of that schema, whose other columns come from a tuple for each row."""
    names = [name for name in schema.names if name not in outcomes.column_names]
    columns = {name: [key[slot] for key in keys] for slot, name in enumerate(names)}
    return pa.table(columns | {name: outcomes[name] for name in outcomes.column_names}, schema)


def unaligned_rows(pairs: Iterable[EncodedPair]) -> pa.Table:
    rows = [
        {"pair": pair.number, "where": name, "cause": cause}
        for pair in pairs
        for name, cause in pair.alignment.unaligned.items()
    ]
    return pa.Table.from_pylist(rows, tables.UNALIGNED)


def _choose_sites(job: Job, settings: SweepSettings, layers: list[int]) -> list[Site]:
    """A kind that is asked for by name must be there: at every layer, if those are named too."""
    chosen = []
    for kind in SITES if settings.sites is None else listed("sites", settings.sites):
        sites = job.backbone.sites(kind)
        existing = [layer for layer in layers if layer < len(sites)]
        present = [layer for layer in existing if layer in sites.layers]
        if settings.sites is not None and (settings.layers is not None or not present):
            for layer in existing or layers:
                sites.envoy(layer)
        chosen += [Site(kind, layer) for layer in present]
    return chosen


def _by_head(site: Site, values: Any, flags: np.ndarray) -> Iterator[tuple[int | None, Any, np.ndarray]]:
    if site.kind != "head":
        yield None, values, flags
        return
    for head in range(values.shape[1]):
        yield head, values[:, head], flags[:, head]


def _take(values: Any, rows: np.ndarray) -> Any:
    """A view, where the rows are consecutive."""
    return values[rows[0] : rows[-1] + 1] if rows[-1] - rows[0] < len(rows) else values[rows.tolist()]
