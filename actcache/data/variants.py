"""Multiple-choice variants: each question with its answer at every position, under every alphabet of labels.

The fields and the default wording are those of CLEVR-MCQ-4 (VLM-MCQA, github.com/DivyG007/vlm-mcqa).
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from actcache.data.copies import ImageCopier
from actcache.data.fields import GROUPS, IDS, IMAGES, as_json
from actcache.data.items import ITEM_FIELDS, Item, read_items
from actcache.data.sources import Data, open_source
from actcache.data.wordings import (
    ALPHABETS,
    ANSWER_READINGS,
    DEFAULT_ALPHABETS,
    DEFAULT_WORDING,
    choose_alphabets,
    choose_wording,
)
from actcache.runtime.errors import ActcacheError, blaming, require_choice
from actcache.runtime.folders import Location
from actcache.runtime.options import Names, checks_options
from actcache.runtime.outputs import OutputFile
from actcache.runtime.progress import notify, progress

NOTICES = {
    "open": "left out, since they have no options",
    "unhinted": "asked without their hints, since the wording has no {hint}",
    "fixed": "asked once, as published, since their options repeat or refer to each other",
}


@checks_options
def make_variants(
    items: Data,
    out: Location,
    *,
    wording: str = DEFAULT_WORDING,
    alphabets: Names = DEFAULT_ALPHABETS,
    as_published: bool = False,
    answer: str = "auto",
    columns: Mapping[str, str] | None = None,
    subset: str | None = None,
    split: str | None = None,
    image_root: Location | None = None,
    fetch_urls: bool = False,
    overwrite: bool = False,
) -> int:
    """Write each question with its answer at every position, under each alphabet, and return how many that makes.

    Args:
        items: A file, a folder, a dataset or records, each with a `question`, 2 to 9 `options` and the `answer`; or
            as MMBench, MMMU, ScienceQA or A-OKVQA have those.
        out: The JSONL file to write. Embedded images go into a folder beside it.
        wording: "clevr-mcq", "smolvlm" or "paligemma"; or a text of your own with {question} and {options}, and
            perhaps {hint} and {label}.
        alphabets: Any of "letters", "numbers", "rare_letters" and "punctuation", or labels of your own, as in "WXYZ".
        as_published: Write one variant of each item, with its options in their own order, under the first alphabet.
        answer: Whether `answer` is an option's "text", its "index" from 0 or its "letter". "auto" takes the reading
            that fits every item, and refuses if several do and they differ.
        columns: The column of each field that has another name, as in `{"options": "candidates"}`.
        subset: A Hugging Face dataset's configuration.
        split: A Hugging Face dataset's split.
        image_root: The folder or zip that image paths are relative to. By default the data file's own folder.
        fetch_urls: Download the images that are given by URL.
        overwrite: Replace variants that actcache wrote there.

    Example:
        >>> actcache.data.make_variants("items.jsonl", "variants.jsonl")
    """
    text = choose_wording(wording)
    schemes = choose_alphabets(alphabets)
    require_choice("answer", answer, ANSWER_READINGS)
    mapping = dict(columns or {})
    for name in mapping:
        require_choice("the field of --column", name, (*ITEM_FIELDS, *IMAGES, IDS[0], *GROUPS))
    source = open_source(items, [mapping.get("question", "question").strip().lower()], subset=subset, split=split)
    output = OutputFile.claim(out, overwrite=overwrite, inputs=source.files)
    copier = ImageCopier(output, image_root, fetch_urls)
    counts = Counter[str]()

    def lines() -> Iterator[bytes]:
        remedy = "pass --answer text, --answer index or --answer letter"
        with progress("variants", None, "items") as advance:
            for record, item in read_items(source.records, mapping, answer, remedy, lambda _: True):
                with blaming(record.place):
                    record.read()
                    assert item
                    class_names = {name: each for name, each in record.class_names.items() if name != "answer_name"}
                    if item.options:
                        item = item._replace(columns=as_json(copier.rebased(item.columns, record.base) | class_names))
                    variants = list(_variants(item, text, schemes, as_published))
                counts.update(items=1, variants=len(variants), open=not item.options)
                counts.update(
                    unhinted=bool(item.hint) and "{hint}" not in text, seen=any(map(item.columns.get, IMAGES))
                )
                counts.update(fixed=item.keeps_its_order and not as_published)
                yield "".join(json.dumps(variant) + "\n" for variant in variants).encode()
                advance(1)
        if any(map(mapping.get, IMAGES)) and not counts["seen"]:
            raise ActcacheError(f"no item of {source.name} has an image in the column that --column names")
        if not counts["variants"]:
            raise ActcacheError(f"{source.name} has no item with options" if counts else f"{source.name} is empty")

    output.write_pieces(lines())
    for kind, notice in NOTICES.items():
        if counts[kind]:
            notify(f"{counts[kind]:,} of {counts['items']:,} items are {notice}")
    return counts["variants"]


def _variants(item: Item, wording: str, schemes: dict[str, str], as_published: bool) -> Iterator[dict[str, Any]]:
    if not item.options:
        return
    if item.correct is None:
        raise ActcacheError("an item needs an `answer`; name it with --column, or choose a split that has answers")
    positions = [item.correct] if as_published or item.keeps_its_order else range(len(item.options))
    if item.keeps_its_order:
        schemes = {"letters": ALPHABETS["letters"]}
    for scheme, labels in list(schemes.items())[: 1 if as_published else None]:
        if len(labels) < len(item.options):
            raise ActcacheError(
                f"it has {len(item.options)} options, and the alphabet {scheme} has {len(labels)} labels"
            )
        for position in positions:
            yield item.variant(wording, scheme, labels, position)
