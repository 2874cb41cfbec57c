"""Passages from a language model behind an OpenAI-compatible endpoint.

The model writes whole texts that use the word, and we cut each where the word first comes. So the rules hold
whatever it writes. Every reply goes into a journal at once, since it has been paid for.
"""

import json
import random
import re
from collections import Counter, defaultdict, deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from threading import Lock

from actcache.data.sources import Data
from actcache.data.words.endpoint import Declined, Endpoint, TryAgain
from actcache.data.words.lists import read_words, word_files
from actcache.data.words.passages import Written, usable, write_passages
from actcache.data.words.settings import GenerateSettings
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Folder, Location
from actcache.runtime.options import checks_options, settings_from
from actcache.runtime.outputs import OutputFile, not_ours
from actcache.runtime.progress import notify, progress
from actcache.runtime.text.words import word_key

PROMPT = (
    "Write {count} different passages of 20 to 50 words, such as might be found in {genre}. Each must use {word} "
    "exactly once, in that very form, near its end, at a point where a reader would expect it. "
    'Reply with JSON alone: {{"passages": ["...", "..."]}}'
)
GENRES = ("novels", "newspapers", "textbooks", "letters", "forum posts", "interviews", "reviews", "reference works")
# A word is given up after this many replies with no new passage.
FRUITLESS_REPLIES = 3
# The run stops after this many failures in a row, for each request in flight.
FAILURES_IN_A_ROW = 8
# How many more passages are asked for than are lacking, since some will break a rule.
SPARE_PASSAGES = 2


@checks_options
def generate(
    words: Data,
    out: Location,
    *,
    base_url: str,
    model: str,
    max_requests: int,
    per_word: int = GenerateSettings.per_word,
    per_request: int = GenerateSettings.per_request,
    concurrency: int = GenerateSettings.concurrency,
    key_env: str = GenerateSettings.key_env,
    overwrite: bool = False,
) -> Written:
    """Have a language model write passages for each word, and return their counts.

    `OUT.journal` keeps all that has come. A later call goes on from it, with the same words or with more.

    Args:
        words: The words, in any form that `read_words` takes.
        out: The JSONL file to write.
        base_url: An OpenAI-compatible endpoint.
        model: The endpoint's name for the model.
        max_requests: This call's budget. Requests that fail or are rate-limited count too.
        per_word: How many passages a word gets. One that falls a tenth short is left out.
        per_request: How many passages one request asks for.
        concurrency: How many requests are in flight.
        key_env: The environment variable that holds the key. A local server may need none.
        overwrite: Replace passages that actcache wrote there for other words.

    Example:
        >>> actcache.words.generate(
        ...     "runs/words", "runs/passages.jsonl", base_url="http://localhost:8000/v1", model="m", max_requests=100
        ... )
    """
    settings = settings_from(GenerateSettings, locals())
    wanted = read_words(words)
    journal_path = Path(f"{Folder.at(out).path}.journal")
    output = OutputFile.claim(out, overwrite=overwrite or journal_path.exists(), inputs=word_files(words))
    journal = Journal(journal_path, model)
    if output.folder.has(output.name) and not overwrite:
        lost = read_words(out).keys() - wanted.keys()
        if lost:
            raise ActcacheError(
                f"{out} has words that this list lacks, such as {min(lost)!r}; add them or pass --overwrite"
            )
    endpoint = Endpoint(settings)
    _request_passages(list(wanted), endpoint, journal)
    written = write_passages(output, journal.passages, wanted, per_word)
    if not written.words:
        raise ActcacheError(f"no word has its {per_word} passages yet ({endpoint.trouble or 'too few were usable'})")
    return written


