"""Multiple-choice items, as benchmarks publish them: a question, its options and the answer, with no prompt yet."""

import re
import string
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from actcache.data.answers import Readings, settle_answers
from actcache.data.chats import is_given
from actcache.data.fields import CHATS, CONTENT, GROUPS, IDS, IMAGES, as_list, is_missing, name_fields, read_index
from actcache.data.marks import NUMBERED_MARK, numbered_images, prompt_parts
from actcache.data.sources import Record
from actcache.data.wordings import ALPHABETS, DEFAULT_WORDING, WORDINGS, put_question
from actcache.runtime.errors import ActcacheError, RowError
from actcache.runtime.progress import notify

MAX_OPTIONS = len(ALPHABETS["letters"])
ITEM_FIELDS = ("question", "options", "answer", "hint", "item_id")
NOT_A_NUMBER = "nan"
# MMMU's test split has this for every answer.
WITHHELD = "?"
REFERS_TO_OTHERS = re.compile(
    r"""(?i: \b(all|none|neither|both|either|any|each) \ (of\ )? (the\ )? (other\ )?
        (above|below|these|them|options|choices|answers)\b
      | \bthe\ above\b
      | ^(both|neither|either)(\ one)?\W*$
      | ^(all|both|neither|none)\ (are|is)\ (correct|right|true|wrong|false)
      | ^(both\ )? [1-9]\ and\ [1-9]\W*$ )
    | ^[A-I](,\ ?[A-I])+$
    | (?i: \b(option|choice|answer|both|neither|either|only|same\ as)s? ) \ \(?[A-I]\b
    | (?<![\w.]) \(?[A-I]\)? ,?\ (?i: and|or|nor|& )\ \(?[A-I]\b
    | (?i: ^(both\ |neither\ )? \(?[a-i]\)? (,\ [a-i])* ,?\ (and|or|nor|&)\ \(?[a-i]\)? \W*$ )
    | 以上""",
    re.VERBOSE,
)


class CountsFromOne(ActcacheError):
    """An answer is the number of its options, as the last one's would be if they counted from 1."""


class Layout(NamedTuple):
    """The columns in which one family of benchmarks keeps an item."""

    options: str
    answer: str
    reading: str
    """How its answers are written, if the column's name says so."""
    id: str | None = None


# An item has the first of these whose two columns it has. VLMEvalKit has the columns A, B, C and so on.
LAYOUTS = (
    Layout("options", "answer", "auto"),  # actcache's own; MMMU
    Layout("choices", "correct_choice_idx", "index", id="question_id"),  # A-OKVQA
    Layout("choices", "answer", "auto"),  # ScienceQA
    Layout("a", "answer", "auto", id="index"),  # VLMEvalKit
)
# A table's header is known by one of these.
ITEM_COLUMNS = ("choices", "answer")


class Item(NamedTuple):
    """One question, before its options are labelled."""

    name: str
    question: str
    hint: str
    options: list[str]
    """Empty for an open question."""
    columns: dict[str, Any]
    """The record's others, with its images."""
    readings: Readings | None
    """None if it has no options or no answer."""
    correct: int | None = None

    @property
    def keeps_its_order(self) -> bool:
        """Whether moving or relabelling the options would change what they mean, or which one is right."""
        return len(set(self.options)) < len(self.options) or any(map(REFERS_TO_OTHERS.search, self.options))

    def variant(self, wording: str, scheme: str, labels: Sequence[str], position: int | None) -> dict[str, Any]:
        """A record that asks it, with the options rotated to put the answer at `position`."""
        count = len(self.options)
        turn = 0 if position is None or self.correct is None else self.correct - position
        shown = [self.options[(place + turn) % count] for place in range(count)]
        fields = {"variant_id": f"{self.name}|{scheme}|p{position}", "item_id": self.name}
        if position is None:
            fields["variant_id"] = self.name
        if not count:
            return self.columns | fields | {"prompt": "\n".join(filter(None, [self.hint, self.question]))}
        record = (
            self.columns | fields | {"prompt": put_question(wording, self.question, self.hint, labels[:count], shown)}
        )
        record |= {"label_scheme": scheme, "labels": list(labels[:count]), "option_contents": shown}
        if position is None:
            return record
        return record | {
            "semantic_answer": shown[position],
            "correct_index": position,
            "correct_symbol": labels[position],
        }


def read_items(
    records: Iterable[Record], columns: Mapping[str, str], reading: str, remedy: str, wanted: Callable[[Any], bool]
) -> Iterator[tuple[Record, Item | None]]:
    """Each record, with its item if it is `wanted`. A record that is a bad item comes back as its error.

    `reading` is how answers are written, and `remedy` says how to choose that.
    """

    def parsed() -> Iterator[tuple[tuple[Record, Item | None], Readings | None]]:
        for number, record in enumerate(records):
            try:
                item = _parse(record, number, columns, reading) if wanted(record.value) else None
            except ActcacheError as error:
                record = record._replace(value=error)
                item = None
            yield (record, item), item.readings if item else None

    indices: set[int | None] = set()
    past_the_end = None
    for (record, item), correct in settle_answers(parsed(), remedy):
        if isinstance(record.value, CountsFromOne):
            past_the_end = record.place
        if item and item.readings and item.readings.fitting.keys() == {"as_index"} and reading == "auto":
            indices.add(correct)
        elif correct == 0:
            indices.add(0)
        yield record, item._replace(correct=correct) if item else None
    if indices and 0 not in indices:
        if past_the_end:  # Skipping that row would leave all the others one off.
            raise RowError(past_the_end, "the answers seem to count from 1; make them count from 0, or write letters")
        notify("reading the answers as indices from 0, though none of them is 0")


