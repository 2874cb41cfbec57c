"""From turns to the text that the model reads, with the place of each speaker's words in it."""

import os
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from actcache.data.chats import Turn
from actcache.runtime.errors import ActcacheError, first_line
from actcache.runtime.options import suggestion
from actcache.runtime.text.roles import ASSISTANT, TEMPLATE, USER

STAND_IN = "\ufdd1"
# Some templates print the date, which would change the prompts in the course of a run.
TODAY = datetime(2024, 7, 26)
CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
SPEAKER_ROLES = {"system": TEMPLATE, "user": USER, "tool": USER, "assistant": ASSISTANT}
# actcache itself gives these to a template, or they would change what transformers returns.
OWN_ARGUMENTS = {"messages", "add_generation_prompt", "continue_final_message", "tokenize", "bos_token", "eos_token"}
Options = dict[str, Any] | None


class Span(NamedTuple):
    start: int
    end: int
    role: int

    def shifted(self, place: int, growth: int) -> "Span":
        """After the text has grown at a place."""
        start = self.start + growth if self.start > place else self.start
        end = self.end + growth if self.end > place else self.end
        return Span(start, end, self.role)


class Chat:
    def __init__(self, processor: Any, special_spellings: list[str], arguments: Mapping[str, Any]) -> None:
        """`arguments` are the user's, for the template."""
        self.arguments = dict(arguments)
        self.processor = processor
        self.multimodal = hasattr(processor, "image_processor")
        self._specials = special_spellings
        # Older checkpoints keep the template with the tokenizer alone. PaliGemma's processor frames prompts itself.
        if self.multimodal and not processor.chat_template and not type(processor).__name__.startswith("PaliGemma"):
            processor.chat_template = processor.tokenizer.chat_template
        if isinstance(processor.chat_template, str):
            processor.chat_template = CLOCK.sub(lambda call: repr(TODAY.strftime(call[2])), processor.chat_template)
        self.template: str | dict[str, str] | None = processor.chat_template or None
        # Jinja ignores an argument that the template never reads.
        code = " ".join(re.findall(r"\{[{%].*?[%}]\}", str(self.template or ""), re.DOTALL))
        known = set(re.findall(r"\b[A-Za-z_]\w*", code)) - OWN_ARGUMENTS
        for name in self.arguments.keys() - known:
            nearest = suggestion(name, known)
            remedy = nearest if nearest.endswith("?") else "leave it out of --template"
            raise ActcacheError(f"the model's chat template takes no argument {name!r}", remedy)

    @property
    def without_thinking(self) -> Options:
        """The options that make the model answer at once, if its template has any."""
        is_open = "enable_thinking" in str(self.template) and "enable_thinking" not in self.arguments
        return {"enable_thinking": False} if is_open else None

    def render(self, turns: list[Turn], pictures: list[Any], options: Options = None) -> tuple[str, list[Span]]:
        """A text's span is whatever changes when it is replaced, so a template may trim or reshape it."""
        turns = list(map(self._spaced_once, turns))
        text = self._lay_out(turns, pictures, options)
        spans = []
        for number, (speaker, parts) in enumerate(turns):
            for slot, part in enumerate(parts):
                if not (part and part.strip()):
                    continue
                replaced = Turn(speaker, [*parts[:slot], STAND_IN, *parts[slot + 1 :]])
                other = self._lay_out([*turns[:number], replaced, *turns[number + 1 :]], pictures, options)
                if STAND_IN not in other:
                    raise ActcacheError(f"the model's chat template would drop a {speaker} message's text")
                start = _common_length(text, other)
                end = len(text) - _common_length(text[start:][::-1], other[start:][::-1])
                spans.append(Span(start, end, SPEAKER_ROLES[speaker]))
        return text, spans

    def for_processor(self, turns: list[Turn], options: Options = None) -> str:
        """The text as a caller would hand it to the processor."""
        if not self.template:
            if [turn.speaker for turn in turns] != ["user"]:
                raise ActcacheError("the model has no chat template, so it takes one `prompt` or `text`")
            return "".join(self.processor.image_token if part is None else part for part in turns[0].parts)
        messages = [{"role": speaker, "content": self._content(parts)} for speaker, parts in turns]
        opens_reply = turns[-1].speaker != "assistant"
        try:
            return self.processor.apply_chat_template(
                messages, add_generation_prompt=opens_reply, tokenize=False, **(options or {}) | self.arguments
            )
        except (TemplateError, TypeError) as error:  # A template for text alone cannot add a list to a string.
            raise ActcacheError(f"the model's chat template refuses it: {first_line(error)}") from None

    def is_rendered(self, text: str) -> bool:
        """Whether a text is a whole chat in this template's markup, and does not merely mention some of it."""
        if self._user_markers is None:
            return False
        header, closer = self._user_markers
        opens_with_markup = text.lstrip().startswith((header, *self._specials))
        return opens_with_markup and closer in text.partition(header)[2]

    def _spaced_once(self, turn: Turn) -> Turn:
        """A model writes the space before its reply itself, and some templates add one to a reply that is given."""
        first = turn.parts[0] if turn.speaker == "assistant" and turn.parts else None
        if first and first[0].isspace():
            return Turn(turn.speaker, [first.removeprefix(self._space_before_reply), *turn.parts[1:]])
        return turn

    @cached_property
    def _space_before_reply(self) -> str:
        asked = [Turn("user", ["Why?"])]
        try:
            opening = self.for_processor(asked)
            answered = self.for_processor([*asked, Turn("assistant", [STAND_IN])])
        except ActcacheError:
            return ""
        between = answered.partition(STAND_IN)[0].removeprefix(opening)
        return between if between.isspace() else ""

    @cached_property
    def _user_markers(self) -> tuple[str, str] | None:
        """What the template puts just before and just after a user's words, if it uses special tokens."""
        try:
            opening, _, closing = self.for_processor([Turn("user", [STAND_IN])]).partition(STAND_IN)
        except ActcacheError:
            return None
        special = "|".join(map(re.escape, self._specials)) or "(?!)"
        closer = re.match(rf"\s*({special}|\S+)", closing)
        if not closer or not re.search(special, opening + closing):
            return None
        opening = opening.removeprefix(getattr(self.processor, "tokenizer", self.processor).bos_token or "")
        last_special = max((match.start() for match in re.finditer(special, opening)), default=0)
        header = opening[last_special:].strip()
        return (header, closer[1]) if header else None

    def _lay_out(self, turns: list[Turn], pictures: list[Any], options: Options) -> str:
        text = self.for_processor(turns, options)
        if self.template or not self.multimodal:
            return text
        if not pictures:
            raise ActcacheError("this model's prompts need an image; use `text` for raw text")
        # Without a template the processor frames the prompt: PaliGemma's adds BOS and a newline.
        return self.processor.prepare_inputs_layout(images=[pictures], text=[text])[1][0]

    def _content(self, parts: list[str | None]) -> Any:
        if not self.multimodal:
            return "".join(filter(None, parts))
        return [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]


def _common_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071
