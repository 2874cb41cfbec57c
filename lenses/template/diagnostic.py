"""The next-word diagnostic: at held-out positions, how high does the lens rank the word that does come next?

The logit lens and the unwhitened difference of means rank the same words beside it. Every word counts equally,
however many passages it has.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actcache.lenses.held_out import HeldOut, describe_scope
from actcache.lenses.minibatches import stored_blocks
from actcache.lenses.template.lens import TemplateLens, Word
from actcache.lenses.template.next_words import next_words
from actcache.lenses.template.ranking import balanced_weights, word_ranks
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Location
from actcache.runtime.progress import progress
from actcache.runtime.reports.metrics import write_report
from actcache.runtime.reports.tables import Summary, Table
from actcache.runtime.text.spelling import spell_tokens
from actcache.store.cache import Cache

# Each way of ranking the words, and the prefix of its metrics.
METHODS = {"template lens": "", "unwhitened": "unwhitened_", "logit lens": "logit_lens_"}
# The words are also scored by their number of tokens.
LENGTHS = ("1", "2", "3", "4+")
REPORT_FILES = ("lens.png",)
BLOCK_ROWS = 2048
# A word is a fixture of the readouts if it is in this share of the top tens, and five times as many as by chance.
FIXTURE_SHARE = 0.05
TIMES_CHANCE = 5


@dataclass(frozen=True, repr=False)
class Diagnostic:
    """The scores of a template lens, as `metrics.json` has them."""

    model: str
    lens: str
    passages: int
    words: int
    """How many of the `vocabulary` have a passage here."""
    vocabulary: int
    groups: int
    groups_left_out: int
    tokens_left_out: int
    stages: list[dict[str, Any]]
    """For each stage: `top1`, `top10` and `mrr`, for the lens and under the other methods' prefixes."""
    by_token_count: dict[str, list[dict[str, Any]]]
    """The same, over the words of each number of tokens."""
    fixtures: list[dict[str, Any]]
    """The words that are often in the top ten when they do not come next: `stage`, `word`, `share`."""

    def __repr__(self) -> str:
        return f"<Diagnostic of the {self.lens} at {self.passages:,} positions: see stages, by_token_count, fixtures>"

    def save(self, location: Location, *, overwrite: bool = False) -> None:
        """Write `metrics.json` and the figure into a folder."""
        from actcache.lenses.template.figures import draw_top_tens  # matplotlib is slow to import.

        title = f"{self.model}: the next of {self.vocabulary:,} words, at {self.passages:,} held-out positions"
        subsets = {"all words": self.stages}
        for length, rows in self.by_token_count.items():
            subsets[f"{length}-token words"] = rows
        write_report(location, asdict(self), {"lens.png": draw_top_tens(title, subsets, METHODS)}, overwrite)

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


def diagnose(lens: TemplateLens, held_out: HeldOut, stages: list[int], device: torch.device) -> Diagnostic:
    lens = replace(lens, entries=_respelt(lens.entries, held_out.cache))
    words = next_words(held_out.cache).among(lens.words)
    cache = held_out.cache.take(words >= 0)
    words = words[words >= 0]
    if not len(words):
        raise ActcacheError("none of the lens's words comes next at a position that it was not fitted on")
    subsets = _subsets_by_length(lens, words)
    means: dict[str, list[dict[str, Any]]] = {name: [] for name in subsets}
    fixtures = []
    with progress("eval", len(cache) * len(stages), "states") as advance:
        for stage in stages:
            ranks, intrusions = _rank_stage(lens, cache, words, stage, device, advance)
            for name, members in subsets.items():
                means[name].append({"stage": stage} | _metrics(ranks[:, members], words[members]))
            fixtures += _fixtures(lens, stage, intrusions)
    return Diagnostic(
        model=lens.model.name,
        lens=lens.name,
        passages=len(cache),
        words=len(np.unique(words)),
        vocabulary=len(lens.words),
        groups=len(cache.groups),
        groups_left_out=held_out.groups_left_out,
        tokens_left_out=held_out.tokens_left_out,
        stages=means["all"],
        by_token_count={length: means[length] for length in LENGTHS if length in means},
        fixtures=fixtures,
    )


