"""Pairs of multiple-choice variants for patching, by the contrasts of VLM-MCQA (github.com/DivyG007/vlm-mcqa).

position              the same question and image, with the answer one place further on
content               the same question and label, with another image and so another answer
content-and-position  another image and label; nor is either answer at the other's label
random                an unrelated question and image, with another label
"""

import json
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

from actcache.data.choices import Choices, parse_choices
from actcache.data.copies import ImageCopier
from actcache.data.fields import GROUPS, IMAGES, as_json, as_list, lowered, name_fields
from actcache.data.marks import numbered_images
from actcache.data.sources import Data, Record, open_source
from actcache.data.wordings import CONTRASTS
from actcache.runtime.errors import ActcacheError, blaming, require_choice, require_seed
from actcache.runtime.folders import Location
from actcache.runtime.options import checks_options
from actcache.runtime.outputs import OutputFile
from actcache.runtime.progress import notify


class Variant(NamedTuple):
    fields: dict[str, Any]
    """As they are written."""
    about: dict[str, Any]
    """The same, with names in lower case."""
    choices: Choices

    @property
    def answer(self) -> str | None:
        return self.choices.options[self.choices.correct] if self.choices.options else None

    @property
    def images(self) -> list[str]:
        named = [image for name in IMAGES for image in as_list(self.fields.get(name))]
        return named or list(numbered_images(self.fields).values())

    @property
    def scene(self) -> str:
        names = (self.about.get(name) for name in GROUPS)
        return str(next(filter(None, names), self.images or self.about["item_id"]))


Rotations = list[Variant]
"""One item's variants in one alphabet, in the order of their answers' positions."""
VariantPairs = Iterator[tuple[Variant, Variant]]


