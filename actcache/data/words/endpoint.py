"""Ask an OpenAI-compatible endpoint for texts, and read each kind of answer for what it is."""

import json
import os
import re
import time
from contextlib import suppress
from typing import Any

from actcache.data.words.settings import GenerateSettings
from actcache.runtime.errors import ActcacheError, first_line, require_package

FIRST_PAUSE = 1.0
LONGEST_PAUSE = 60.0
# HTTP statuses below 500 that may pass: a timeout, a conflict and a rate limit.
TRANSIENT = (408, 409, 429)
FILTERED = re.compile(r"content[_ ](?:filter|policy|management)|moderation|ResponsibleAIPolicyViolation", re.IGNORECASE)
JSON_STRING = r'"(?:[^"\\]|\\.)*"'
# One whole element of a JSON list, and the comma after it.
NEXT_ELEMENT = re.compile(rf"\s*({JSON_STRING}|[-\w.]+)\s*(?:,|(?=\])|$)", re.DOTALL)


class TryAgain(Exception):
    """The request failed, and is worth sending again."""


class Declined(Exception):
    """The endpoint's content filter will not write about this word."""


class Endpoint:
    def __init__(self, settings: GenerateSettings) -> None:
        self.settings = settings
        self.trouble = ""
        """The latest failure, for messages."""
        self._openai = require_package("openai", "words")
        self._key = os.environ.get(settings.key_env, "").strip()
        # The client's own retries would escape the budget.
        self._client = self._openai.OpenAI(base_url=settings.base_url, api_key=self._key or "none", max_retries=0)

    def ask(self, prompt: str, failures: int) -> list[str]:
        """The texts of the reply. `failures` counts those in a row so far, which lengthen the pause after another."""
        pause = FIRST_PAUSE * 2 ** (failures // self.settings.concurrency)
        messages = [{"role": "user", "content": prompt}]
        try:
            reply = self._client.chat.completions.create(model=self.settings.model, messages=messages)
            failure = getattr(reply, "error", None)
            if not failure:
                return self._texts(reply.choices[0])
            # A gateway has answered 200 before the model failed.
            code = str(failure.get("code")) if isinstance(failure, dict) else ""
            self._raise_if_lasting(int(code) if code.isdigit() else 500, str(failure))
        except (ValueError, TypeError, AttributeError, IndexError):
            self.trouble = "its answer is not a chat completion"
        except self._openai.APIError as error:
            self._raise_if_lasting(getattr(error, "status_code", 500), f"{error} {error.code or ''}".strip())
            with suppress(AttributeError, KeyError, ValueError):
                pause = max(float(error.response.headers["retry-after"]), 0)
        time.sleep(min(pause, LONGEST_PAUSE))
        raise TryAgain

    def _texts(self, choice: Any) -> list[str]:
        texts = listed_texts(choice.message.content or "")
        if not texts and (choice.finish_reason == "content_filter" or choice.message.refusal):
            raise Declined
        if not texts and choice.finish_reason == "length":
            self.trouble = "replies were cut for length before their first passage; raise the server's limit"
        return texts

    def _raise_if_lasting(self, status: int, message: str) -> None:
        """Note a failure, and raise unless the same request may succeed later."""
        without_key = message.replace(self._key, "***") if self._key else message
        self.trouble = first_line(Exception(without_key))
        if FILTERED.search(message):
            raise Declined
        if status < 500 and status not in TRANSIENT:
            remedy = f"check ${self.settings.key_env}" if status in (401, 403) else "check --base-url and --model"
            raise ActcacheError(f"the endpoint refuses: {self.trouble}; {remedy}") from None


def listed_texts(reply: str) -> list[str]:
    """The strings of the reply's JSON list, as far as they are whole.

    Models think aloud before it, put prose and code fences around it, and are cut off in the middle of it.
    """
    _, _, after_thoughts = reply.rpartition("</think>")
    answer, _, _ = after_thoughts.partition("<think>")  # A thought that was cut off has no closing tag.
    opening = re.search(r'"passages"\s*:\s*\[', answer) or re.search(r'\[(?=\s*")', answer)
    if opening is None:
        return []
    position = opening.end()
    texts = []
    while element := NEXT_ELEMENT.match(answer, position):
        position = element.end()
        with suppress(ValueError):
            value = json.loads(element[1], strict=False)
            if isinstance(value, str):
                texts.append(" ".join(value.split()))
    return texts
