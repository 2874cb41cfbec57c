"""The template lens (Gurnee et al., 2026, arXiv:2607.15495): a direction for each whole word, at each stage.

A 4B model's templates and moments run to gigabytes, so a lens holds functions that give one stage's at a time.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import pyarrow as pa
import torch
from jaxtyping import Float
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

from actcache.lenses.files import described, write_lens
from actcache.lenses.lens import Lens
from actcache.lenses.settings import require_ridge
from actcache.lenses.template.moments import Moments
from actcache.lenses.template.whitening import Templates, whiten
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.ranks import Ranks
from actcache.runtime.sealed import Sealed
from actcache.runtime.stages import choose_stages
from actcache.runtime.tables import json_lines
from actcache.runtime.words import word_key
from actcache.store.cache import Cache

NAME = "template lens"
WORDS_FILE = "words.jsonl"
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
        ids = tokenizer.encode(f" {spelling}", add_special_tokens=False).ids
        return cls(word, passages, len(ids), ids[0], ceiling)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TemplateLens(Lens):
    name: str = NAME
    entries: list[Word]
    """A row of the moments and the templates for each."""
    fitted_stages: list[int]
    moments: Callable[[int], Moments]
    solve: Callable[[int], Templates]
    folders: frozenset[str] = field(default_factory=frozenset)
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
            **described(sealed.fields),
            entries=[Word(**json.loads(line)) for line in sealed.read(WORDS_FILE).splitlines()],
            fitted_stages=sealed.fields["stages"],
            moments=lambda stage: Moments.from_bytes(sealed.read(f"moments-{stage}.safetensors")),
            solve=lambda stage: Templates.from_bytes(sealed.read(f"templates-{stage}.safetensors")),
            folders=frozenset([sealed.folder.identity]),
        )

    def save(self, location: Location, *, overwrite: bool = False, ranks: Ranks | None = None) -> None:
        """Given `ranks`, each works out and writes a share of the stages."""

        def files() -> Iterator[tuple[str, bytes]]:
            yield WORDS_FILE, json_lines(entry._asdict() for entry in self.entries)
            for stage in (ranks or Ranks()).share(self.stages):
                yield f"templates-{stage}.safetensors", self.solve(stage).to_bytes()
                yield f"moments-{stage}.safetensors", self.moments(stage).to_bytes()

        if Folder.at(location).identity in self.folders:
            raise ActcacheError(f"this lens is read from {location}, so it cannot replace it; choose another folder")
        write_lens(self, "template", files(), location, overwrite, ranks)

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
        choose_stages([stage], self.stages, "this lens")
        return self._recent(stage)

    def direction(self, word: str, stage: int) -> Float[Tensor, "d"]:
        """The word's template, as a unit vector."""
        row = next((at for at, entry in enumerate(self.entries) if entry.word == word_key(word)), None)
        if row is None:
            raise ActcacheError(f"this lens has no template for {word!r}; add one with `actcache fit template --from`")
        return functional.normalize(self.templates(stage).vectors[row], dim=0, eps=1e-30)

    def spell(self, column: int) -> str:
        return self.entries[self.rows[column]].word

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
