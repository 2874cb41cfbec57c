"""Real weights and real tokenizers, from huggingface.co."""

import json
from pydoc_data.topics import topics

import pytest

import actcache
from tests.conftest import checked_shapes
from tests.plain import Plain

pytestmark = pytest.mark.real
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_smolvlm_equals_plain_forward(tmp_path):
    variants = actcache.data.make_shapes(tmp_path / "shapes", 1)
    records = [json.loads(line) for line in variants.read_text().splitlines()][::5]
    records = [{"prompt": record["prompt"], "image": str(variants.parent / record["image"])} for record in records]
    model = actcache.load_model(SMOLVLM, dtype="float32", processor={"do_image_splitting": False})
    cache = actcache.extract(model, records, tmp_path / "cache")
    Plain(SMOLVLM, do_image_splitting=False).assert_matches(cache, records)
    assert [(shape.shares, verdict) for shape, verdict in checked_shapes(model).items()] == [(True, True)]
    assert len(cache.info()["revision"]) == 40


@pytest.mark.parametrize("name", [SMOLVLM, "openai-community/gpt2"])
def test_spelled_special_tokens_stay_text(name):
    text = "a <image><|endoftext|> <row_1_col_1> b"
    pieces = [piece for piece, _, _ in actcache.preview(name, [text], revision="main").example]
    assert "".join(pieces) == text
    assert not {"<image>", "<|endoftext|>", "<row_1_col_1>"} & set(pieces)


def test_an_unknown_revision_is_refused():
    with pytest.raises(actcache.ActcacheError, match="cannot load model"):
        actcache.preview(SMOLVLM, ["a"], revision="no-such-branch")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pythia_is_noisy_and_raises_no_false_alarm(dtype):
    words = " ".join(topics.values()).split()
    records = [" ".join([*words[:300], question]) for question in ("Why is it so?", "What is an object?", "No")]
    records += [" ".join(words[40 * number : 41 * number + 5]) for number in range(1, 20)]
    model = actcache.load_model("EleutherAI/pythia-70m", dtype=dtype)
    model.capture(records)
    assert {shape.shares for shape in checked_shapes(model)} == {True, False}
    assert all(checked_shapes(model).values())