def is_item(value: Any) -> bool:
    """Whether a record has a question with options, and nothing else to trace."""
    if not isinstance(value, Mapping):
        return False
    fields = {str(name).strip().lower(): each for name, each in value.items()}
    has_options = any(layout.options in fields for layout in LAYOUTS)
    has_content = any(is_given(fields.get(name)) for name in (*CONTENT, *CHATS))
    return isinstance(fields.get("question"), str) and has_options and not has_content


def with_prompts(records: Iterable[Record], columns: Mapping[str, str]) -> Iterator[Record]:
    """The records, with each item asked as it was published: under letters, in the default wording."""
    if not columns.keys().isdisjoint(CONTENT):
        yield from records
        return
    remedy = "run `actcache data variants --as-published --answer ...` first"
    for record, item in read_items(records, {}, "auto", remedy, is_item):
        if item:
            fields = item.variant(WORDINGS[DEFAULT_WORDING], "letters", ALPHABETS["letters"], item.correct)
            record = record.with_fields(fields)
        yield record


def _parse(record: Record, number: int, mapping: Mapping[str, str], reading: str) -> Item:
    fields = name_fields(record.read(), {name: column for name, column in mapping.items() if column or name in IMAGES})
    spellings = {name.strip().lower(): name for name in fields}
    for name in ITEM_FIELDS:
        if name in spellings and name not in fields:
            fields[name] = fields.pop(spellings[name])
            spellings[name] = name

    def take(name: str | None) -> Any:
        return fields.pop(spellings[name], None) if name in spellings else None

    having = [layout for layout in LAYOUTS if layout.options in spellings]
    having = [layout for layout in having if layout.answer == "answer" or "answer" not in mapping]
    layout = next((layout for layout in having if layout.answer in spellings), having[0] if having else None)
    question = fields.get("question")
    if layout is None or not isinstance(question, str):
        raise ActcacheError("an item needs a `question`, a list of `options` and an `answer`; name them with --column")
    letters = list(takewhile(spellings.__contains__, string.ascii_lowercase)) if layout.options == "a" else []
    options = _options(list(map(take, letters)) if letters else as_list(take(layout.options)), lettered=bool(letters))
    if len(options) == 1 or len(options) > MAX_OPTIONS:
        raise ActcacheError(f"an item needs 2 to {MAX_OPTIONS} options, and this one has {len(options)}")
    readings = None
    if options and (answer := take(layout.answer)) not in (None, WITHHELD):
        readings = _read_answer(record, answer, options, layout.reading if reading == "auto" else reading)
    names = [take("item_id"), take("id"), fields.get(spellings.get(layout.id or "", ""))]
    name = next((str(name) for name in names if name is not None), str(number))
    if "correct_choice_idx" in spellings and "image_id" in fields and fields.keys().isdisjoint(IMAGES):
        fields["image"] = f"{fields['image_id']:0>12}.jpg"  # A-OKVQA's own files number COCO's images.
    fields = {f"original_{name}" if name in (*CONTENT, *IDS) else name: value for name, value in fields.items()}
    images = [image for field in IMAGES for image in as_list(fields.get(field))]
    if images and NUMBERED_MARK.search(" ".join([question, *options])):  # MMMU, as VLMEvalKit has it.
        fields = {name: value for name, value in fields.items() if name not in IMAGES}
        fields |= {f"image_{place}": image for place, image in enumerate(images, 1)}
    elif images:  # A wording would take a mark off its own line.
        fields["question"] = question = "".join(filter(None, prompt_parts(question, len(images))))
    elif not numbered_images(fields) and all(fields.get(field) in (None, "") for field in GROUPS):
        fields["group"] = name
    hint = "" if mapping.get("hint") == "" else str(fields.get("hint") or "").strip()
    return Item(name, question, "" if hint == NOT_A_NUMBER else hint, options, fields, readings)


def _options(values: list[Any], lettered: bool) -> list[str]:
    """An item with fewer options than others ends in empty ones. In lettered columns, pandas may have spelt those."""

    def is_empty(value: Any) -> bool:
        return is_missing(value) or not str(value).strip() or (lettered and value == NOT_A_NUMBER)

    given = list(takewhile(lambda value: not is_empty(value), values))
    if not all(map(is_empty, values[len(given) :])):
        raise ActcacheError(f"its option {string.ascii_uppercase[len(given) % 26]} is empty, and a later one is not")
    if any(isinstance(value, Mapping | list | tuple) for value in given):
        raise ActcacheError("each of its options must be a text or a number")
    options = list(map(str, given))
    labelled = [
        re.fullmatch(rf"\(?{letter}[.):]\s+(.+)", option, re.DOTALL)
        for letter, option in zip(string.ascii_uppercase, options, strict=False)
    ]
    return [match[1] for match in labelled if match] if all(labelled) else options


def _read_answer(record: Record, answer: Any, options: list[str], reading: str) -> Readings:
    text = str(answer)
    letter = re.fullmatch(r"\(?([A-Za-z])[.)]?", text.strip())
    place = string.ascii_uppercase.index(letter[1].upper()) if letter else MAX_OPTIONS
    found = {
        "text": options.index(text) if options.count(text) == 1 else None,
        "index": read_index(answer, len(options)),
        "letter": place if place < len(options) else None,
    }
    as_text, as_index, as_letter = (option if reading in ("auto", kind) else None for kind, option in found.items())
    usually_text = not text.isupper() if letter else isinstance(answer, str) and record.form != "table"
    readings = Readings(record.place, answer, as_text, as_index, as_letter, usually_text)
    if not readings.fitting:
        kind = CountsFromOne if read_index(answer, len(options) + 1) else ActcacheError
        raise kind(f"the answer {answer!r:.60} is neither the text of one option, its index from 0 nor its letter")
    return readings
