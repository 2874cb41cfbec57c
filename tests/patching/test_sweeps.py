"""Every kind of cell equals a whole hooked forward pass."""

import numpy as np
import pyarrow.compute as pc
import pytest
import torch

import actcache
from actcache import ActcacheError
from actcache.patching import branches, sweep
from actcache.tracing import trunk
from tests.families import TEXT_FAMILIES, VISION_FAMILIES
from tests.patching.brute import Brute, assert_cells_match, branched

IDS = {"answer_ids": [70, 90]}
TEXTS = IDS | {"recipient": {"text": "the red cat sat on it"}, "donor": {"text": "the big dog sat on it"}}


def with_images(images, donor_image=1, donor_text="Is a dog red?"):
    recipient = {"prompt": "Is a cat red?", "image": images[0], "spans": {"animal": "cat"}}
    donor = {"prompt": donor_text, "image": images[donor_image], "spans": {"animal": "dog"}}
    return IDS | {"recipient": recipient, "donor": donor}


def moved(cells):
    return np.abs(cells["value"].to_numpy() - cells["recipient"].to_numpy()) > 1e-3


@pytest.mark.usefixtures("either_mask")
@pytest.mark.parametrize("family", [*TEXT_FAMILIES, "mistral", "cohere", "phi"])
def test_each_site_and_position_of_a_text(family, loaded, tiny, capsys):
    cells = sweep(loaded(family), TEXTS, positions=["last", "each"]).cells
    brute = Brute(tiny(family))
    length = brute.inputs(TEXTS["recipient"])["input_ids"].shape[1]
    assert len(cells) == (length + 1) * (5 + 4 + 4 + 4 * 2)
    assert_cells_match(cells, brute, TEXTS, every=3)
    assert set(cells.filter(moved(cells))["site"].to_pylist()) == {"stage", "attention", "mlp", "head"}
    assert branched(loaded(family))
    assert "one at a time" not in capsys.readouterr().err


@pytest.mark.usefixtures("either_mask")
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_each_site_position_and_group_with_two_images(family, loaded, tiny, images, capsys):
    pair = with_images(images)
    cells = sweep(loaded(family), pair, positions=["groups", "each"]).cells
    brute = Brute(tiny(family))
    groups = {
        "image": brute.image_positions,
        "question": lambda inputs: list(range(*np.add(brute.positions_of(inputs, "Is a ")[0], [0, 13]))),
        "animal": lambda inputs: list(np.add(brute.positions_of(inputs, " red?")[0], [-3, -2, -1])),
    }
    is_position = pc.utf8_is_decimal(cells["where"])
    named = cells.filter(pc.invert(is_position))
    assert set(named["where"].to_pylist()) == {*groups, "last"}
    assert_cells_match(named, brute, pair, groups)
    assert_cells_match(cells.filter(is_position), brute, pair, every=11)
    assert moved(named.filter(pc.field("where") == "image")).any()
    assert branched(loaded(family))
    assert "one at a time" not in capsys.readouterr().err


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "paligemma2", "idefics3"])
def test_unequal_texts_about_one_image_are_aligned_from_the_end(family, loaded, tiny, images):
    pair = with_images(images, donor_image=0, donor_text="Is a big dog red?")
    result = sweep(loaded(family), pair, positions=["groups", "each"], sites=["stage", "head"])
    brute = Brute(tiny(family))
    unaligned = set(result.unaligned["where"].to_pylist())
    assert {"question", *map(str, brute.image_positions(brute.inputs(pair["recipient"])))} <= unaligned
    assert not unaligned & set(result.cells["where"].to_pylist())
    assert_cells_match(result.cells.filter(pc.utf8_is_decimal(result.cells["where"])), brute, pair, every=5)
    assert "different numbers of tokens" in str(result.summary())


