"""Updates and heads, beside the stages."""

import pytest
import torch

import actcache
from actcache import ActcacheError
from tests.checkpoints import altered
from tests.cli.test_commands import run
from tests.conftest import sentences
from tests.extraction.test_replies import records_for
from tests.families import TEXT_FAMILIES, VISION_FAMILIES
from tests.patching.brute import Brute
from tests.plain import relative_error
from tests.test_ranks import write_data

EVERY_SITE = ["stage", "attention", "mlp", "head"]


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, *VISION_FAMILIES])
def test_every_site_equals_a_hooked_pass_and_the_updates_sum_to_the_next_stage(family, loaded, tiny, images):
    records = records_for(family, images)[:4]
    cache, brute = loaded(family).capture(records, sites=EVERY_SITE, positions="all"), Brute(tiny(family))
    sites = [(site, layer) for site in EVERY_SITE for layer in range(4)]
    expected = [brute.read(brute.inputs(record), sites) for record in records]
    for site, layer in sites:
        stored = cache.states(layer, site=site).flatten(1)
        assert relative_error(stored, torch.cat([each[site, layer] for each in expected])) < 1e-4
    assert cache.states(-1, site="head").shape == (len(cache), 2, 16)
    for layer in range(4):
        # Qwen3-VL adds image features after its first layers.
        view = cache.exclude(role="image") if family == "qwen3_vl" and layer < 2 else cache
        total = sum(view.states(layer, site=site) for site in EVERY_SITE[:3])
        assert relative_error(total, view.states(layer + 1)) < 1e-4


def test_heads_of_another_width_and_of_some_layers(loaded, tiny):
    cache = loaded("qwen3_5").capture("a cat", sites="stage,head")
    brute = Brute(tiny("qwen3_5"))
    expected = brute.read(brute.inputs({"text": "a cat"}), [("head", 3), ("stage", 3)])
    assert cache.sites["head"] == actcache.preview(tiny("qwen3_5"), ["a cat"], sites="head").sites["head"] == [1, 3]
    assert relative_error(cache.states(3, site="head").flatten(1), expected["head", 3]) < 1e-4
    assert relative_error(cache.states(3), expected["stage", 3]) < 1e-4


def test_a_replys_sites(loaded):
    model = loaded("gemma2")
    with model.generate({"prompt": "Why?"}, max_new_tokens=5):
        pass
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": model.replies()[0]}]
    expected = model.capture({"messages": chat}, sites=EVERY_SITE)
    found = model.capture({"prompt": "Why?"}, sites=EVERY_SITE, generate=5)
    assert all(relative_error(found.states(2, site=s), expected.states(2, site=s)) < 1e-4 for s in EVERY_SITE)


@pytest.mark.parametrize("store", ["exact", "int8"])
def test_every_command_knows_them(store, tiny, tmp_path):
    data = write_data(tmp_path / "data.jsonl", sentences(200, longest=20))
    model, out = altered(tiny("llama"), tmp_path / "model"), tmp_path / "cache"
    options = ["--sites", "mlp,head", "--stages", "1-2", "--store", store]
    assert "stages 4, head 1-2, mlp 1-2" in run("extract", model, data, "--dry-run", *options).output
    assert "stages 4, head 1-2, mlp 1-2" in run("extract", model, data, "-o", out, *options).output
    size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    assert actcache.preview(model, data, sites="mlp,head", stages="1-2", store=store).bytes == pytest.approx(
        size, rel=0.15
    )
    assert "layers 1-2" in run("info", out).output
    assert "another sites" in run("extract", model, data, "-o", out, *options, "--sites", "mlp").output
    assert "stages 4, head 2" in run("copy", out, tmp_path / "copy", "--sites", "head", "--stages", 2).output
    cache = actcache.open(out)
    heads = cache.states(2, site="head")
    assert torch.equal(actcache.open(tmp_path / "copy").states(2, site="head"), heads)
    assert all(torch.equal(states, heads[rows]) for rows, states in cache.batches(2, 1000, site="head"))
    damaged = next(out.glob("parts/*/mlp.scales/c.1.*" if store == "int8" else "parts/*/mlp/c.1.*"))
    damaged.write_bytes(damaged.read_bytes()[::-1])
    assert f"{damaged.parent.name}/{damaged.name} fails its checksum" in run("verify", out).output
    with pytest.raises(ActcacheError, match="no site 'attention', only stage, head, mlp"):
        cache.states(1, site="attention")
    with pytest.raises(ActcacheError, match="head -1 does not exist"):
        cache.states(-1, site="head")


def test_sites_that_are_not_there_are_refused(loaded):
    with pytest.raises(ActcacheError, match="choose from"):
        loaded("llama").capture("a", sites="heads")
    with pytest.raises(ActcacheError, match="after the last layer"):
        loaded("llama").capture("a", sites="mlp", stages=-1)
    with pytest.raises(ActcacheError, match="no attention heads"):
        loaded("mamba").capture("a", sites="head")