class Journal:
    """Every reply, as a line `[word, {passage: spelling}, model]`. A word that the endpoint declined has null.

    The newline comes before each line, so that one which a kill has torn does not spoil the next.
    """

    OPENING = b"\n["

    def __init__(self, path: Path, model: str) -> None:
        self.path = path
        self.model = model
        self.passages: dict[str, dict[str, str]] = defaultdict(dict)
        self.declined: set[str] = set()
        self._lock = Lock()
        content = path.read_bytes() if path.exists() else b""
        is_journal = self.OPENING.startswith(content[: len(self.OPENING)])  # Even its opening may be torn.
        if not is_journal:
            raise not_ours(Folder.at(path))
        for line in content.splitlines():
            with suppress(ValueError):  # A kill may have torn a line.
                word, found, writer = json.loads(line)
                if writer != model:
                    raise ActcacheError(
                        f"{path} holds passages by {writer}, not {model}; remove it or name another file"
                    )
                self._note(word, found)

    def add(self, word: str, found: dict[str, str] | None) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock, self.path.open("ab") as file:
            file.write(b"\n" + json.dumps([word, found, self.model]).encode())
        self._note(word, found)

    def _note(self, word: str, found: dict[str, str] | None) -> None:
        if found is None:
            self.declined.add(word)
        else:
            self.passages[word] |= found


def _request_passages(words: list[str], endpoint: Endpoint, journal: Journal) -> None:
    """Fill the journal until every word has its passages or is given up, or the budget is spent."""
    settings = endpoint.settings
    budget = settings.max_requests
    failures = 0
    fruitless = Counter[str]()
    running: dict[Future[int], str] = {}

    def lacking(word: str) -> int:
        """How many more passages to seek."""
        if word in journal.declined or fruitless[word] >= FRUITLESS_REPLIES:
            return 0
        return max(settings.per_word - len(journal.passages[word]), 0)

    def ask(word: str) -> int:
        """Returns how many new passages came."""
        count = min(settings.per_request, lacking(word) + SPARE_PASSAGES)
        prompt = PROMPT.format(count=count, genre=random.choice(GENRES), word=json.dumps(word))
        try:
            texts = endpoint.ask(prompt, failures)
        except Declined:
            journal.add(word, None)
            return 0
        found = dict(cut for text in texts if (cut := _cut(text, word)))
        new = {text: spelling for text, spelling in found.items() if text not in journal.passages[word]}
        journal.add(word, new)
        return len(new)

    queue = deque(filter(lacking, words))
    with progress("generate", len(queue), "words") as advance, ThreadPoolExecutor(settings.concurrency) as pool:
        while running or (queue and budget):
            while queue and budget and len(running) < settings.concurrency:
                word = queue.popleft()
                budget -= 1
                running[pool.submit(ask, word)] = word
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                word = running.pop(future)
                try:
                    if future.result() == 0:
                        fruitless[word] += 1
                    failures = 0
                except TryAgain:
                    failures += 1
                if failures >= FAILURES_IN_A_ROW * settings.concurrency:
                    raise ActcacheError(f"the endpoint keeps failing ({endpoint.trouble}); run again to go on")
                if lacking(word):
                    queue.appendleft(word)  # So that a budget buys whole words.
                else:
                    advance(1)
    if declined := sorted(journal.declined.intersection(words)):
        notify(f"the endpoint's content filter declined {len(declined):,} words, such as {declined[0]!r}")
    if queue:
        notify(f"the budget of {settings.max_requests:,} requests is spent; run again to go on")


def _cut(text: str, word: str) -> tuple[str, str] | None:
    """The text before the word first comes, and the word's spelling there, if that makes a passage."""
    whole_word = rf"(?<!\w){re.escape(word)}(?!'?\w)"
    match = re.search(whole_word, text.replace("\u2019", "'"), re.IGNORECASE)
    if match is None or word_key(match[0]) != word:
        return None
    before = text[: match.start()]
    if not usable(before, word):
        return None
    passage = before.rstrip().encode(errors="replace").decode()  # JSON can hold half a surrogate pair; UTF-8 cannot.
    return passage, match[0]
