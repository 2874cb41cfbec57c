"""One step of a study: keep the pairs that the model gets right, and patch each beside its controls."""

import random
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from actcache.patching import tables
from actcache.patching.answers import score
from actcache.patching.cells import Cell, CleanRun
from actcache.patching.direct import direct_effects
from actcache.patching.head_sets import HeadSets
from actcache.patching.job import PARTS, Advance, Tables
from actcache.patching.pairs import Pair
from actcache.patching.places import Alignment
from actcache.patching.settings import StudySettings
from actcache.patching.sweeper import EncodedPair, Sweeper, unaligned_rows, with_keys
from actcache.runtime.errors import RowError
from actcache.tracing.prompts import Prompt

WRONG = "the model gets an answer wrong"
SCHEMAS = {"cells": tables.CELLS, "controls": tables.CELLS, "head_sets": tables.HEAD_SETS, "direct": tables.DIRECT}


class ControlledSweeper:
    def __init__(self, sweeper: Sweeper, settings: StudySettings, pairs: list[Pair], units: list[str]) -> None:
        """`units` say which pairs are independent. A random donor comes from another."""
        self.sweeper = sweeper
        self.readout = sweeper.job.readout
        self.settings = settings
        self.pairs = pairs
        self.units = units

    def patch(self, sets: HeadSets, numbers: list[int], advance: Advance) -> Tables:
        sweeper = self.sweeper
        encoded, rows = self._encode(numbers)
        candidates = {pair.number: dict(self._candidates(pair, encoded)) for pair in encoded}
        alignments = [(pair.recipient, pair.donor, pair.alignment) for pair in encoded]
        alignments += [(pair.recipient, *each) for pair in encoded for each in candidates[pair.number].items()]
        runs = sweeper.clean_runs(alignments)
        # Each prompt is some pair's donor, or would be if the pair were reversed.
        right_donors = {pair.donor for pair in encoded if self._is_right(pair, runs[pair.donor], as_donor=True)}
        right_donors |= {pair.recipient for pair in encoded if self._is_right(pair, runs[pair.recipient], False)}
        found: dict[str, list[pa.Table]] = {name: [] for name in SCHEMAS}
        kept = []
        for pair in encoded:
            row = sweeper.pair_row(pair) | {"label_mass": self._label_mass(runs[pair.recipient])}
            rows.append(row)
            if not (self._is_right(pair, runs[pair.recipient], False) and self._is_right(pair, runs[pair.donor], True)):
                row["left_out"] = WRONG
                continue
            kept.append(pair)
            usable = [(donor, each) for donor, each in candidates[pair.number].items() if donor in right_donors]
            control = random.Random(f"{self.settings.seed}:{pair.pair.key}").choice(usable) if usable else None
            row["random_donor"] = control and control[0].example.place
            for name, table in self._patch_one(pair, runs, control, sets, advance).items():
                found[name].append(table)
        advance(PARTS * (len(numbers) - len(kept)))
        listed = {"pairs": pa.Table.from_pylist(rows, tables.PAIRS), "unaligned": unaligned_rows(kept)}
        return listed | {name: tables.joined(found[name], schema) for name, schema in SCHEMAS.items()}

    def _encode(self, numbers: list[int]) -> tuple[list[EncodedPair], list[dict[str, Any]]]:
        """The usable pairs, and a row for each of the others."""
        make_prompt = self.sweeper.job.prompt_maker()
        encoded = []
        rows: list[dict[str, Any]] = []
        for number in numbers:
            pair = self.pairs[number]
            try:
                encoded.append(self.sweeper.encode(number, pair, make_prompt))
            except RowError as error:
                if not self.settings.skip_bad:
                    raise RowError(error.source, f"{error.cause}, or pass --skip-bad") from None
                rows.append({"pair": number, "id": pair.id, "group": pair.group, "left_out": error.cause})
        return encoded, rows

    def _candidates(self, pair: EncodedPair, others: list[EncodedPair]) -> Iterator[tuple[Prompt, Alignment]]:
        """Other groups' prompts. Of multiple-choice ones, only those whose correct label is the matched donor's."""
        unrelated = (other for other in others if self.units[other.number] != self.units[pair.number])
        for prompt in dict.fromkeys(prompt for other in unrelated for prompt in (other.recipient, other.donor)):
            # Where nearly all groups share an image or a text, they are still told apart as units.
            is_apart = {*pair.recipient.example.subjects, *pair.donor.example.subjects}.isdisjoint(
                prompt.example.subjects
            )
            if is_apart and _correct_label(prompt) == _correct_label(pair.donor):
                yield prompt, self.sweeper.align(pair.recipient, prompt)

    def _is_right(self, pair: EncodedPair, run: CleanRun, as_donor: bool) -> bool:
        if self.settings.all_pairs:
            return True
        if choices := run.prompt.choices:
            return int(self.readout.of_tokens(choices.label_ids)(run.final).argmax()) == choices.correct_index
        if pair.answers is None:
            return True
        (towards_donor,) = score(run.final, self.readout, pair.answers, None).values
        return bool(towards_donor > 0 if as_donor else towards_donor < 0)

    def _label_mass(self, run: CleanRun) -> float | None:
        choices = run.prompt.choices
        return self.readout(run.final)[0].softmax(0)[choices.label_ids].sum().item() if choices else None

    def _patch_one(
        self,
        pair: EncodedPair,
        runs: dict[Prompt, CleanRun],
        control: tuple[Prompt, Alignment] | None,
        sets: HeadSets,
        advance: Advance,
    ) -> Tables:
        sweeper = self.sweeper
        recipient = runs[pair.recipient]
        matched = sweeper.cells(recipient, runs[pair.donor], pair.alignment.places)
        unrelated = {}
        if control:
            names = {place.name for place in pair.alignment.places}
            places = [place for place in control[1].places if place.name in names]
            unrelated = sweeper.cells(recipient, runs[control[0]], places)
        together = {
            key: Cell([patch for layer, head in heads for patch in matched["head", layer, head, "last"].patches])
            for key, heads in sets.items()
        }
        cells: dict[str, dict[Any, Cell]] = {"cells": matched, "controls": unrelated, "head_sets": together}
        outcomes = sweeper.outcomes(pair, runs, [cell for each in cells.values() for cell in each.values()], advance)
        found = {}
        for name, each in cells.items():
            found[name] = with_keys(list(each), outcomes.slice(0, len(each)), SCHEMAS[name])
            outcomes = outcomes.slice(len(each))
        if pair.answers:
            effects = list(direct_effects(recipient, sweeper.sites, self.readout, *pair.answers.ids[:2]))
            numbers = pa.table({"pair": pa.array([pair.number] * len(effects), pa.int64())})
            found["direct"] = with_keys(effects, numbers, tables.DIRECT)
        return found


def _correct_label(prompt: Prompt) -> int | None:
    return prompt.choices.label_ids[prompt.choices.correct_index] if prompt.choices else None
