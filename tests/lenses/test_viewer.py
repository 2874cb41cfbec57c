import shutil

import pytest
import torch
from playwright.sync_api import sync_playwright

import actcache
from actcache import ActcacheError
from actcache.lenses import fit_template, fit_tuned, show
from tests.cli.test_commands import run

HOSTILE = "</script><img src=x onerror=\"document.title='hit'\">[/b]$\\x$\x1b"


@pytest.fixture(scope="module")
def lens(text_cache):
    return fit_tuned(text_cache("idefics3"))


@pytest.fixture(scope="module")
def cache(loaded, images):
    return loaded("idefics3").capture({"id": HOSTILE, "prompt": HOSTILE, "image": images[0]})


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page, problems = browser.new_page(offline=True), []
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
        yield page
    assert not problems


def test_the_grid_equals_the_lens(lens, cache):
    grid = show(lens, cache, last=5, words=["q"])
    assert (grid.stages, [reading.lens.name for reading in grid.readings]) == (
        [0, 1, 2, 3, 4],
        ["tuned lens", "logit lens"],
    )
    logits, final = lens(cache.states(2)[-5:], 2), cache.readout(cache.states(4)[-5:])
    ours, theirs = (torch.distributions.Categorical(logits=each) for each in (logits, final))
    expected = {
        "probability": ours.probs.amax(1),
        "entropy": ours.entropy(),
        "kl": torch.distributions.kl_divergence(theirs, ours),
    }
    assert all(
        torch.allclose(torch.tensor(grid.readings[0].measures[name][2]), value, atol=1e-5)
        for name, value in expected.items()
    )
    column = lens.tokenizer.token_to_id("q")
    assert grid.readings[0].ranks["q"][2].tolist() == [
        row.tolist().index(column) + 1 for row in logits.argsort(descending=True)
    ]
    with pytest.raises(ActcacheError, match="not one of the tuned lens's"):
        show(lens, cache, words=["several"])


def test_the_page_in_a_browser(lens, cache, page, tmp_path):
    show(lens, cache).save(tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    assert HOSTILE in page.text_content("#prompt")
    assert (page.locator("img").count(), page.evaluate("document.images[0].naturalWidth")) == (1, 64)
    assert page.title() != "hit"
    cell, h = page.locator("#grid tbody tr").nth(3).locator("td").nth(2), cache.states(1)[2]
    cell.click()
    page.locator("#grid td").first.hover()
    for name, logits in [("tuned lens", lens(h, 1)), ("logit lens", cache.readout(h))]:
        page.select_option("#lens", label=name)
        shown = [float(text) for text in page.locator("#top td + td").all_text_contents()]
        assert shown == pytest.approx(logits.softmax(0).topk(10).values.tolist(), abs=6e-4)
        page.fill("#word", "q")
        assert int(cell.text_content()) == 1 + (logits > logits[lens.tokenizer.token_to_id("q")]).sum()
    page.select_option("#colour", "kl")
    colours = [each.evaluate("cell => cell.style.background") for each in (page.locator("#grid td").first, cell)]
    assert colours[0] == "rgb(246, 250, 253)" != colours[1]
    page.fill("#word", "__proto__")
    assert "no cell's top" in page.text_content("#note")


def test_a_template_lens_in_a_notebook(text_cache, cache, page):
    lens = fit_template(text_cache("idefics3"))
    page.set_content(show(lens, cache, last=3)._repr_html_())
    frame = page.frame_locator("iframe")
    assert frame.locator("#grid td").first.text_content() == lens.top(cache.states(4)[-3], 4).tokens[0]
    assert frame.locator("#colour option").all_text_contents() == ["cosine", "rank of the word"]


def test_the_terminal_and_figures_keep_text_as_text(loaded, tmp_path):
    cache = actcache.extract(loaded("llama"), [{"id": "$\\x$", "text": HOSTILE}], tmp_path / "cache").folder
    shown = run("show", "logit", cache, "--example", "$\\x$", "--last", 9).stdout
    assert ("\x1b" in shown, "\\x1b" in shown) == (False, True)
    for suffix, opening in [("png", b"\x89PNG"), ("pdf", b"%PDF")]:
        run("show", "logit", cache, "-o", tmp_path / f"a.{suffix}", "--last", 9, "--word", "$", "--colour", "$")
        assert (tmp_path / f"a.{suffix}").read_bytes().startswith(opening)
    assert "--overwrite" in run("show", "logit", cache, "-o", tmp_path / "a.png").stderr
    assert "example_id=gone" in run("show", "logit", cache, "--example", "gone").stderr


def test_it_says_when_the_lens_was_fitted_on_the_example(lens, cache, text_cache):
    trained = text_cache("idefics3").select(group=lens.seen.groups[0])
    assert ["fitted on" in show(lens, each, stages=[2, 4]).title for each in (trained, cache)] == [True, False]
