"""Every example of a dataset, checked once and kept in a temporary SQLite file.

Reading everything before the model loads finds a bad row in seconds, not on the third day. It also lets
examples that share an image be traced together, wherever they stand in the file, in constant memory.
"""

import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from actcache.data.examples import Example, parse_example
from actcache.data.fields import FIELDS, IMAGES, name_fields
from actcache.data.images import ImageFinder, looks_like_image
from actcache.data.sources import Source
from actcache.runtime.errors import ActcacheError, RowError
from actcache.runtime.progress import progress

SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE examples (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, digest TEXT, source TEXT, error TEXT,
    image_key TEXT, size INTEGER, done INTEGER DEFAULT 0
);
CREATE TABLE contents (number INTEGER PRIMARY KEY, json TEXT);
"""
PENDING = "error IS NULL AND NOT done"
CHARACTERS_PER_IMAGE = 200


class ExampleIndex:
    def __init__(self, name: str, skip_bad: bool) -> None:
        self.name, self.skip_bad = name, skip_bad
        self.unread_images: list[str] = []
        """Columns that seem to hold images, in a record that has none under actcache's names."""
        self.passages: bool | None = None
        """Whether the records are passages, once there is one."""
        self._scratch = tempfile.TemporaryDirectory(prefix="actcache-")
        self._db = sqlite3.connect(Path(self._scratch.name, "index.db"))
        self._db.executescript(SCHEMA)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()
        self._scratch.cleanup()

    def scan(self, source: Source, columns: Mapping[str, str], cut: Callable[[str], list[str]] | None = None) -> None:
        """Read and check every record. `cut`, if given, divides a raw text into windows."""
        finder = ImageFinder(source.base, Path(self._scratch.name))
        with progress("read", None, "records") as advance:
            for number, (place, record) in enumerate(source.records):
                try:
                    examples = _examples(record, columns, number, place, finder, cut)
                except ActcacheError as error:
                    self._refuse(RowError(place, str(error)))
                    self._db.execute("INSERT INTO examples (source, error) VALUES (?, ?)", (place, str(error)))
                else:
                    if not (self.unread_images or examples[0][0].images or columns.keys() & IMAGES):
                        self.unread_images = [name for name in record if _could_be_images(name, record[name])]
                    for example, content in examples:
                        self._add(example, content)
                advance(1)
        if not self.count_pending():
            bad = self._db.execute("SELECT source, error FROM examples").fetchone()
            raise ActcacheError(
                f"{self.name} has no usable record; {RowError(*bad)}" if bad else f"{self.name} is empty"
            )
        if any(columns.get(field) for field in IMAGES) and not self.count_image_sets():
            raise ActcacheError(f"no record of {self.name} has an image in the column that --column names")

    def skip(self, example: Example, cause: str) -> None:
        """Record an example that turned out to be unusable, or stop at it."""
        self._refuse(RowError(example.source, cause))
        self.mark_skipped([(cause, example.id)])

    def mark_done(self, stored: Iterable[tuple[str, str, bool]], holder: str) -> None:
        """Take note of what `holder` has: (id, digest, whether the example must still be here, unchanged)."""
        for name, digest, binding in stored:
            found = self._db.execute("SELECT digest, source FROM examples WHERE id = ?", (name,)).fetchone()
            if found and found[0] == digest:
                self._db.execute("UPDATE examples SET done = 1 WHERE id = ?", (name,))
            elif binding:
                change = f"{found[1]}: example {name!r} has changed" if found else f"example {name!r} is gone"
                raise ActcacheError(
                    f"{change} since {holder} stored it; restore it in {self.name}, choose another cache, "
                    "or pass --overwrite"
                )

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

    def manifest(self) -> Iterator[tuple[str | None, str | None, str | None]]:
        """(id, digest, error) for every record, in the data's order."""
        return self._db.execute("SELECT id, digest, source || ': ' || error FROM examples ORDER BY number")

    def _refuse(self, error: RowError) -> None:
        if not self.skip_bad:
            raise error from None

    def _add(self, example: Example, content: str) -> None:
        if self.passages not in (None, example.passage):
            raise RowError(example.source, "passages (`t` and `w`) and other records need caches of their own")
        self.passages = example.passage
        size = sum(map(len, example.texts)) + CHARACTERS_PER_IMAGE * len(example.images)
        try:
            number = self._db.execute(
                "INSERT INTO examples (id, digest, source, image_key, size) VALUES (?, ?, ?, ?, ?)",
                (example.id, example.digest, example.source, example.image_key, size),
            ).lastrowid
        except sqlite3.IntegrityError:
            (first,) = self._db.execute("SELECT source FROM examples WHERE id = ?", (example.id,)).fetchone()
            raise RowError(example.source, f"the id {example.id!r} is a duplicate of {first}") from None
        self._db.execute("INSERT INTO contents VALUES (?, ?)", (number, content))

    def _load(self, number: int) -> Example:
        (content,) = self._db.execute("SELECT json FROM contents WHERE number = ?", (number,)).fetchone()
        return Example.from_json(content)


def _examples(
    record: Any,
    columns: Mapping[str, str],
    number: int,
    place: str,
    finder: ImageFinder,
    cut: Callable[[str], list[str]] | None,
) -> list[tuple[Example, str]]:
    """A record's examples, each with its JSON."""
    if isinstance(record, ActcacheError):
        raise record
    example = parse_example(name_fields(record, columns), number, place, finder)
    content = example.to_json()
    try:
        content.encode()
    except UnicodeEncodeError:
        raise ActcacheError("it holds half of a surrogate pair, which is not valid Unicode") from None
    texts = cut(example.texts[0]) if cut and example.raw and not (example.choices or example.passage) else []
    windows = [example.window(at, text) for at, text in enumerate(texts)]
    return [(window, window.to_json()) for window in windows] if len(windows) > 1 else [(example, content)]


def _could_be_images(name: Any, value: Any) -> bool:
    return looks_like_image(value) and str(name).lower() not in FIELDS