def test_a_shorter_donor_leaves_the_first_positions_out(loaded, tiny):
    pair = IDS | {"recipient": {"text": "a quick cat"}, "donor": {"text": "a dog"}}
    result = sweep(loaded("gpt2"), [pair, TEXTS], positions="each", sites="stage")
    assert result.unaligned["where"].to_pylist() == list("012345")
    assert_cells_match(result.cells.filter(pc.field("pair") == 0), Brute(tiny("gpt2")), pair)
    last = result.recovery.filter(pc.field("where") == "-1").sort_by("layer").to_pylist()[-1]
    assert (last["pairs"], last["recovery"]) == (2, pytest.approx(1, abs=1e-4))


def test_the_reply_of_paligemma_branches_though_its_prompt_cannot(loaded, images):
    model, pair = loaded("paligemma2"), with_images(images)
    cells = sweep(model, pair, prefill="It is", sites="stage", layers=[2], positions=[-3]).cells
    with model.trace(pair["donor"], prefill="It is"):
        donated = model.stages[2].save()
    with model.trace(pair["recipient"], prefill="It is"):
        model.stages[2][:, -3] = donated[:, -3]
        logits = model.logits[0, -1].save()
    assert cells["value"][0].as_py() == pytest.approx((logits[90] - logits[70]).item(), abs=1e-4)


@pytest.mark.parametrize("family", ["mamba", "bloom", "qwen3_5"])
def test_a_model_that_cannot_branch_gets_a_pass_for_each_cell(family, loaded, tiny):
    cells = sweep(loaded(family), TEXTS, positions=["last", 5], sites="stage").cells
    assert_cells_match(cells, Brute(tiny(family)), TEXTS)


def test_linear_layers_have_no_heads(loaded, tiny):
    cells = sweep(loaded("qwen3_5"), TEXTS, sites="head").cells
    assert set(cells["layer"].to_pylist()) == {1, 3}
    assert_cells_match(cells, Brute(tiny("qwen3_5")), TEXTS)
    with pytest.raises(ActcacheError, match="layer 2 has no attention heads"):
        sweep(loaded("qwen3_5"), TEXTS, sites="head", layers="1-2")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("prefix", [0, 900])
def test_branches_that_see_each_other_are_caught(dtype, prefix, tiny, monkeypatch, capsys):
    pair = IDS | {name: {"text": "x" * prefix + TEXTS[name]["text"]} for name in ("recipient", "donor")}
    model = actcache.load_model(tiny("llama"), dtype=dtype)
    options = {"positions": [-9, -1], "sites": "stage"}
    right = sweep(model, pair, **options).cells
    assert branched(model)
    sees = trunk.BranchBatch._sees

    def leaking(batch, attends, forks):
        mask = sees(batch, attends, forks)
        mask[:, attends.shape[1] :] |= torch.ones(len(mask), len(mask), dtype=torch.bool).tril()
        return mask

    monkeypatch.setattr(trunk.BranchBatch, "_sees", leaking)
    model.learnt.pop("checked branches")
    found = sweep(model, pair, **options).cells
    assert "differ from a plain forward pass" in capsys.readouterr().err
    assert np.allclose(found["value"], right["value"], atol=1e-4 if dtype == "float32" else 0.1)


def test_cells_that_change_nothing_get_no_pass_and_memory_follows_the_budget(loaded, monkeypatch):
    model, sizes, branch = loaded("llama"), [], branches.Brancher._branch
    whole = sweep(model, TEXTS, positions="each").cells

    def limited(brancher, run, batch):
        if sum(map(len, batch)) > 100:
            raise torch.OutOfMemoryError
        sizes.append(len(batch))
        return branch(brancher, run, batch)

    monkeypatch.setattr(branches.Brancher, "_branch", limited)
    assert np.allclose(sweep(model, TEXTS, positions="each").cells["value"], whole["value"], atol=1e-4)
    sizes.clear()
    shared = sweep(model, TEXTS, positions=range(4)).cells
    assert not sizes and shared["value"] == shared["recipient"]


