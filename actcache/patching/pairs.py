"""Read pairs: a recipient, whose run is patched; a donor, whose values it gets; and the answer of each."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from actcache.data.examples import Example
from actcache.data.fields import as_list, list_fields, lowered, read_index
from actcache.data.images import ImageFinder
from actcache.data.listed import list_examples
from actcache.data.sources import Record, Source, open_source
from actcache.patching.settings import Pairs
from actcache.runtime.errors import ActcacheError, blaming
from actcache.runtime.hashes import digest_json
from actcache.stats.splits import Origins

MEMBERS = ("recipient", "donor")
# VLM-MCQA's `contrasts.jsonl` names its members, which stand in this file beside it.
VARIANTS_FILE = "variants.jsonl"
CONTRAST_FIELDS = {"id": "contrast_id", "group": "pair_id", "contrast": "contrast_type", "split": "split"}


@dataclass(frozen=True)
class Pair:
    id: str
    place: str
    """Where it stands, for messages."""
    recipient: Example
    donor: Example
    answers: tuple[str, ...] | tuple[int, ...]
    """The recipient's and the donor's, as texts or as token ids. Empty if they are not given."""
    group: str
    split: str | None = None
    directed: bool = False
    """Whether its file lists each direction that it means."""

    @property
    def key(self) -> str:
        """Equal for pairs that would give the same cells."""
        return digest_json([content_key(self.recipient), content_key(self.donor), self.answers])

    def reversed(self) -> "Pair":
        name = f"{self.id} reversed"
        return replace(self, id=name, recipient=self.donor, donor=self.recipient, answers=self.answers[::-1])


def content_key(example: Example) -> str:
    """Equal for examples that the model, and the search for their groups of tokens, cannot tell apart."""
    named = [column(example, name) for name in ("question", "spans", "regions")]
    return digest_json([example.turns, example.raw, example.image_key, example.choices, example.reply_ids, named])


def column(example: Example, name: str) -> Any:
    """In any letter case."""
    return next((value for key, value in example.columns.items() if key.strip().lower() == name), None)


def origins_of(pairs: list[Pair]) -> Origins:
    """A pair is about all that either of its members is about."""
    subjects = [
        [name for member in (pair.recipient, pair.donor) for name in (member.group, *member.subjects)] for pair in pairs
    ]
    return Origins.of([pair.group for pair in pairs], subjects)


def open_pairs(pairs: Pairs) -> Source:
    is_one = isinstance(pairs, Mapping) and not hasattr(pairs, "with_format")
    source = open_source([pairs] if is_one else pairs, ["recipient", "recipient_variant_id"])
    if isinstance(pairs, str | os.PathLike):
        return source._replace(files=[*source.files, Path(pairs).parent / VARIANTS_FILE])
    return source


def read_pairs(source: Source, finder: ImageFinder, sees_images: bool, contrast: str | None = None) -> list[Pair]:
    """All the pairs, or those of one `contrast`. Contrasts ask different things, so they are never pooled."""
    rows = list(_rows(source))
    if not rows:
        raise ActcacheError(f"{source.name} has no pairs")
    kinds = list(dict.fromkeys(_contrast_name(fields.get("contrast")) for _, fields in rows))
    if contrast is not None:
        rows = [row for row in rows if _contrast_name(row[1].get("contrast")) == _contrast_name(contrast)]
    if not rows or (contrast is None and len(kinds) > 1):
        raise ActcacheError(f"{source.name} has the contrasts {', '.join(kinds)}; choose one of them with --contrast")
    members = [_member(record, fields, name) for record, fields in rows for name in MEMBERS]
    examples = list_examples(members, finder, sees_images)
    pairs = []
    for number, (record, fields) in enumerate(rows):
        recipient, donor = examples[2 * number : 2 * number + 2]
        with blaming(record.place):
            answers = _read_answers(fields)
        pairs.append(
            Pair(
                id=str(fields.get("id", number)),
                place=record.place,
                recipient=recipient,
                donor=donor,
                answers=answers,
                group=str(fields.get("group", min(recipient.group, donor.group))),
                split=fields.get("split"),
                directed=isinstance(fields["recipient"], Record),
            )
        )
    return pairs


def _rows(source: Source) -> Iterator[tuple[Record, dict[str, Any]]]:
    variants: dict[str, Record] = {}
    for record in source.records:
        with blaming(record.place):
            fields = {name: value for name, value in lowered(record.read()).items() if not _is_blank(value)}
            if "recipient_variant_id" in fields:
                variants = variants or _read_variants(record.base / VARIANTS_FILE)
                fields = _from_contrast(fields, variants)
            if not fields.keys() >= set(MEMBERS):
                raise ActcacheError(f"a pair needs a `recipient` and a `donor`, and this has {list_fields(fields)}")
            for name in fields.keys() & {"image", "images", "prefill", "spans", "regions"}:
                remedy = "pass it as --prefill" if name == "prefill" else "put it into the recipient and the donor"
                raise ActcacheError(f"a pair's own `{name}` would not be used; {remedy}")
        yield record, fields


def _read_variants(path: Path) -> dict[str, Record]:
    records = open_source(path, ["variant_id"]).records
    return {str(lowered(record.read()).get("variant_id")): record for record in records}


def _from_contrast(fields: dict[str, Any], variants: dict[str, Record]) -> dict[str, Any]:
    pair = {ours: fields[theirs] for ours, theirs in CONTRAST_FIELDS.items() if theirs in fields}
    for member in MEMBERS:
        name = str(fields.get(f"{member}_variant_id"))
        if name not in variants:
            raise ActcacheError(f"its {member}, {name!r}, is not in {VARIANTS_FILE}")
        pair[member] = variants[name]
    return pair


def _member(record: Record, fields: dict[str, Any], name: str) -> Record:
    value = fields[name]
    if isinstance(value, Record):
        return value
    return record._replace(place=f"{record.place}, {name}", value={"text": value} if isinstance(value, str) else value)


def _read_answers(fields: dict[str, Any]) -> tuple[str, ...] | tuple[int, ...]:
    given = fields.keys() & {"answers", "answer_ids"}
    if not given:
        return ()
    values = as_list(fields[min(given)])
    if len(given) > 1 or len(values) != 2:
        raise ActcacheError("it needs either two `answers` or two `answer_ids`: the recipient's, then the donor's")
    if "answers" in given:
        if not all(isinstance(value, str) and value for value in values):
            raise ActcacheError("`answers` must be texts; give tokens as `answer_ids`")
        return tuple(values)
    ids = [read_index(value, 10**9) for value in values]
    if None in ids:
        raise ActcacheError("`answer_ids` must be whole numbers from 0; give texts as `answers`")
    return tuple(number for number in ids if number is not None)


def _contrast_name(name: Any) -> str:
    return str(name or "unnamed").strip().lower().replace("_", "-").replace("random-pair", "random")


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())
