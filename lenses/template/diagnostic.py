"""The next-word diagnostic: at held-out positions, how high does the lens rank the word that does come next?

The logit lens and the unwhitened difference of means rank the same words beside it. Every word counts equally,
however many passages it has.
"""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from actcache.lenses.held_out import HeldOut, describe_scope
from actcache.lenses.template.labels import label_rows
from actcache.lenses.template.lens import TemplateLens, Word
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Location
from actcache.runtime.progress import progress
from actcache.runtime.reports.metrics import write_report
from actcache.runtime.reports.tables import Summary, Table
from actcache.runtime.text.spelling import spell_tokens
from actcache.store.cache import Cache

METHODS = {"template lens": "", "unwhitened": "unwhitened_", "logit lens": "logit_lens_"}
LENGTHS = ("1", "2", "3", "4+")
REPORT_FILES = ("lens.png",)
BLOCK_ROWS = 2048
# A word is a fixture of the readouts if it is in this share of the top tens, and five times as many as by chance.
FIXTURE_SHARE = 0.05
Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Diagnostic:
    model: str
    lens: str
    passages: int
    words: int
    """How many of the `vocabulary` have a passage here."""
    vocabulary: int
    groups: int
    groups_left_out: int
    tokens_left_out: int
    stages: Rows
    """For each stage: `top1`, `top10` and `mrr`, for the lens and under the other methods' prefixes."""
    by_token_count: dict[str, Rows]
    """The same, over the words of each number of tokens."""
    fixtures: Rows
    """The words that are often in the top ten when they do not come next: `stage`, `word`, `share`."""

    def save(self, location: Location, *, overwrite: bool = False) -> None:
        write_report(location, asdict(self), {"lens.png": self._draw()}, overwrite)

    def summary(self) -> Summary:
        scope = describe_scope(self.groups, self.groups_left_out, self.tokens_left_out)
        layout = "{top1:.1%} {top10:.1%} {mrr:.3f} {unwhitened_top10:.1%} {logit_lens_top10:.1%}"
        header = "top-1", "top-10", "MRR", "unwhitened top-10", "logit lens top-10"
        by_stage = [[str(row["stage"]), *layout.format(**row).split()] for row in self.stages]
        best = max(range(len(self.stages)), key=lambda index: self.stages[index]["top10"])
        stage = self.stages[best]["stage"]
        by_length = [
            [length, str(rows[best]["words"]), *layout.format(**rows[best]).split()]
            for length, rows in self.by_token_count.items()
        ]
        fixtures = [f"{row['word']!r} {row['share']:.0%}" for row in self.fixtures if row["stage"] == stage]
        return [
            f"The next of {self.vocabulary:,} words, at {self.passages:,} positions of {scope}.",
            Table(["stage", *header], by_stage),
            f"At stage {stage}, by the word's number of tokens:",
            Table(["tokens", "words", *header], by_length),
            f"Words in its top ten regardless of the input: {', '.join(fixtures[:10]) or 'none'}",
        ]

    def _draw(self) -> bytes:
        from matplotlib.ticker import PercentFormatter

        from actcache.runtime.reports.figures import BLUE, GREEN, VERMILION, panels, to_bytes

        subsets = {"all words": self.stages} | {f"{n}-token words": rows for n, rows in self.by_token_count.items()}
        title = f"{self.model}: the next of {self.vocabulary:,} words, at {self.passages:,} held-out positions"
        figure, (row,) = panels(title, 1, len(subsets), "stage")
        for axes, (name, rows) in zip(row, subsets.items(), strict=True):
            for (method, prefix), colour in zip(METHODS.items(), (BLUE, GREEN, VERMILION), strict=True):
                points = [row["stage"] for row in rows], [row[f"{prefix}top10"] for row in rows]
                axes.plot(*points, marker="o", markersize=3, color=colour, label=method)
            axes.set_title(f"{name} ({rows[0]['words']:,})", fontsize=10)
            axes.sharey(row[0])
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        row[0].set(ylabel="in the top ten", ylim=(0, None))
        row[0].legend(frameon=False)
        return to_bytes(figure)


