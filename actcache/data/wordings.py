"""How a multiple-choice question is put to a model."""

ALPHABETS = {"letters": "ABCDEFGHI", "numbers": "123456789", "rare_letters": "QZRXJVKWY"}
WORDINGS = {
    "clevr-mcq": "{question}\n{options}\nRespond with only the option label.\nAnswer:",
    "smolvlm": "Question: {question}\nChoices:\n{options}\nAnswer with the {label}.",
}
DEFAULT_WORDING = "clevr-mcq"
ANSWER_READINGS = ("auto", "text", "index")
CONTRASTS = ("position", "content", "content-and-position", "random")
