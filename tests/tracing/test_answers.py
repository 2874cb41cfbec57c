import pytest

from actcache.data.choices import Choices
from actcache.tracing.choices import find_choice_tokens


@pytest.mark.parametrize(("text", "lead"), [("Answer:", " "), ("Answer:\n", "")])
def test_options_are_spelt_after_whatever_the_prompt_takes_on(text, lead, loaded):
    tokenizer = loaded("llama").checkpoint.encoder.tokenizer
    last = tokenizer.encode(text, add_special_tokens=False).ids[-1]
    answers = find_choice_tokens(Choices(labels=["1", "2"], correct=0, options=["red", "7"]), text, last, tokenizer)
    spelt = [
        tokenizer.decode(ids) for ids in (answers.lead, answers.label_ids, answers.content_ids, answers.letter_ids)
    ]
    assert spelt == [lead, "12", "r7", "AB"]