def diagnose(lens: TemplateLens, held_out: HeldOut, stages: list[int], device: torch.device) -> Diagnostic:
    cache = held_out.cache
    lens = replace(lens, entries=_respelt(lens.entries, cache))
    labels = label_rows(cache).among(lens.words)
    cache, labels = cache.take(labels >= 0), labels[labels >= 0]
    if not len(labels):
        raise ActcacheError("none of the lens's words comes next at a position that it was not fitted on")
    entries = [entry for entry in lens.entries if not entry.ceiling]
    lengths, shares = np.array([min(entry.tokens, len(LENGTHS)) for entry in entries])[labels], equal_shares(labels)
    subsets = {"all": lengths > 0} | {name: lengths == count for count, name in enumerate(LENGTHS, 1)}
    rows: dict[str, Rows] = {name: [] for name, members in subsets.items() if members.any()}
    fixtures: Rows = []
    with progress("eval", len(cache) * len(stages), "states") as advance:
        for stage in stages:
            found, intrusions = np.empty((len(METHODS), len(cache))), np.zeros(len(entries))
            methods = list(_scorers(lens, cache, stage))
            for block in cache.blocks(BLOCK_ROWS):
                h, words = cache.take(block).states(stage).to(device), torch.from_numpy(labels[block]).to(device)
                scores = [method(h) for method in methods]
                found[:, block] = [ranks(each, words) for each in scores]
                top = scores[0].topk(min(10, len(entries))).indices.cpu().numpy()
                np.add.at(intrusions, top, shares[block, None] * (top != labels[block, None]))
                advance(len(block))
            for name, listed in rows.items():
                listed.append({"stage": stage} | _metrics(found[:, subsets[name]], labels[subsets[name]]))
            often = np.flatnonzero(intrusions >= max(FIXTURE_SHARE, 5 * 10 / len(entries)))
            ordered = sorted(often, key=lambda at: -intrusions[at])
            fixtures += [{"stage": stage, "word": lens.words[at], "share": float(intrusions[at])} for at in ordered]
    sizes = (
        len(cache),
        len(np.unique(labels)),
        len(entries),
        len(cache.groups),
        held_out.groups_left_out,
        held_out.tokens_left_out,
    )
    return Diagnostic(lens.model.name, lens.name, *sizes, rows.pop("all"), rows, fixtures)


def _respelt(entries: list[Word], cache: Cache) -> list[Word]:
    """Under some SentencePiece tokenizers, a lens of format 1 has a stray space as every word's first token."""
    first_tokens = list({entry.first_token for entry in entries})
    if any(text.strip() for text in spell_tokens(cache.tokenizer, first_tokens)):
        return entries
    return [Word.of(entry.word, entry.word, entry.passages, cache.tokenizer, entry.ceiling) for entry in entries]


def ranks(scores: Float[Tensor, "n words"], words: Int[Tensor, "n"]) -> np.ndarray:
    """From 1. A tie goes to the earlier column, so "black" beats "blackmail" where both are the token " black"."""
    own, earlier = scores.gather(1, words[:, None]), torch.arange(scores.shape[1], device=words.device) < words[:, None]
    return 1 + torch.where(earlier, scores >= own, scores > own).sum(1, dtype=torch.int32).cpu().numpy()


def equal_shares(labels: np.ndarray) -> np.ndarray:
    """Weights that sum to 1, and to the same for every word."""
    counts = np.bincount(labels)
    return 1 / (counts[labels] * np.count_nonzero(counts))


def _scorers(lens: TemplateLens, cache: Cache, stage: int) -> Iterator[Callable[[Tensor], Tensor]]:
    """In the order of METHODS. The logit lens scores a word by its first token."""
    rows, readout = lens.rows[: len(lens.words)], cache.readout
    yield lambda h: lens(h, stage)
    yield lens.templates(stage)._replace(vectors=lens.moments(stage).differences[rows].float()).cosines
    tokens, columns = torch.tensor([lens.entries[row].first_token for row in rows]).unique(return_inverse=True)
    narrow = replace(readout, weight=readout.weight[tokens], bias=readout.bias[tokens])
    yield lambda h: narrow(h)[:, columns]


def _metrics(found: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    shares = equal_shares(labels)
    return {"words": len(np.unique(labels))} | {
        prefix + name: float(shares @ values)
        for prefix, rank in zip(METHODS.values(), found, strict=True)
        for name, values in {"top1": rank == 1, "top10": rank <= 10, "mrr": 1 / rank}.items()
    }
