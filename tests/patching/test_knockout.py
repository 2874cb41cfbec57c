"""Blocked attention, and attention weights, equal those of transformers' eager attention."""

import pytest
import torch

from actcache import ActcacheError
from actcache.patching import branches, knockout
from tests.families import TEXT_FAMILIES, VISION_FAMILIES
from tests.patching.brute import Brute, branched


def eager(folder):
    brute = Brute(folder)
    brute.model.set_attn_implementation("eager")
    return brute


def record_for(family, images):
    spans = {"spans": {"animal": "cat", "colour": "red"}}
    return spans | (
        {"prompt": "a cat: red?", "image": images[0]} if family in VISION_FAMILIES else {"text": "a cat: red?"}
    )


@pytest.mark.usefixtures("banded")
@pytest.mark.parametrize("plainly", [False, True])
@pytest.mark.parametrize("family", [*TEXT_FAMILIES, *VISION_FAMILIES])
def test_each_flow_and_window(family, plainly, loaded, tiny, images, monkeypatch):
    if plainly:
        monkeypatch.setattr(branches.Brancher, "_checked_batch", lambda *_: None)
    record = record_for(family, images)
    keys = ["animal", "last", *(["image"] if "image" in record else [])]
    result = knockout(loaded(family), record, queries=["last", "colour"], keys=keys, window=3)
    brute = eager(tiny(family))
    inputs = brute.inputs(record)
    groups = {name: brute.positions_of(inputs, text) for name, text in record["spans"].items()}
    groups |= {"last": [-1], "image": "image" in record and brute.image_positions(inputs)}
    clean = brute.logits(inputs).log_softmax(0)
    rows = result.cells.to_pylist()
    # The colour comes before the last token, and sees it only in PaliGemma's prompt.
    assert len(rows) == (2 * len(keys) - (family != "paligemma2")) * 4
    for row in rows:
        layers = [layer for layer in range(4) if abs(layer - row["layer"]) <= 1]
        logits = brute.blocked(inputs, layers, groups[row["queries"]], groups[row["keys"]])
        assert row["value"] == pytest.approx(logits.softmax(0)[clean.argmax()].item(), rel=1e-4), row
        assert row["unblocked"] == pytest.approx(clean.max().exp().item(), rel=1e-4)
    assert any(row["value"] != pytest.approx(row["unblocked"], rel=1e-3) for row in rows)
    assert plainly or branched(loaded(family))


def test_a_record_without_the_group_is_counted(loaded, images):
    records = [{"prompt": "a cat", "answer": "yes"}, {"prompt": "a dog", "image": images[0], "answer": "no"}]
    result = knockout(loaded("idefics3"), records)
    assert set(result.cells["record"].to_pylist()) == {1}
    assert result.records["answer"].to_pylist() == ["y", "n"]
    assert "Records with a flow left out: 1, since there is no group 'image'" in result.summary()
    assert "<img" in result._repr_html_()


def test_what_cannot_be_blocked_is_refused(loaded):
    with pytest.raises(ActcacheError, match="nothing to attend to"):
        knockout(loaded("gpt2"), [{"text": "a cat"}], keys="user")
    with pytest.raises(ActcacheError, match=r"layer 0 of .* is recurrent, linear"):
        knockout(loaded("qwen3_5"), [{"text": "a cat"}], keys="0")


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, *VISION_FAMILIES])
def test_attention_weights(family, loaded, tiny, images):
    model, brute = loaded(family), eager(tiny(family))
    record = record_for(family, images)
    expected = []
    hooks = [brute.attention(n).register_forward_hook(lambda *call: expected.append(call[2][1][0])) for n in (0, 3)]
    logits = brute.logits(brute.inputs(record), hooks)
    for records in ([record], [record, record | {"prompt" if "prompt" in record else "text": "a longer cat: red?"}]):
        found = []
        with model.trace(records):
            for layer in (0, 3):
                found.append(model.attention_weights[layer][0])
                assert model.heads[layer].shape[2] == 2
            found.append(model.logits[0, -1])
        length = expected[0].shape[-1]
        torch.testing.assert_close([each[:, -length:, -length:] for each in found[:2]], expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(found[2], logits, atol=1e-4, rtol=0)


def test_a_linear_layer_has_no_attention_weights(loaded):
    model = loaded("qwen3_5")
    with model.trace("a cat"):
        weights = model.attention_weights[1].save()
    assert weights.shape == (1, 2, 5, 5)
    with pytest.raises(ActcacheError, match="layer 0 has no attention heads"), model.trace("a cat"):
        model.attention_weights[0]