@checks_options
def make_pairs(
    variants: Data,
    out: Location,
    *,
    contrast: str = CONTRASTS[0],
    alphabet: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> int:
    """Write pairs of variants for `actcache patch`, which adds each one's reverse, and return how many there are.

    Args:
        variants: A file or records, as `make_variants` writes them.
        out: The JSONL file to write.
        contrast: What the two members differ in. "position": the answer's place and label. "content": the image and
            the answer, under one label. "content-and-position": both. "random": everything.
        alphabet: The `label_scheme` to use. By default the file's first.
        seed: Of the choices that "content-and-position" and "random" make.
        overwrite: Replace pairs that actcache wrote there.

    Example:
        >>> actcache.data.make_pairs("variants.jsonl", "pairs.jsonl", contrast="content")
    """
    contrast = contrast.replace("_", "-")
    require_choice("contrast", contrast, CONTRASTS)
    require_seed(seed)
    source = open_source(variants, ["prompt"])
    output = OutputFile.claim(out, overwrite=overwrite, inputs=source.files)
    items = _read_items(source.records, alphabet, ImageCopier(output))
    pairs = list(PAIRINGS[contrast](items, random.Random(seed)))
    if not pairs:
        raise ActcacheError(f"{source.name} has no pair for the contrast {contrast}, which needs {NEEDS[contrast]}")
    unpaired = len(items) - len({variant.about["item_id"] for pair in pairs for variant in pair})
    if unpaired:
        notify(f"{unpaired:,} of {len(items):,} items are in no pair, since this contrast needs {NEEDS[contrast]}")
    output.write("".join(_line(contrast, *pair) for pair in pairs).encode())
    return len(pairs)


def _read_items(records: Iterator[Record], alphabet: str | None, copier: ImageCopier) -> list[Rotations]:
    schemes: dict[str, dict[str, dict[int, Variant]]] = defaultdict(lambda: defaultdict(dict))
    for record in records:
        with blaming(record.place):
            fields = as_json(copier.rebased(name_fields(record.read(), {}), record.base))
            about = lowered(fields)
            choices = parse_choices(fields)
            if choices is None or about.get("item_id") in (None, ""):
                raise ActcacheError(
                    "a variant needs `labels`, `correct_index` and `item_id`; run `actcache data variants`"
                )
            if about.get("variant_kind") not in (None, "", "position"):  # CLEVR-MCQ-4's controls.
                continue
            rotations = schemes[str(about.get("label_scheme") or "".join(choices.labels))][str(about["item_id"])]
            if choices.correct in rotations:
                raise ActcacheError(
                    f"the item {about['item_id']!r} has an earlier variant with its answer at that place"
                )
            rotations[choices.correct] = Variant(fields, about, choices)
    if alphabet is not None:
        require_choice("alphabet", alphabet, tuple(schemes))
    chosen = schemes[alphabet or next(iter(schemes), "")]
    return [[rotations[place] for place in sorted(rotations)] for rotations in chosen.values()]


def _position_pairs(items: list[Rotations], _: random.Random) -> VariantPairs:
    for rotations in items:
        # With two variants, the second pair would be the first one's reverse.
        for place in range(len(rotations) if len(rotations) > 2 else len(rotations) - 1):
            yield rotations[place], rotations[(place + 1) % len(rotations)]


def _content_pairs(items: list[Rotations], _: random.Random) -> VariantPairs:
    for ours, theirs in _counterfactuals(items):
        for recipient, donor in product(ours, theirs):
            # The answers' own words are compared, by their first tokens.
            opens_alike = str(recipient.answer).split()[:1] == str(donor.answer).split()[:1]
            if recipient.choices.correct == donor.choices.correct and not opens_alike:
                yield recipient, donor


def _content_and_position_pairs(items: list[Rotations], rng: random.Random) -> VariantPairs:
    def apart(recipient: Variant, donor: Variant) -> bool:
        """Whether the recipient's label, the donor's label and the donor's answer are at three places."""
        content = recipient.choices.options.index(str(donor.answer))
        return len({recipient.choices.correct, donor.choices.correct, content}) == 3

    for ours, theirs in _counterfactuals(items):
        for donor in theirs:
            if fitting := [each for each in ours if apart(each, donor) and apart(donor, each)]:
                yield rng.choice(fitting), donor


def _random_pairs(items: list[Rotations], rng: random.Random) -> VariantPairs:
    def unrelated(ours: Variant, theirs: Variant) -> bool:
        twins = ours.about.get("counterfactual_pair_id") or None, theirs.about.get("counterfactual_pair_id")
        return (
            ours.scene != theirs.scene and twins[0] != (twins[1] or "") and ours.choices.labels == theirs.choices.labels
        )

    for ours, theirs in _match(rng.sample(items, len(items)), lambda _: None, unrelated):
        for recipient in ours:
            if others := [each for each in theirs if each.choices.correct != recipient.choices.correct]:
                yield recipient, rng.choice(others)


def _counterfactuals(items: list[Rotations]) -> Iterator[tuple[Rotations, Rotations]]:
    """Items that are marked as a pair; or else any two that ask one question of two images, with two answers."""

    def key(variant: Variant) -> object:
        return variant.about.get("counterfactual_pair_id") or variant.about.get("question") or variant.about["item_id"]

    def fits(ours: Variant, theirs: Variant) -> bool:
        listed = ours.answer in theirs.choices.options and theirs.answer in ours.choices.options
        alike = ours.choices.labels == theirs.choices.labels
        return listed and alike and ours.answer != theirs.answer and ours.images != theirs.images

    return _match(items, key, fits)


def _match(
    items: list[Rotations], key: Callable[[Variant], object], fits: Callable[[Variant, Variant], bool]
) -> Iterator[tuple[Rotations, Rotations]]:
    """Two by two within each key and split, so that no item ties two pairs together."""
    waiting: dict[object, list[Rotations]] = defaultdict(list)
    for item in items:
        others = waiting[key(item[0]), item[0].about.get("split")]
        place = next((place for place, other in enumerate(others) if fits(other[0], item[0])), None)
        if place is None:
            others.append(item)
        else:
            yield others.pop(place), item


def _line(contrast: str, recipient: Variant, donor: Variant) -> str:
    def name(variant: Variant) -> str:
        return str(variant.about.get("variant_id") or f"{variant.about['item_id']}|p{variant.choices.correct}")

    pair = {"id": f"{name(donor)}->{name(recipient)}", "contrast": contrast}
    if split := recipient.about.get("split"):
        pair["split"] = split
    return json.dumps(pair | {"recipient": recipient.fields, "donor": donor.fields}) + "\n"


PAIRINGS = dict(
    zip(CONTRASTS, (_position_pairs, _content_pairs, _content_and_position_pairs, _random_pairs), strict=True)
)
NEEDS = {
    "position": "an item with its answer at two places",
    "content": "two items with one `question`, other images, and answers that begin with other words",
    "content-and-position": "two items with one `question`, other images and answers, and three options or more",
    "random": "two items of other scenes, with the same labels",
}
