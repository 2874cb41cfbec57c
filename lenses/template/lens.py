"""The template lens (Gurnee et al., 2026, arXiv:2607.15495): a direction for each whole word, at each stage.

A 4B model's templates and moments run to gigabytes, so a lens holds functions that give one stage's at a time.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from actcache.lenses.lens import Lens, Measurer
from actcache.lenses.resuming import Checkpoints
from actcache.lenses.template.moments import Moments
from actcache.lenses.template.settings import require_ridge
from actcache.lenses.template.whitening import Templates, whiten
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.options import checks_options
from actcache.runtime.outputs import Draft
from actcache.runtime.products import full_precision
from actcache.runtime.progress import progress
from actcache.runtime.ranks import Ranks
from actcache.runtime.records import Sealed
from actcache.runtime.reports.tables import json_lines
from actcache.runtime.stages import choose_stage
from actcache.runtime.text.spelling import encode_midtext
from actcache.runtime.text.words import word_key
from actcache.store.cache import Cache

NAME = "template lens"
WORDS_FILE = "words.jsonl"
TEMPLATES_FILE = "templates-{}.safetensors"
MOMENTS_FILE = "moments-{}.safetensors"
CONTENTS = "This holds each word's mean state, and the names of the groups that it was fitted on."
# The templates of the stages that were used last stay in memory, up to this size.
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
        return cls(word=word, passages=passages, tokens=len(ids), first_token=ids[0], ceiling=ceiling)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TemplateLens(Lens):
    """A lens whose scores are for whole `words`, however many tokens each is. `fit_template` and `load` make one.

    Example:
        >>> lens = actcache.lenses.load("runs/words-lens")
        >>> lens.top(cache.states(25)[-1], stage=25, k=5).tokens
    """

    PUBLIC = (*Lens.PUBLIC, "words", "ceiling_words", "templates", "moments", "table", "with_ridge", "from_moments")

    kind = "template"
    strength_name = "cosine"
    name: str = NAME
    entries: list[Word]
    """The words and ceiling phrases, in the order of the rows of the moments and the templates."""
    fitted_stages: list[int]
    moments_at: Callable[[int], Moments]
    templates_at: Callable[[int], Templates]
    """These two read or compute a stage's tensors each time that they are called."""
    folders: tuple[Folder, ...] = ()
    """Those that the two functions read from."""

    @classmethod
    @checks_options
    def from_moments(
        cls, moments: Mapping[int, Moments], words: Sequence[str], like: Cache, ridge: float | str = "ledoit-wolf"
    ) -> "TemplateLens":
        """A lens from moments that you accumulated yourself. It does not know its passages, so evaluate it on others.

        Args:
            moments: For each stage, its `Moments`. A negative stage counts back from the final one, which is -1.
            words: In the order of the numbers that `Moments.add` was given.
            like: Any cache of the model, for its identity and its tokenizer.
            ridge: A number in units of the mean variance, "ledoit-wolf" or "oas".

        Example:
            >>> lens = TemplateLens.from_moments({20: moments}, ["cat", "dog"], like=cache)
        """
        require_ridge(ridge)
        model = like.header.model
        every_stage = range(model.layers + 1)
        by_stage = {choose_stage(stage, every_stage, model.name, model.layers): moments[stage] for stage in moments}
        keys = [word_key(word) for word in words]
        for stage, part in by_stage.items():
            as_expected = torch.isclose(part.counts * part.weights, torch.ones_like(part.counts))
            if len(set(keys)) != len(part.counts) or not as_expected.all():
                raise ActcacheError(f"the moments of stage {stage} have not had the words and the counts they expect")
        counts = by_stage[min(by_stage)].counts.long().tolist()
        entries = [
            Word.of(key, spelling, count, like.tokenizer)
            for key, spelling, count in zip(keys, words, counts, strict=True)
        ]
        return cls(
            model=model,
            entries=entries,
            fitted_stages=sorted(by_stage),
            moments_at=by_stage.__getitem__,
            templates_at=lambda stage: whiten(by_stage[stage], ridge),
        )

    @property
    def stages(self) -> list[int]:
        """Those that it has templates for, in order."""
        return list(self.fitted_stages)

    @cached_property
    def words(self) -> list[str]:
        """The word of each column of scores."""
        return [entry.word for entry in self.entries if not entry.ceiling]

    @cached_property
    def ceiling_words(self) -> list[str]:
        """The phrases that have templates, but change no other word's and are scored only on request."""
        return [entry.word for entry in self.entries if entry.ceiling]

    @checks_options
    @full_precision()
    def __call__(
        self, h: Float[Tensor, "... d"], stage: int, *, raw: bool = False, ceiling: bool = False
    ) -> Float[Tensor, "... words"]:
        """The cosine of each centred state with each word's template.

        Args:
            h: States, with any leading axes.
            stage: The stage that they are of. A negative one counts back from the final stage, which is -1.
            raw: Give the state's own projection on each template instead.
            ceiling: Add columns for `ceiling_words`, after those for `words`.

        Example:
            >>> lens(h, stage=25)[:, lens.words.index("fortran")]
        """
        self._require_width(h)
        templates = self.templates(stage)
        scores = h.float() @ templates.vectors.to(h.device).T if raw else templates.cosines(h)
        if not self.ceiling_words:
            return scores
        shown = self.entry_of_column if ceiling else self.entry_of_column[: len(self.words)]
        return scores[..., shown]

    @checks_options
    def direction(self, word: str | int, stage: int) -> Float[Tensor, "d"]:
        """A word's template, as a unit vector.

        Args:
            word: A word or a ceiling phrase; or its column of scores, as in the `ids` of `top`. That is no token's id.
            stage: One of `stages`. A negative one counts back from the final stage, which is -1.

        Example:
            >>> fortran = lens.direction("Fortran", stage=25)
        """
        key = word_key(word) if isinstance(word, str) else self.spell(word)
        for number, entry in enumerate(self.entries):
            if entry.word == key:
                return functional.normalize(self.templates(stage).vectors[number], dim=0, eps=1e-30)
        raise ActcacheError(f"this lens has no template for {word!r}; add one with `actcache fit template --from`")

    @checks_options
    def templates(self, stage: int) -> Templates:
        """A stage's `vectors`, with a row for each row of `table`; its `mean` state; and its `ridge`.

        Args:
            stage: One of `stages`. A negative one counts back from the final stage, which is -1.

        Example:
            >>> lens.templates(25).ridge
        """
        return self._recent_templates(self.choose_stage(stage))

    @checks_options
    def moments(self, stage: int) -> Moments:
        """The sums that a stage's templates are solved from.

        Args:
            stage: One of `stages`. A negative one counts back from the final stage, which is -1.

        Example:
            >>> unwhitened = lens.moments(25).differences
        """
        return self.moments_at(self.choose_stage(stage))

    @checks_options
    def table(self, stage: int) -> pa.Table:
        """A row per word, with its count of passages and of tokens, and the norm of its template.

        Args:
            stage: The one whose norms to give. A negative one counts back from the final stage, which is -1.

        Example:
            >>> lens.table(25).sort_by("norm")
        """
        table = pa.Table.from_pylist([entry._asdict() for entry in self.entries])
        norms = self.templates(stage).vectors.norm(dim=1)
        return table.append_column("norm", pa.array(norms.numpy()))

    @checks_options
    def with_ridge(self, ridge: float | str) -> "TemplateLens":
        """The lens of the same moments under another ridge.

        Args:
            ridge: A number in units of the mean variance, "ledoit-wolf" or "oas".

        Example:
            >>> lens.with_ridge(0.3).save("runs/other-ridge")
        """
        require_ridge(ridge)
        return replace(
            self, templates_at=lambda stage: whiten(self.moments_at(stage), ridge), fit=self.fit | {"ridge": ridge}
        )

    @checks_options
    def save(self, location: Location, *, overwrite: bool = False) -> None:
        output = claim_lens(location, file_names(self.stages), overwrite, self.folders)
        self.publish(output.draft(), Ranks())

    # The rest is for actcache's own fits, evaluations and viewer.

    @classmethod
    def read(cls, sealed: Sealed) -> "TemplateLens":
        return cls(
            **read_description(sealed),
            entries=[Word(**json.loads(line)) for line in sealed.read(WORDS_FILE).splitlines()],
            fitted_stages=sealed.fields["stages"],
            moments_at=lambda stage: Moments.from_bytes(sealed.read(MOMENTS_FILE.format(stage))),
            templates_at=lambda stage: Templates.from_bytes(sealed.read(TEMPLATES_FILE.format(stage))),
            folders=(sealed.folder,),
        )

    @torch.no_grad()
    @full_precision()
    def publish(self, draft: Draft, ranks: Ranks) -> None:
        """Each rank works out and writes a share of the stages, less those that the draft has already."""
        checkpoints = Checkpoints(draft, ranks, _stage_files)
        left = checkpoints.stages_left(self.stages)
        with progress("fit", len(left), "stages", ranks) as advance:
            for stage in left:
                checkpoints.write(stage, self._stage_contents(stage))
                advance(1)
        if ranks.is_first:
            draft.write(WORDS_FILE, json_lines(entry._asdict() for entry in self.entries))
        publish_lens(self, draft, file_names(self.stages), CONTENTS, ranks)

    @property
    def column_count(self) -> int:
        return len(self.words)

    def spell_all(self, columns: list[int]) -> list[str]:
        return [self.entries[self.entry_of_column[column]].word for column in columns]

    @checks_options
    def columns_of(self, word: str) -> list[int]:
        key = word_key(word)
        return [self.words.index(key)] if key in self.words else []

    def measurer(self, final: Tensor | None) -> Measurer:
        return lambda scores: {"cosine": scores.amax(-1)}

    @cached_property
    def entry_of_column(self) -> list[int]:
        """For each column of scores, its place in `entries`. The ceiling phrases come last."""
        return sorted(range(len(self.entries)), key=lambda number: self.entries[number].ceiling)

    @property
    def _known_columns(self) -> int:
        return len(self.entries)

    @cached_property
    def _recent_templates(self) -> Callable[[int], Templates]:
        stage_bytes = 4 * self.model.width * len(self.entries)
        return lru_cache(max(1, TEMPLATE_BYTES // stage_bytes))(self.templates_at)

    def _stage_contents(self, stage: int) -> Iterator[bytes]:
        """In the order of `_stage_files`, and one at a time, since each may be hundreds of megabytes."""
        yield self.templates_at(stage).to_bytes()
        yield self.moments_at(stage).to_bytes()


def file_names(stages: list[int]) -> list[str]:
    return [WORDS_FILE, *(name for stage in stages for name in _stage_files(stage))]


def _stage_files(stage: int) -> list[str]:
    return [TEMPLATES_FILE.format(stage), MOMENTS_FILE.format(stage)]
