"""The template lens (Gurnee et al., 2026, arXiv:2607.15495): a direction for each whole word, at each stage.

A 4B model's templates and moments run to gigabytes, so a lens holds functions that give one stage's at a time.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import pyarrow as pa
import torch
from jaxtyping import Float
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

from actcache.lenses.files import claim_lens, publish_lens, read_description
from actcache.lenses.lens import Lens
from actcache.lenses.template.moments import Moments
from actcache.lenses.template.settings import require_ridge
from actcache.lenses.template.whitening import Templates, whiten
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.outputs import Draft
from actcache.runtime.products import full_precision
from actcache.runtime.progress import progress
from actcache.runtime.ranks import Ranks
from actcache.runtime.records import Sealed
from actcache.runtime.reports.tables import json_lines
from actcache.runtime.text.spelling import encode_midtext
from actcache.runtime.text.words import word_key
from actcache.store.cache import Cache

NAME = "template lens"
WORDS_FILE = "words.jsonl"
CONTENTS = "This holds each word's mean state, and the names of the groups that it was fitted on."
TEMPLATE_BYTES = 1 << 30


class Word(NamedTuple):
    word: str
    passages: int
    tokens: int
    """How many it is, as usually spelt and with a space before it."""
    first_token: int
    ceiling: bool = False

    @classmethod
    def of(cls, word: str, spelling: str, passages: int, tokenizer: Tokenizer, ceiling: bool = False) -> "Word":
        ids = encode_midtext(tokenizer, f" {spelling}")
        return cls(word, passages, len(ids), ids[0], ceiling)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TemplateLens(Lens):
    kind = "template"
    name: str = NAME
    entries: list[Word]
    """A row of the moments and the templates for each."""
    fitted_stages: list[int]
    moments: Callable[[int], Moments]
    solve: Callable[[int], Templates]
    folders: tuple[Folder, ...] = ()
    """Those that the two functions read from."""

    @classmethod
    def from_moments(
        cls, moments: Mapping[int, Moments], words: Sequence[str], like: Cache, ridge: float | str = "ledoit-wolf"
    ) -> "TemplateLens":
        """From each stage's moments, accumulated by hand. `like` is any cache of the model.

        The lens does not know its passages, so evaluate it on others.
        """
        require_ridge(ridge)
        keys = [word_key(word) for word in words]
        for stage, part in moments.items():
            expected = torch.isclose(part.counts * part.weights, torch.ones_like(part.counts))
            if len(set(keys)) != len(part.counts) or not expected.all():
                raise ActcacheError(f"the moments of stage {stage} have not had the words and the counts they expect")
        counts = next(iter(moments.values())).counts.long().tolist()
        entries = [Word.of(*row, like.tokenizer) for row in zip(keys, words, counts, strict=True)]
        return cls(
            model=like.header.model,
            entries=entries,
            fitted_stages=sorted(moments),
            moments=moments.__getitem__,
            solve=lambda stage: whiten(moments[stage], ridge),
        )

    @classmethod
    def read(cls, sealed: Sealed) -> "TemplateLens":
        return cls(
            **read_description(sealed),
            entries=[Word(**json.loads(line)) for line in sealed.read(WORDS_FILE).splitlines()],
            fitted_stages=sealed.fields["stages"],
            moments=lambda stage: Moments.from_bytes(sealed.read(f"moments-{stage}.safetensors")),
            solve=lambda stage: Templates.from_bytes(sealed.read(f"templates-{stage}.safetensors")),
            folders=(sealed.folder,),
        )

    def save(self, location: Location, *, overwrite: bool = False) -> None:
        self.publish(claim_lens(location, file_names(self.stages), overwrite, self.folders).draft(), Ranks())

    @torch.no_grad()
    @full_precision()
    def publish(self, draft: Draft, ranks: Ranks) -> None:
        """Each rank works out and writes a share of the stages, less those that the draft has already."""
        left = [stage for stage in ranks.share(self.stages) if not draft.has(f"moments-{stage}.safetensors")]
        with progress("fit", len(left), "stages", ranks) as advance:
            for stage in left:
                draft.write(f"templates-{stage}.safetensors", self.solve(stage).to_bytes())
                draft.write(f"moments-{stage}.safetensors", self.moments(stage).to_bytes())
                advance(1)
        if ranks.is_first:
            draft.write(WORDS_FILE, json_lines(entry._asdict() for entry in self.entries))
        publish_lens(self, draft, file_names(self.stages), CONTENTS, ranks)

    @property
    def stages(self) -> list[int]:
        return list(self.fitted_stages)

    @cached_property
    def words(self) -> list[str]:
        """The word of each column of scores."""
        return [entry.word for entry in self.entries if not entry.ceiling]

    @cached_property
    def ceiling_words(self) -> list[str]:
        return [entry.word for entry in self.entries if entry.ceiling]

    @full_precision()
    def __call__(
        self, h: Float[Tensor, "... d"], stage: int, *, raw: bool = False, ceiling: bool = False
    ) -> Float[Tensor, "... words"]:
        """The cosine of the centred state with each template, or with `raw` the state's own projection on it.

        With `ceiling`, columns for `ceiling_words` follow those for `words`.
        """
        self._require_width(h)
        templates = self.templates(stage)
        scores = h.float() @ templates.vectors.to(h.device).T if raw else templates.cosines(h)
        return scores if not self.ceiling_words else scores[..., self.rows[: None if ceiling else len(self.words)]]

    def templates(self, stage: int) -> Templates:
        """The vectors, the mean state and the ridge."""
        return self._recent(self.choose_stage(stage))

    def direction(self, word: str | int, stage: int) -> Float[Tensor, "d"]:
        """The template of a word, or of a column of scores, as a unit vector."""
        if not isinstance(word, str):
            if not 0 <= int(word) < len(self.entries):
                raise ActcacheError(f"column {int(word)} does not exist: this lens has 0 to {len(self.entries) - 1}")
            word = self.spell(word)
        key = word_key(word)
        row = next((at for at, entry in enumerate(self.entries) if entry.word == key), None)
        if row is None:
            raise ActcacheError(f"this lens has no template for {word!r}; add one with `actcache fit template --from`")
        return functional.normalize(self.templates(stage).vectors[row], dim=0, eps=1e-30)

    @property
    def column_count(self) -> int:
        return len(self.words)

    def spell_all(self, columns: list[int]) -> list[str]:
        return [self.entries[self.rows[column]].word for column in columns]

    def columns_of(self, word: str) -> list[int]:
        return [self.words.index(word_key(word))] if word_key(word) in self.words else []

    def measurer(self, final: Tensor | None) -> Callable[[Tensor], dict[str, Tensor]]:
        return lambda scores: {"cosine": scores.amax(-1)}

    def table(self, stage: int) -> pa.Table:
        """A row per word, with its count of passages and of tokens, and the norm of its template."""
        table = pa.Table.from_pylist([entry._asdict() for entry in self.entries])
        return table.append_column("norm", pa.array(self.templates(stage).vectors.norm(dim=1).numpy()))

    def with_ridge(self, ridge: float | str) -> "TemplateLens":
        """The lens of the same moments under another ridge: a number, "ledoit-wolf" or "oas"."""
        require_ridge(ridge)
        return replace(self, solve=lambda stage: whiten(self.moments(stage), ridge), fit=self.fit | {"ridge": ridge})

    @cached_property
    def rows(self) -> list[int]:
        """For each column of scores, its place in `entries`."""
        return sorted(range(len(self.entries)), key=lambda at: self.entries[at].ceiling)

    @cached_property
    def _recent(self) -> Callable[[int], Templates]:
        return lru_cache(max(1, TEMPLATE_BYTES // (4 * self.model.width * len(self.entries))))(self.solve)


def file_names(stages: list[int]) -> list[str]:
    return [WORDS_FILE, *(f"{name}-{stage}.safetensors" for stage in stages for name in ("templates", "moments"))]
