import pytest
import torch

import actcache
from actcache import ActcacheError
from actcache.tracing.anatomy import find_tower
from tests.families import TEXT_FAMILIES, VISION_FAMILIES
from tests.plain import Plain, relative_error

FAMILIES = [*VISION_FAMILIES, *TEXT_FAMILIES]


def pair(family, images):
    """Two records of the same length."""
    if family in VISION_FAMILIES:
        return [{"image": image, "prompt": prompt} for image, prompt in zip(images[:2], ("Why?", "How?"), strict=True)]
    return [{"text": "a red cat"}, {"text": "blue dogs"}]


def logits_of(model, records, edit=lambda: None):
    found = []
    with model.trace(records):
        edit()
        found.append(model.logits)
    return found[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_equals_plain_forward_passes(family, loaded, tiny, images):
    records = [{"prompt": "Why is that so?"}, {"prompt": "Eh?"}]
    if family in VISION_FAMILIES:
        shown = [{"prompt": "Why is that?", "images": images[1:3]}, {"prompt": "Eh?", "image": images[3]}]
        records = shown + records[:1] * (family != "paligemma2")
    model, plain, found = loaded(family), Plain(tiny(family)), []
    with model.trace(records):
        found.extend([model.stages[2], model.logits])
    for number, record in enumerate(records):
        states, logits = plain.run(plain.inputs(record))
        assert relative_error(found[0][number, -len(logits) :], states[2]) < 1e-4
        assert relative_error(found[1][number, -len(logits) :], logits) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_zero_edits_and_whole_patches(family, loaded, images):
    model, (recipient, donor), given = loaded(family), pair(family, images), {}
    clean, direction = logits_of(model, recipient), torch.randn(32)

    def nothing():
        for stage in range(5):
            model.stages[stage] = actcache.steer(model.stages[stage], direction, 0)

    def listen():
        given["first"] = model.stages[2]
        given.update({(sites.envoys[0].path, n): sites[n] for n in (2, 3) for sites in (model.attention, model.mlp)})

    def patch_updates():
        model.stages[2] = given["first"]
        for number in (2, 3):
            for sites in (model.attention, model.mlp):
                sites[number] = actcache.patch(sites[number], given[sites.envoys[0].path, number])

    def from_cache():
        model.stages[4] = actcache.patch(model.stages[4], stored, model.positions("template", "user"))

    assert torch.equal(logits_of(model, recipient, nothing), clean)
    theirs, stored = logits_of(model, donor, listen), model.capture(donor).states(4)
    assert torch.equal(logits_of(model, recipient, patch_updates), theirs)
    patched, text = logits_of(model, recipient, from_cache), model.positions("template", "user")
    assert torch.allclose(patched[text], theirs[text], atol=1e-4)
    assert torch.equal(patched[~text], clean[~text])
    assert actcache.recovery(*(each[0, -1, 7] for each in (patched, clean, theirs))) == pytest.approx(1, abs=1e-2)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gpt_neox", "qwen3"])
def test_a_layer_is_its_two_updates(family, loaded):
    model, found = loaded(family), []
    with model.trace("a red cat"):
        before = model.stages[1]
        model.attention[1] = 0 * before
        model.mlp[1] = 0 * before + 3
        found.extend([before, model.stages[2]])
    assert torch.allclose(found[0] + 3, found[1])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_stage_and_its_updates_sum_to_the_next_on_every_layer(family, loaded, images):
    model, found = loaded(family), []
    with model.trace(pair(family, images)[0]):
        for layer in range(4):
            found.append((model.stages[layer].clone(), model.heads[layer], model.attention[layer], model.mlp[layer]))
        found.append((model.stages[4],))
    for layer, (stage, heads, attention, mlp) in enumerate(found[:4]):
        equal = torch.isclose(stage + attention + mlp, found[layer + 1][0], atol=1e-4).all(-1)
        deepstack = family == "qwen3_vl" and layer < 2
        assert torch.equal(~equal, model.positions("image") & deepstack)
        assert heads.shape == (*stage.shape[:2], 2, 16)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_repeated_image_meets_the_tower_once(family, loaded, images):
    model, sizes = loaded(family), []
    first, second = {"image": images[2], "prompt": "Why?"}, {"image": images[0], "prompt": "How?"}
    expected = [logits_of(model, record)[0, -1] for record in (first, second)]
    tower = model.module.get_submodule(find_tower(model.module))
    with tower.register_forward_pre_hook(
        lambda _, args, kwargs: sizes.append(len((*args, *kwargs.values())[0])), with_kwargs=True
    ):
        logits_of(model, first)
        logits_of(model, [first] * 30)
    assert sizes[1:] == sizes[:1]
    mixed = logits_of(model, [first, second, first])[:, -1]
    assert relative_error(mixed, torch.stack([*expected, expected[0]])) < 1e-4


def test_the_last_logits_alone(loaded):
    model, found = loaded("llama"), []
    with model.trace(["a red cat", "dogs"], logits="last"):
        found.append(model.logits)
    assert torch.allclose(found[0], logits_of(model, ["a red cat", "dogs"])[:, -1:], atol=1e-5)
    assert found[0].shape[1] == 1


def test_one_donor_goes_to_every_record():
    h, where = torch.zeros(3, 4, 2), torch.tensor([[False, False, False, True]] * 3)
    for donor in (torch.ones(2), torch.ones(1, 2), torch.ones(4, 2), torch.ones(1, 4, 2)):
        assert torch.equal(actcache.patch(h, donor, where), where[..., None].float().expand(3, 4, 2))


def test_a_model_without_such_updates_says_so(loaded):
    with pytest.raises(ActcacheError, match="do not add one attention"):
        logits_of(loaded("bloom"), "a", lambda: loaded("bloom").mlp[0])


@pytest.mark.parametrize("family", ["gpt2", "idefics3", "qwen2_5_vl"])
def test_edits_work_during_generation(family, loaded, images):
    model, found = loaded(family), []
    records = [
        record | {key: record[key] + "!" * n for key in record.keys() - {"image"}}
        for n, record in enumerate(pair(family, images))
    ]
    for record in (records, *records):
        with model.generate(record, max_new_tokens=3) as tracer:
            found.append(tracer.result[:, -3:])
    assert torch.equal(found[0], torch.cat(found[1:]))
    (token,) = model.checkpoint.encoder.tokenizer.encode("z", False).ids
    direction = (model.readout.weight[token] - model.readout.weight.mean(0)) / model.readout.gain
    with model.generate(records, max_new_tokens=3) as tracer:
        for _ in tracer.iter[1:3]:
            model.stages[4] = actcache.steer(model.stages[4], direction, 1e4)
        found.append(tracer.result)
    assert [reply[-2:] for reply in model.replies(found[-1])] == ["zz", "zz"]
    assert torch.equal(found[-1][:, -3], found[0][:, 0])


@pytest.mark.filterwarnings("ignore")
def test_the_reply_survives_an_early_stop(loaded):
    model = loaded("llama")
    with model.generate("a cat", max_new_tokens=9) as tracer:
        whole = tracer.result.save()
    unstopped = model.replies()
    with model.generate("a cat", max_new_tokens=9, eos_token_id=whole[0, -9].item()) as tracer:
        for _ in tracer.iter[:9]:
            model.stages[2] = model.stages[2]
    assert model.replies() == model.replies(whole[:, :-8])
    assert model.replies() != unstopped


def test_positions(loaded, images):
    model = loaded("idefics3")
    logits_of(model, [{"prompt": "aé cat", "image": images[0]}, {"text": "é cat!"}])
    ids = model.batch.inputs["input_ids"]

    def said(*roles, **options):
        return [
            model.checkpoint.encoder.tokenizer.decode(row[keep].tolist())
            for row, keep in zip(ids, model.positions(*roles, **options), strict=True)
        ]

    assert (said("user"), said("last"), said(text="é c")) == (["aé cat", "é cat!"], [":", "!"], ["é c"] * 2)
    assert torch.equal(model.positions("image"), ids == model.module.config.image_token_id)
    with pytest.raises(ActcacheError, match="row 1 does not say"):
        said(text="dog")


def test_the_edits_on_plain_tensors():
    torch.manual_seed(0)
    h, (a, b), where = torch.randn(2, 3, 8), torch.randn(2, 8), torch.tensor([[True, False, True]] * 2)
    assert (actcache.ablate(h, torch.stack([a, b])) @ torch.stack([a, b], 1)).abs().max() < 1e-5
    assert torch.equal(actcache.ablate(h, a, where)[:, 1], h[:, 1])
    rest = actcache.ablate(h, torch.stack([a, b]))
    mixed = rest + 2 * a - 5 * b
    swapped = actcache.swap(mixed, a, b)
    assert torch.allclose(swapped, rest - 5 * a + 2 * b, atol=1e-4)
    assert torch.allclose(actcache.swap(swapped, a, b), mixed, atol=1e-4)
    assert torch.allclose(actcache.swap(swapped, a, b, clean=mixed), swapped, atol=1e-4)
    with pytest.raises(ActcacheError, match="while generating"):
        actcache.steer(h[:, :1], a, where=where)
    with pytest.raises(ActcacheError, match="the donor is"):
        actcache.patch(h, h[:, :, 1:], where)


def test_a_text_is_looked_for_within_the_roles_and_as_a_whole_word(loaded):
    model = loaded("llama")
    logits_of(model, {"prompt": "an ant, red or colored"})
    for word in ("ant", "red"):
        first = int(model.positions("user", text=word)[0].nonzero()[0])
        assert "".join(model.batch.tokens[0][first - 1 : first + 3]) == f" {word}"
    with pytest.raises(ActcacheError, match="does not say 'assistant' in those roles"):
        model.positions("user", text="assistant")
