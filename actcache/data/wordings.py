"""How a multiple-choice question is put to a model."""

import difflib
import re
from collections.abc import Sequence

from actcache.runtime.errors import ActcacheError
from actcache.runtime.options import Names, listed

ALPHABETS = {"letters": "ABCDEFGHI", "numbers": "123456789", "rare_letters": "QZRXJVKWY", "punctuation": "!@#$%&*+="}
DEFAULT_ALPHABETS = ("letters", "numbers", "rare_letters")
# The first and the last are VLM-MCQA's.
WORDINGS = {
    "clevr-mcq": "{hint}{question}\n{options}\nRespond with only the option label.\nAnswer:",
    "smolvlm": "{hint}Question: {question}\nChoices:\n{options}\nAnswer with the {label}.",
    "paligemma": "answer en {hint}{question} Options: {options} Respond with only the option label.",
}
DEFAULT_WORDING = "clevr-mcq"
BLANK = re.compile(r"\{(\w+)\}")
BLANKS = ("question", "options", "hint", "label")
ANSWER_READINGS = ("auto", "text", "index", "letter")
CONTRASTS = ("position", "content", "content-and-position", "random")


def choose_wording(wording: str) -> str:
    """By its name, or the user's own."""
    text = WORDINGS.get(wording, wording)
    if not {"question", "options"} <= set(BLANK.findall(text)) <= set(BLANKS):
        raise ActcacheError(
            f"--wording must be {', '.join(WORDINGS)}, or a text with {{question}} and {{options}}, and no other "
            "blanks but {hint} and {label}"
        )
    return text


def choose_alphabets(alphabets: Names) -> dict[str, str]:
    """By their names, or the user's own characters."""
    chosen = {}
    for name in listed("alphabets", alphabets):
        labels = ALPHABETS.get(name, name)
        is_typo = name not in ALPHABETS and difflib.get_close_matches(name.lower(), ALPHABETS, cutoff=0.7)
        if is_typo or not 2 <= len(labels) == len(set(labels) - {" "}):
            raise ActcacheError(f"the alphabet {name!r} must be {', '.join(ALPHABETS)}, or distinct labels as in WXYZ")
        chosen[name] = labels
    return chosen


def put_question(wording: str, question: str, hint: str, labels: Sequence[str], options: Sequence[str]) -> str:
    """Options stand on lines of their own, unless the wording is one line."""
    separator = "\n" if "\n" in wording else " "
    first = labels[0]
    filled = {
        "question": question,
        "hint": f"Hint: {hint}{separator}" if hint else "",
        "options": separator.join(f"{label}. {option}" for label, option in zip(labels, options, strict=True)),
        "label": "number" if first.isdigit() else "letter" if first.isalpha() else "symbol",
    }
    prompt = BLANK.sub(lambda blank: filled[blank[1]], wording)
    return prompt.replace("\n", separator)
