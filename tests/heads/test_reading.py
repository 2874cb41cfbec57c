"""Shared prefixes, masks and gradients against plain transformers, one row at a time."""

import copy

import pytest
import torch
import transformers
from PIL import Image

from actcache import ActcacheError
from actcache.data.images import ImageFinder
from actcache.heads.datasets import Query
from actcache.heads.optimiser import unfreeze
from actcache.heads.questions import Question, State
from actcache.heads.reading import RowWithImages
from actcache.heads.settings import TYPES, TrainSettings
from actcache.tracing import features as storing
from actcache.tracing.features import ImageFeatures
from tests.families import TEXT_FAMILIES, VISION_FAMILIES
from tests.heads.conftest import CHOICE, NOUL, SCORE, new_head

pytestmark = pytest.mark.usefixtures("banded")
CAUSAL = [family for family in [*VISION_FAMILIES, *TEXT_FAMILIES] if family != "paligemma2"]


def pairs_about(images, tmp_path):
    """Two orders begin with the same option. The states have no image, one, and two."""
    finder = ImageFinder(tmp_path)
    states = [State.parse({"images": shown, "context": "x"}, finder) for shown in ([], images[:1], images[1:3])]
    asked = [(CHOICE, (0, 1, 2)), (CHOICE, (0, 2, 1)), (SCORE, (3, 1, 0, 2)), (NOUL, (1, 0))]
    return [(Query(state, Question.parse(question)), order) for state in states for question, order in asked]


def plain_logits(head, module, query, order):
    """The published design: one whole row through transformers, then stock encoder layers over all of it."""
    encoder = head.sequences.encoder
    visuals = encoder.process_images(list(query.state.images))
    row = head.sequences.lay_out(visuals, query.state.text, query.question).row(order)
    inputs = encoder.wrap(row.ids, visuals).inputs() if visuals else {"input_ids": torch.tensor(row.ids)[None]}
    if head.settings.option_attention == "block":
        at = torch.arange(len(row.ids))
        sees = (at[:, None] >= at) | ((at[:, None] >= row.starts[0]) & (at >= row.starts[0]))
        inputs["attention_mask"] = torch.zeros(1, 1, *sees.shape).masked_fill(~sees, torch.finfo().min)
    h = module(**inputs).last_hidden_state + head.network.type_emb.weight[TYPES.index(query.question.type)]
    for layer in head.network.layers:
        h = layer(h)
    return head.network.scorer(h[0, row.markers])[:, 0]


@pytest.mark.parametrize(
    ("family", "attention"), [*((name, "causal") for name in CAUSAL), ("idefics3", "block"), ("modernvbert", None)]
)
@torch.no_grad()
def test_shared_logits_equal_one_row_at_a_time(family, attention, heads, tiny, images, tmp_path):
    head, module = heads(family, attention), transformers.AutoModel.from_pretrained(tiny(family))
    pairs = pairs_about(images if head.backbone.checkpoint.sees_images else [], tmp_path)
    features = ImageFeatures(head.backbone, lasting=True)
    for logits, pair in zip(head.stream(pairs, features), pairs, strict=True):
        assert torch.allclose(logits, plain_logits(head, module, *pair), atol=2e-5)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("family", "attention", "mode"),
    [("idefics3", "block", "last-n"), ("idefics3", "block", "full"), ("modernvbert", None, "full")]
    + [(family, "causal", "full") for family in ("qwen3_vl", "llava_onevision", "internvl", "gemma3", "gpt2")],
)
def test_gradients_equal_plain_pytorchs(family, attention, mode, checkpointing, tiny, images, tmp_path, monkeypatch):
    monkeypatch.setattr(storing, "MEMORY_BYTES", 0 if checkpointing else 1 << 30)
    monkeypatch.setattr(storing, "DEVICE_BYTES", 0)
    head, module = new_head(tiny(family), attention), transformers.AutoModel.from_pretrained(tiny(family))
    pairs, calls = pairs_about(images if family != "gpt2" else [], tmp_path), []
    sum(plain_logits(head, module, *pair).square().sum() for pair in pairs).backward()
    expected = copy.deepcopy([value.grad for value in head.network.parameters()])
    head.network.zero_grad()
    trained = unfreeze(head, TrainSettings(mode, last_n=2, checkpointing=checkpointing))
    last = head.backbone.module.get_submodule(head.backbone.anatomy.layers)[-1]
    features = ImageFeatures(head.backbone, connector_trains=mode == "full", lasting=True)
    logits = head.logits(pairs, features)
    last.mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    logits[logits > -1e3].square().sum().backward()
    assert bool(calls) == checkpointing
    ours = [value.grad for value in (*head.network.parameters(), *trained.values())]
    for found, wanted in zip(ours, [*expected, *(module.get_parameter(name).grad for name in trained)], strict=True):
        assert found is wanted is None or torch.allclose(found, wanted, atol=1e-4 * wanted.abs().max() + 1e-6)
    assert mode == "full" or len({name.split(".")[2] for name in trained if ".layers." in name}) == 2
    towers = [value for name, value in head.backbone.module.named_parameters() if name.startswith("vis")]
    assert (bool(towers), {value.grad for value in towers} - {None}) == (family != "gpt2", set())


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "gemma3"])
@pytest.mark.parametrize("attention", ["causal", "block", "parallel"])
def test_who_sees_a_change_in_the_middle_option(attention, family, heads, images, tmp_path):
    head, state = heads(family, attention), State.parse({"image": images[0]}, ImageFinder(tmp_path))
    features = ImageFeatures(head.backbone, lasting=True)
    queries = [Query(state, Question.parse(CHOICE | {"criteria": ["a", middle, "d"]})) for middle in "bc"]
    rows = [head.lay_out(query, features).row([0, 1, 2]) for query in queries]
    first, second = (head.tracer.last_states([RowWithImages(state.images, row)], features)[0] for row in rows)
    changed = (first - second).abs().amax(1) > 1e-5
    assert not changed[: rows[0].starts[0]].any()
    assert changed[rows[0].markers].tolist() == [attention == "block", True, attention != "parallel"]


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "gemma3"])
def test_parallel_is_order_invariant(family, heads, images, tmp_path):
    query = pairs_about(images, tmp_path)[6][0]
    for attention in ("parallel", "block"):
        features = ImageFeatures((head := heads(family, attention)).backbone, lasting=True)
        first, second = head.stream([(query, (0, 1, 2, 3)), (query, (2, 0, 3, 1))], features)
        assert torch.allclose(first, second, atol=1e-5) == (attention == "parallel")


@pytest.mark.parametrize("family", sorted({*VISION_FAMILIES, "modernvbert"} - {"paligemma2"}))
def test_changing_the_image_changes_the_answer(family, heads, images):
    first, again, second = (
        heads(family).predict(Image.open(path), {"q": SCORE})["answers"] for path in (images[0], *images[:2])
    )
    assert first == again != second


def test_a_model_that_drops_its_image_features_is_caught(heads, images, monkeypatch):
    monkeypatch.setattr(heads().backbone.module, "inputs_merger", lambda inputs_embeds, **_: inputs_embeds)
    with pytest.raises(ActcacheError, match="ignores the image"):
        heads().predict({"image": images[0]}, {"q": NOUL})


@pytest.mark.parametrize("family", ["paligemma2", "mamba", "bloom"])
def test_a_backbone_that_cannot_take_the_mask_is_refused(family, heads):
    with pytest.raises(ActcacheError, match="cannot carry a Laya head"):
        heads(family)