def test_a_custom_metric_needs_no_answers(loaded, tiny):
    def entropy(logits):
        return torch.distributions.Categorical(logits=logits).entropy()

    pair = {"recipient": "the red cat", "donor": "the big dog"}
    (row,) = sweep(loaded("gemma2"), pair, sites="mlp", layers=1, metric=entropy).cells.to_pylist()
    brute = Brute(tiny("gemma2"))
    donated = brute.read(brute.inputs({"text": pair["donor"]}), [("mlp", 1)])
    logits = brute.patched(brute.inputs({"text": pair["recipient"]}), donated, [("mlp", 1, None, [-1], [-1])])
    assert (row["value"], row["flipped"]) == (pytest.approx(entropy(logits).item(), abs=1e-4), None)
    with pytest.raises(ValueError, match="one number"):
        sweep(loaded("gemma2"), pair, metric=lambda logits: logits)


def test_answers_are_spelt_as_they_would_follow(loaded):
    model = loaded("gpt2")
    as_texts = sweep(model, {"recipient": "a cat is", "donor": "a dog is", "answers": ["x", "y"]})
    ids = model.tokenizer.convert_tokens_to_ids(["x", "y"])
    as_ids = sweep(model, {"recipient": "a cat is ", "donor": "a dog is ", "answer_ids": ids})
    assert as_texts.cells == as_ids.cells
    assert as_texts.pairs["donor_answer"].to_pylist() == ["y"]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"answer_ids": [7, 7]}, {}, "both of its answers are 7"),
        ({"answer_ids": [7, 320]}, {}, "no token 320"),
        ({"answer_ids": None}, {}, "it needs `answers`"),
        ({"answers": ["a", "b"]}, {}, "either two"),
        ({"answer_ids": None, "answers": ["cat", "cats"]}, {}, "cannot tell 'cat' from 'cats'"),
        ({"donor": None}, {}, "needs a `recipient` and a `donor`"),
        ({"image": "x.png"}, {}, "own `image` would not be used"),
        ({"donor": {"text": "a", "spans": {"who": "b"}}}, {"positions": "who"}, "does not say 'b'"),
        ({}, {"positions": "imag"}, "did you mean 'image'"),
        ({}, {"sites": "heads"}, "choose from"),
        ({}, {"layers": [9]}, "does not exist"),
        ({}, {"sites": "mlp", "layers": [4]}, "mlp 4 does not exist"),
    ],
)
def test_bad_input_is_named(change, options, message, loaded):
    with pytest.raises(ActcacheError, match=message):
        sweep(loaded("llama"), [TEXTS | change], **options)


def test_a_notebook_shows_text_as_text(loaded):
    records = {"recipient": "<b>$\\x$ a", "donor": "<b>$\\x$ b"}
    spanned = {name: {"text": text, "spans": {"<i>$\\y$": text[-1]}} for name, text in records.items()}
    page = sweep(loaded("gpt2"), IDS | spanned, positions=["each", "groups"])._repr_html_()
    assert page.count("<img") == 5
    assert "&lt;i&gt;" in page and "<i>" not in page


def test_a_span_is_the_users_word_and_not_the_templates(loaded):
    pair = {
        name: {"prompt": f"the {word} is", "spans": {"who": word}}
        for name, word in (("recipient", "assistant"), ("donor", "attendant"))
    }
    (row,) = sweep(loaded("llama"), IDS | pair, sites="stage", layers=0, positions="who").cells.to_pylist()
    assert row["value"] == pytest.approx(row["donor"], abs=1e-4)


def test_regions(loaded, tiny, images):
    pair, brute = with_images(images), Brute(tiny("paligemma2"))
    rows_and_columns = {"top-left": (0, 0), "top-right": (0, 2), "bottom-left": (2, 0), "bottom-right": (2, 2)}
    groups = {name: lambda _, at=4 * y + x: [at, at + 1, at + 4, at + 5] for name, (y, x) in rows_and_columns.items()}
    cells = sweep(loaded("paligemma2"), pair, sites="stage", positions="regions").cells
    assert set(cells["where"].to_pylist()) == set(groups)
    assert_cells_match(cells, brute, pair, groups)
    pair["recipient"]["regions"] = pair["donor"]["regions"] = {"sky": [0, 0, 1, 0.25]}
    cells = sweep(loaded("paligemma2"), pair, sites="stage", positions="regions").cells
    assert_cells_match(cells, brute, pair, {"sky": lambda _: [0, 1, 2, 3]})