def _respelt(entries: list[Word], cache: Cache) -> list[Word]:
    """Under some SentencePiece tokenizers, a lens of format 1 has a stray space as every word's first token."""
    first_tokens = list({entry.first_token for entry in entries})
    if any(text.strip() for text in spell_tokens(cache.tokenizer, first_tokens)):
        return entries
    return [Word.of(entry.word, entry.word, entry.passages, cache.tokenizer, entry.ceiling) for entry in entries]


def _subsets_by_length(lens: TemplateLens, words: np.ndarray) -> dict[str, np.ndarray]:
    """Masks of the passages: "all", and each of LENGTHS that occurs."""
    token_counts = np.array([entry.tokens for entry in lens.entries if not entry.ceiling])
    lengths = np.minimum(token_counts[words], len(LENGTHS))
    subsets = {"all": np.ones(len(words), bool)}
    for length, name in enumerate(LENGTHS, 1):
        if (lengths == length).any():
            subsets[name] = lengths == length
    return subsets


def _rank_stage(
    lens: TemplateLens,
    cache: Cache,
    words: np.ndarray,
    stage: int,
    device: torch.device,
    advance: Callable[[int], None],
) -> tuple[np.ndarray, np.ndarray]:
    """The right word's rank, [METHODS, passages]; and each word's share of the lens's top tens when it is wrong."""
    ranks = np.empty((len(METHODS), len(cache)))
    intrusions = np.zeros(len(lens.words))
    weights = balanced_weights(words)
    scorers = _scorers(lens, cache, stage)
    for rows, h in stored_blocks(cache, stage, BLOCK_ROWS):
        h = h.to(device)
        right_words = torch.from_numpy(words[rows]).to(device)
        scores = [scorer(h) for scorer in scorers]
        ranks[:, rows] = [word_ranks(each, right_words) for each in scores]
        top_ten = scores[0].topk(min(10, len(lens.words))).indices.cpu().numpy()
        is_wrong = top_ten != words[rows, None]
        np.add.at(intrusions, top_ten, weights[rows, None] * is_wrong)
        advance(len(rows))
    return ranks, intrusions


def _scorers(lens: TemplateLens, cache: Cache, stage: int) -> list[Callable[[Tensor], Tensor]]:
    """For each of METHODS, a function from states to the scores of the lens's words."""
    entry_numbers = lens.entry_of_column[: len(lens.words)]
    differences = lens.moments(stage).differences[entry_numbers].float()
    unwhitened = lens.templates(stage)._replace(vectors=differences)
    # The logit lens scores a word by its first token, and so needs only those rows of the unembedding.
    first_tokens = torch.tensor([lens.entries[number].first_token for number in entry_numbers])
    tokens, token_of_word = first_tokens.unique(return_inverse=True)
    readout = replace(cache.readout, weight=cache.readout.weight[tokens], bias=cache.readout.bias[tokens])
    return [lambda h: lens(h, stage), unwhitened.cosines, lambda h: readout(h)[:, token_of_word]]


def _metrics(ranks: np.ndarray, words: np.ndarray) -> dict[str, float]:
    weights = balanced_weights(words)
    metrics: dict[str, float] = {"words": len(np.unique(words))}
    for prefix, rank in zip(METHODS.values(), ranks, strict=True):
        metrics[f"{prefix}top1"] = float(weights @ (rank == 1))
        metrics[f"{prefix}top10"] = float(weights @ (rank <= 10))
        metrics[f"{prefix}mrr"] = float(weights @ (1 / rank))
    return metrics


def _fixtures(lens: TemplateLens, stage: int, intrusions: np.ndarray) -> list[dict[str, Any]]:
    """The commonest first."""
    chance = 10 / len(lens.words)
    columns = np.flatnonzero(intrusions >= max(FIXTURE_SHARE, TIMES_CHANCE * chance)).tolist()
    columns.sort(key=lambda column: -intrusions[column])
    return [{"stage": stage, "word": lens.words[column], "share": float(intrusions[column])} for column in columns]
