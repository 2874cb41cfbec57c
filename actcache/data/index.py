"""Every example of a dataset, checked once and kept in a temporary SQLite file.

Reading everything before the model loads finds a bad row in seconds, not on the third day. It also lets
examples that share an image be traced together, wherever they stand in the file, in constant memory.
"""

import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Self

from actcache.data.examples import Example, parse_example
from actcache.data.fields import FIELDS, IMAGES
from actcache.data.images import ImageFinder, looks_like_image
from actcache.data.items import with_prompts
from actcache.data.sources import Record, Source
from actcache.runtime.errors import ActcacheError, RowError, StorageError
from actcache.runtime.progress import progress
from actcache.runtime.scratch import no_room, scratch_folder

SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE examples (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, digest TEXT, place TEXT, error TEXT,
    image_key TEXT, size INTEGER, has_choices INTEGER, done INTEGER DEFAULT 0
);
CREATE TABLE contents (number INTEGER PRIMARY KEY, json TEXT);
"""
PENDING = "error IS NULL AND NOT done"
CHARACTERS_PER_IMAGE = 200


class ExampleIndex:
    def __init__(self, name: str, skip_bad: bool) -> None:
        self.name = name
        self.skip_bad = skip_bad
        self.unread_images: list[str] = []
        """Columns that seem to hold images, in a record that has none under actcache's names."""
        self.passages: bool | None = None
        """Whether the records are passages, once there is one."""
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        self._scratch = self._resources.enter_context(scratch_folder())
        try:
            self._db = sqlite3.connect(self._scratch / "index.db")
            self._resources.callback(self._db.close)
            self._db.executescript(SCHEMA)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._resources.close()
        if isinstance(error, sqlite3.OperationalError):
            raise no_room(error) from None

    def scan(
        self,
        source: Source,
        columns: Mapping[str, str],
        cut: Callable[[str], list[str]] | None = None,
        image_root: str | os.PathLike[str] | None = None,
        fetch_urls: bool = False,
    ) -> None:
        """Read and check every record. `cut`, if given, divides a raw text into windows."""
        finder = ImageFinder(self._scratch, image_root, fetch_urls)
        with progress("read", None, "records") as advance:
            for number, record in enumerate(with_prompts(source.records, columns)):
                try:
                    examples = _cut_up(parse_example(record, number, finder, columns), cut)
                except StorageError:
                    raise
                except ActcacheError as error:
                    self._refuse(RowError(record.place, str(error)))
                    self._db.execute("INSERT INTO examples (place, error) VALUES (?, ?)", (record.place, str(error)))
                else:
                    if not (self.unread_images or examples[0].images or columns.keys() & IMAGES):
                        self.unread_images = image_columns(record)
                    for example in examples:
                        self._add(example)
                advance(1)
        if not self.count_pending():
            bad = self._db.execute("SELECT place, error FROM examples").fetchone()
            raise ActcacheError(
                f"{self.name} has no usable record; {RowError(*bad)}" if bad else f"{self.name} is empty"
            )
        if any(columns.get(field) for field in IMAGES) and not self.count_image_sets():
            raise ActcacheError(f"no record of {self.name} has an image in the column that --column names")

    def skip(self, example: Example, cause: str) -> None:
        """Record an example that turned out to be unusable, or stop at it."""
        self._refuse(RowError(example.place, cause))
        self.mark_skipped([(cause, example.id)])

    def mark_done(self, stored: Iterable[tuple[str, str, bool]], holder: str) -> None:
        """Take note of what `holder` has: (id, digest, whether the example must still be here, unchanged)."""
        done = []
        for name, digest, required in stored:
            found = self._db.execute("SELECT digest, place FROM examples WHERE id = ?", (name,)).fetchone()
            if found and found[0] == digest:
                done.append((name,))
            elif required:
                change = f"{found[1]}: example {name!r} has changed" if found else f"example {name!r} is gone"
                raise ActcacheError(
                    f"{change} since {holder} stored it; restore it in {self.name}, choose another cache, "
                    "or pass --overwrite"
                )
        self._db.executemany("UPDATE examples SET done = 1 WHERE id = ?", done)

    def keep_share(self, rank: int, size: int) -> None:
        """Leave the rest to other ranks. A share does not depend on what is done, so ranks need not agree on that."""
        self._db.execute(
            """WITH keys AS (SELECT number, coalesce(nullif(image_key, ''), number) AS key
                             FROM examples WHERE id IS NOT NULL),
                    firsts AS (SELECT number, min(number) OVER (PARTITION BY key) AS first FROM keys),
                    turns AS (SELECT number, dense_rank() OVER (ORDER BY first) - 1 AS turn FROM firsts)
               UPDATE examples SET done = 1 WHERE number IN (SELECT number FROM turns WHERE turn % ? != ?)""",
            (size, rank),
        )

    def skipped(self) -> list[tuple[str, str]]:
        """(cause, id) of each example that `skip` has recorded."""
        return self._db.execute("SELECT error, id FROM examples WHERE error IS NOT NULL AND id IS NOT NULL").fetchall()

    def mark_skipped(self, skipped: Iterable[Sequence[str]]) -> None:
        self._db.executemany("UPDATE examples SET error = ? WHERE id = ?", skipped)

    def count_pending(self) -> int:
        return self._db.execute(f"SELECT count(*) FROM examples WHERE {PENDING}").fetchone()[0]

    def count_image_sets(self) -> int:
        query = f"SELECT count(DISTINCT image_key) FROM examples WHERE {PENDING} AND image_key != ''"
        return self._db.execute(query).fetchone()[0]

    def pending(self) -> Iterator[Example]:
        """What is left to do. Examples that share images follow the first of them."""
        query = f"""SELECT number FROM examples WHERE {PENDING}
                    ORDER BY min(number) OVER (PARTITION BY image_key), number"""
        return (self._load(number) for (number,) in self._db.execute(query))

    def sample(self, count: int, by_size: bool) -> Iterator[tuple[Example, float]]:
        """About `count` pending examples, each with the number of examples that it stands for.

        Drawing in proportion to size keeps a sum over the sample accurate when a few texts are very long.
        """
        size = "size" if by_size else "1"
        total = self._db.execute(f"SELECT total({size}) FROM examples WHERE {PENDING}").fetchone()[0]
        step = 1 if self.count_pending() <= count else total / count
        reached = step / 2
        query = f"SELECT number, {size} FROM examples WHERE {PENDING} ORDER BY length(image_key), size"
        for number, weight in self._db.execute(query):
            draws, reached = divmod(reached + weight, step)
            if draws:
                yield self._load(number), draws * step / weight

    def count_choice_examples(self) -> int:
        return self._db.execute("SELECT count(*) FROM examples WHERE has_choices").fetchone()[0]

    def choice_examples(self, ranks: Sequence[int]) -> list[Example]:
        """The multiple-choice examples that come at these ranks among them, in the data's order."""
        query = "SELECT number FROM examples WHERE has_choices ORDER BY number LIMIT 1 OFFSET ?"
        return [self._load(self._db.execute(query, (rank,)).fetchone()[0]) for rank in ranks]

    def manifest(self) -> Iterator[tuple[str | None, str | None, str | None]]:
        """(id, digest, error) for every record, in the data's order."""
        return self._db.execute("SELECT id, digest, place || ': ' || error FROM examples ORDER BY number")

    def _refuse(self, error: RowError) -> None:
        if not self.skip_bad:
            raise error from None

    def _add(self, example: Example) -> None:
        if self.passages not in (None, example.passage):
            raise RowError(example.place, "passages (`t` and `w`) and other records need caches of their own")
        self.passages = example.passage
        size = sum(map(len, example.texts)) + CHARACTERS_PER_IMAGE * len(example.images)
        try:
            number = self._db.execute(
                "INSERT INTO examples (id, digest, place, image_key, size, has_choices) VALUES (?, ?, ?, ?, ?, ?)",
                (example.id, example.digest, example.place, example.image_key, size, bool(example.choices)),
            ).lastrowid
        except sqlite3.IntegrityError:
            if example.may_repeat_its_id:
                (count,) = self._db.execute("SELECT max(number) FROM examples").fetchone()
                return self._add(replace(example, id=f"{example.id}#{count}"))
            (first,) = self._db.execute("SELECT place FROM examples WHERE id = ?", (example.id,)).fetchone()
            raise RowError(example.place, f"the id {example.id!r} is a duplicate of {first}") from None
        self._db.execute("INSERT INTO contents VALUES (?, ?)", (number, example.to_json()))
        return None

    def _load(self, number: int) -> Example:
        (content,) = self._db.execute("SELECT json FROM contents WHERE number = ?", (number,)).fetchone()
        return Example.from_json(content)


def image_columns(record: Record) -> list[str]:
    """The columns that seem to hold images, under names that are not read."""
    return [
        name
        for name, value in record.value.items()
        if (looks_like_image(value) or (str(name).lower() == "image_id" and value is not None))
        and str(name).lower() not in FIELDS
    ]


def _cut_up(example: Example, cut: Callable[[str], list[str]] | None) -> list[Example]:
    """The example, or its windows if it is a raw text that needs several."""
    try:
        example.to_json().encode()
    except UnicodeEncodeError:
        raise ActcacheError("it holds half of a surrogate pair, which is not valid Unicode") from None
    if cut is None or not example.raw or example.choices or example.passage:
        return [example]
    texts = cut(example.texts[0])
    return [example.window(number, text) for number, text in enumerate(texts)] if len(texts) > 1 else [example]
