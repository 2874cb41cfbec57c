"""From turns to the text that the model reads, with the place of each speaker's words in it."""

import re
from datetime import datetime
from typing import Any, NamedTuple

from jinja2 import TemplateError

from actcache.data.examples import Turn
from actcache.runtime.errors import ActcacheError, first_line

STAND_IN = "\ufdd1"
# Some templates print the date, which would change the prompts in the course of a run.
TODAY = datetime(2024, 7, 26)
CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
SPEAKER_ROLES = {"user": "user", "tool": "user", "assistant": "assistant"}  # A system prompt is `template`.


class Span(NamedTuple):
    start: int
    end: int
    role: str


class Chat:
    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self.multimodal = hasattr(processor, "image_processor")
        if isinstance(processor.chat_template, str):
            processor.chat_template = CLOCK.sub(lambda call: repr(TODAY.strftime(call[2])), processor.chat_template)
        self.template: str | dict[str, str] | None = processor.chat_template or None

    def render(self, turns: list[Turn], images: list[Any]) -> tuple[str, list[Span]]:
        """A text's span is whatever changes when it is replaced, so a template may trim or reshape it."""
        text, spans = self._lay_out(turns, images), []
        for at, (speaker, parts) in enumerate(turns):
            for slot, part in enumerate(parts):
                if not (part and part.strip()):
                    continue
                probe = Turn(speaker, [*parts[:slot], STAND_IN, *parts[slot + 1 :]])
                other = self._lay_out([*turns[:at], probe, *turns[at + 1 :]], images)
                if STAND_IN not in other:
                    raise ActcacheError(f"the model's chat template would drop a {speaker} message's text")
                start = _agreement(text, other)
                end = len(text) - _agreement(text[start:][::-1], other[start:][::-1])
                spans.append(Span(start, end, SPEAKER_ROLES.get(speaker, "template")))
        return text, spans

    def for_processor(self, turns: list[Turn]) -> str:
        """The text as a caller would hand it to the processor."""
        if not self.template:
            if [turn.speaker for turn in turns] != ["user"]:
                raise ActcacheError("the model has no chat template, so it takes one `prompt` or `text`")
            return "".join(self.processor.image_token if part is None else part for part in turns[0].parts)
        messages = [{"role": speaker, "content": self._content(parts)} for speaker, parts in turns]
        try:
            reply = turns[-1].speaker != "assistant"
            return self.processor.apply_chat_template(messages, add_generation_prompt=reply, tokenize=False)
        except TemplateError as error:
            raise ActcacheError(f"the model's chat template refuses it: {first_line(error)}") from None

    def _lay_out(self, turns: list[Turn], images: list[Any]) -> str:
        text = self.for_processor(turns)
        if self.template or not self.multimodal:
            return text
        if not images:
            raise ActcacheError("this model's prompts need an image; use `text` for raw text")
        # Without a template the processor frames the prompt: PaliGemma's adds BOS and a newline.
        return self.processor.prepare_inputs_layout(images=[images], text=[text])[1][0]

    def _content(self, parts: list[str | None]) -> Any:
        if not self.multimodal:
            return "".join(filter(None, parts))
        return [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]


def _agreement(first: str, second: str) -> int:
    """The length of the common prefix."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (ours, theirs) in pairs if ours != theirs), min(len(first), len(second)))
