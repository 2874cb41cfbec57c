"""Passages from a language model behind an OpenAI-compatible endpoint.

The model writes whole texts that use the word, and we cut each where the word first comes. So the rules hold
whatever it writes. Every reply goes into a journal at once, since it has been paid for.
"""

import json
import os
import random
import re
import time
from collections import Counter, defaultdict, deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any

from actcache.data.sources import Data
from actcache.data.words.lists import read_words
from actcache.data.words.passages import Written, usable, write_passages
from actcache.data.words.settings import GenerateSettings
from actcache.runtime.errors import ActcacheError, first_line, require_package
from actcache.runtime.folders import Folder, Location, local_file
from actcache.runtime.progress import notify, progress
from actcache.runtime.words import word_key

PROMPT = (
    "Write {count} different passages of 20 to 50 words, such as might be found in {genre}. Each must use {word} "
    "exactly once, in that very form, near its end, at a point where a reader would expect it. "
    'Reply with JSON alone: {{"passages": ["...", "..."]}}'
)
GENRES = ("novels", "newspapers", "textbooks", "letters", "forum posts", "interviews", "reviews", "reference works")
FRUITLESS_REPLIES = 3
FAILURES_IN_A_ROW = 8
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0
TRANSIENT = (408, 409, 429)


def generate(words: Data, out: Location, *, overwrite: bool = False, **options: Any) -> Written:
    """Write passages for each of `words`. The options are the fields of `GenerateSettings`.

    `OUT.journal` keeps all that has come. A later call goes on from it, with the same words or with more.
    """
    settings, wanted, target = GenerateSettings(**options), read_words(words), local_file(out)
    journal = Journal(target.with_name(f"{target.name}.journal"), settings.model)
    Folder.at(target.parent).require_vacant(target.name, overwrite or journal.path.exists())
    if not overwrite and target.exists() and (lost := read_words(target).keys() - wanted.keys()):
        raise ActcacheError(
            f"{target} has words that this list lacks, such as {min(lost)!r}; add them or pass --overwrite"
        )
    endpoint, passages = Endpoint(settings), journal.passages
    queue = deque(word for word in wanted if len(passages[word]) < settings.per_word)
    fruitless, running, budget, failures = Counter[str](), dict[Future[int | None], str](), settings.max_requests, 0

    def ask(word: str) -> int | None:
        count = min(settings.per_request, settings.per_word - len(passages[word]) + 2)  # Some will break a rule.
        reply = endpoint.ask(PROMPT.format(count=count, genre=random.choice(GENRES), word=json.dumps(word)), failures)
        if reply is None:
            return None
        return journal.add(word, dict(filter(None, (_cut(text, word) for text in _texts(reply)))))

    with progress("generate", len(queue), "words") as advance, ThreadPoolExecutor(settings.concurrency) as pool:
        while running or (queue and budget):
            while queue and budget and len(running) < settings.concurrency:
                word, budget = queue.popleft(), budget - 1
                running[pool.submit(ask, word)] = word
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                word, gained = running.pop(future), future.result()
                failures = failures + 1 if gained is None else 0
                if failures >= FAILURES_IN_A_ROW * settings.concurrency:
                    raise ActcacheError(f"the endpoint keeps failing ({endpoint.trouble}); run again to go on")
                fruitless[word] += gained == 0
                if len(passages[word]) < settings.per_word and fruitless[word] < FRUITLESS_REPLIES:
                    queue.appendleft(word)  # So that a budget buys whole words.
                else:
                    advance(1)
    if queue:
        notify(f"the budget of {settings.max_requests:,} requests is spent; run again to go on")
    written = write_passages(target, passages, wanted, settings.per_word)
    if not written.words:
        raise ActcacheError(
            f"no word has its {settings.per_word} passages yet ({endpoint.trouble or 'too few were usable'})"
        )
    return written


class Journal:
    def __init__(self, path: Path, model: str) -> None:
        self.path, self.model, self._lock = path, model, Lock()
        self.passages: dict[str, dict[str, str]] = defaultdict(dict)
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(ValueError):  # A kill may have torn a line.
                word, found, writer = json.loads(line)
                if writer != model:
                    raise ActcacheError(
                        f"{path} holds passages by {writer}, not {model}; remove it or name another file"
                    )
                self.passages[word] |= found

    def add(self, word: str, found: dict[str, str]) -> int:
        """Returns how many of the passages are new."""
        new = {text: spelling for text, spelling in found.items() if text not in self.passages[word]}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock, self.path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps([word, new, self.model]))
        self.passages[word] |= new
        return len(new)


class Endpoint:
    def __init__(self, settings: GenerateSettings) -> None:
        self.settings, self.openai = settings, require_package("openai", "words")
        self.trouble = ""
        self._key = os.environ.get(settings.key_env, "").strip()
        # The client's own retries would escape the budget.
        self._client = self.openai.OpenAI(base_url=settings.base_url, api_key=self._key or "none", max_retries=0)

    def ask(self, prompt: str, failures: int) -> str | None:
        """The reply's text; or None, after a pause, if the request is worth sending again."""
        pause = FIRST_PAUSE * 2 ** (failures // self.settings.concurrency)
        try:
            messages = [{"role": "user", "content": prompt}]
            reply = self._client.chat.completions.create(model=self.settings.model, messages=messages)
            return reply.choices[0].message.content or ""
        except (ValueError, TypeError, AttributeError, IndexError):  # The body is not a chat completion.
            return ""
        except self.openai.APIError as error:
            status = getattr(error, "status_code", 500)
            self.trouble = first_line(Exception(str(error).replace(self._key, "***") if self._key else error))
            if status < 500 and status not in TRANSIENT:
                remedy = f"check ${self.settings.key_env}" if status in (401, 403) else "check --base-url and --model"
                raise ActcacheError(f"the endpoint refuses: {self.trouble}; {remedy}") from None
            with suppress(AttributeError, KeyError, ValueError):
                pause = max(float(error.response.headers["retry-after"]), 0)
        time.sleep(min(pause, LONGEST_PAUSE))
        return None


def _texts(reply: Any) -> list[str]:
    """The strings of the reply's first JSON list. Models put prose and code fences around it."""
    with suppress(ValueError, AttributeError):
        listed, _ = json.JSONDecoder(strict=False).raw_decode(reply, reply.index("["))
        return [" ".join(text.split()) for text in listed if isinstance(text, str)]
    return []


def _cut(text: str, word: str) -> tuple[str, str] | None:
    match = re.search(rf"(?<!\w){re.escape(word)}(?!['\u2019]?\w)", text.replace("\u2019", "'"), re.IGNORECASE)
    if match and word_key(match[0]) == word and usable(before := text[: match.start()], word):
        return before.rstrip().encode(errors="replace").decode(), match[0]
    return None
