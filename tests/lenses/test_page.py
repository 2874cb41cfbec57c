"""The page, as a person uses it, and the maps that it shows."""

import re

import numpy as np
import pytest

from actcache import ActcacheError
from actcache.lenses import fit_tuned, show, word_maps
from actcache.lenses.viewer.page import _with_views
from actcache.tracing.geometry import WHOLE, _between, _grid
from tests.cli.test_commands import run
from tests.lenses.test_viewer import page

__all__ = ["page"]
PROMPT = "Is the cat 中文 😀 a\xa0b?\n" + "Tell me more, and at some length. " * 3


@pytest.fixture(scope="module")
def lens(text_cache):
    return fit_tuned(text_cache("idefics3"))


@pytest.fixture(scope="module")
def cache(loaded, images):
    return loaded("idefics3").capture({"prompt": PROMPT, "image": images[2]}, positions="all")


@pytest.fixture
def opened(page, lens, cache, tmp_path):
    def open_page(**options):
        show(lens, cache, **options).save(tmp_path / "page.html", overwrite=True)
        page.set_viewport_size({"width": 1280, "height": 600})
        page.goto((tmp_path / "page.html").as_uri())
        return page

    return open_page


def top_ten(page):
    return [float(text) for text in page.locator("#top td + td").all_text_contents()]


def view_of(page):
    menus = [page.input_value(f"#{name}") for name in ("lens", "colour", "word")]
    return menus, page.text_content("#place"), top_ten(page), page.locator("#grid td").all_text_contents()


def test_a_map_equals_the_lens(lens, cache, capsys):
    found, _ = word_maps(cache, ["q", "z"], stages=[1, 3])
    patches = cache.select(role="image")
    expected = cache.readout(patches.states(3)).softmax(1)[:, cache.tokenizer.token_to_id("q")].numpy()
    assert np.allclose(found.values[1], expected, atol=1e-6) and found.greatest == found.values.max()
    covering = [n for n, (x0, y0, x1, y1) in enumerate(found.boxes) if x0 < 0.9 < x1 and y0 < 0.1 < y1]
    assert len(covering) == 2 and found.array(3)[4, 90] == pytest.approx(expected[covering].max(), rel=1e-4)
    assert "never fitted" not in found.figure().get_suptitle()
    assert "never fitted" in word_maps(cache, "q", lens=lens)[0].figure().get_suptitle().replace("\n", " ")
    assert "never fitted" in capsys.readouterr().err
    with pytest.raises(ActcacheError, match=r"--positions all|`positions` all"):
        word_maps(cache.exclude(role="image"), "q")


def test_a_map_of_one_of_several_images(loaded, images):
    cache = loaded("idefics3").capture({"prompt": "?", "images": images[:2], "box": "a"}, positions="all")
    with pytest.raises(ActcacheError, match="several images"):
        word_maps(cache, "q")
    first, second = (word_maps(cache, "q", image=number)[0] for number in (0, 1))
    assert word_maps(cache.select(image=1), "q")[0].greatest == second.greatest != first.greatest
    assert len(cache.select(box="a")) == len(cache) > len(cache.select(box=(0, 0, 1, 1)))


@pytest.mark.parametrize("grid", [(2, 3), (3, 3), (6, 3), (6, 6)])
def test_the_whole_view_is_told_from_the_tiles(grid):
    uneven = np.array([0, 0.25, 0.5, 1])
    boxes = [*_between(uneven, uneven), *_grid(WHOLE, *grid)]
    patches = _with_views([{"image": 0, "box": box} for box in boxes])
    assert [patch["coarse"] for patch in patches] == [True] * 9 + [False] * (len(boxes) - 9)


def test_the_brightest_patch_is_one_that_shows(opened):
    page = opened(words=["q"])
    for coarse in (False, True):
        page.set_checked("#coarse", coarse)
        dimming = page.locator(".patch:visible").evaluate_all("all => all.map(each => each.style.background)")
        assert "rgba(8, 16, 40, 0)" in dimming


def test_a_patch_a_token_and_a_cell_mark_each_other(opened, lens, cache):
    page = opened()
    page.locator(".patch").nth(2).hover()
    assert page.locator(".patch").nth(2).evaluate("each => each.classList.contains('chosen')")
    assert page.text_content("#prompt .chosen") == "[image 0]" and page.text_content("tfoot .chosen") == "image 0"
    h = cache.select(role="image").states(2)[2]
    page.locator(".patch").nth(2).click()
    for _ in range(2):
        page.keyboard.press("ArrowDown")
    assert top_ten(page) == pytest.approx(cache.readout(h).softmax(0).topk(10).values.tolist(), abs=6e-4)
    assert "logit lens" in page.text_content("#place") and "logit lens" in page.text_content("#map-caption")
    page.check("#unfitted")
    assert top_ten(page) == pytest.approx(lens(h, 2).softmax(0).topk(10).values.tolist(), abs=6e-4)
    assert "never fitted" in page.text_content("#map-caption")
    page.keyboard.press("Shift+ArrowUp")
    assert page.locator(".patch").first.evaluate("each => each.classList.contains('chosen')")
    page.keyboard.press("Escape")
    page.locator("#prompt span", has_text=re.compile("^T$")).last.hover()
    assert page.text_content("tfoot .chosen") == "T" and not page.locator(".patch.chosen").count()
    page.locator("#grid td.chosen + td").hover()
    assert page.text_content("#prompt .chosen") == "e"


def test_the_address_holds_the_view_and_back_restores_it(opened, tmp_path):
    page = opened()
    page.select_option("#lens", label="logit lens")
    page.select_option("#colour", "entropy")
    page.locator(".patch").nth(3).click()
    expected, address = view_of(page), page.url
    (tmp_path / "other.html").write_text("other")
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    assert view_of(page) == expected
    page.goto((tmp_path / "other.html").as_uri())
    page.goto(address)
    assert view_of(page) == expected and expected[0][:2] == ["logit lens", "entropy"]
    assert opened(words=["q"]).input_value("#word") == "q" and 'probability of "q"' in page.text_content("#map-caption")


def test_the_chosen_cell_stays_put_and_keys_move_it(opened):
    page = opened()
    for _ in range(40):
        page.keyboard.press("ArrowLeft")
    before = page.locator("td.chosen").bounding_box()
    assert 0 < before["x"] < 1280 and "Pinned" in page.text_content("#pin")
    page.select_option("#lens", label="logit lens")
    page.fill("#word", "q")
    assert page.locator("td.chosen").bounding_box() == before
    assert page.locator("#top tr").nth(9).bounding_box()["y"] < 580


def test_the_top_ten_shows_in_a_notebook(page, lens, cache):
    page.set_viewport_size({"width": 900, "height": 700})
    page.set_content(show(lens, cache)._repr_html_())
    frame = page.frame_locator("iframe")
    frame.locator(".patch").first.click()
    assert frame.locator("#top tr").nth(9).bounding_box()["y"] < page.locator("iframe").bounding_box()["height"] - 20


def test_text_is_readable(opened):
    page = opened(last=8)
    assert PROMPT.strip() in page.text_content("#prompt") and page.locator("tfoot th").count() == 1 + 8 + 1
    page = opened()
    labels = page.locator("tfoot th").all_text_contents()
    assert {"中 1/3", "😀 4/4", "\\u00a0 2/2"} <= set(labels) and "\ufffd" not in page.text_content("main")


def test_every_colour_has_contrast(opened):
    page = opened()
    page.select_option("#colour", "kl")
    assert re.fullmatch(r"[\d.]+ \(log scale\)", page.text_content("#darkest"))
    script = """() => Array.from({length: 201}, (_, n) => {
        const cell = document.querySelector("#grid td");
        shade(cell, n / 200);
        return [getComputedStyle(cell).color, getComputedStyle(cell).backgroundColor];
    })"""

    def luminance(colour):
        levels = np.array(re.findall(r"\d+", colour), float) / 255
        return np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4) @ [0.2126, 0.7152, 0.0722]

    shades = [sorted(map(luminance, colours)) for colours in page.evaluate(script)]
    assert min((light + 0.05) / (dark + 0.05) for dark, light in shades) >= 4.5


def test_a_word_may_be_typed_as_the_page_spells_it(opened, lens, cache):
    page = opened()
    logits = lens(cache.states(4)[-1], 4)
    for typed, token in (("\\n", "\n"), ('" "', " "), ('"B"', "B")):
        page.fill("#word", typed)
        column = cache.tokenizer.encode(token, add_special_tokens=False).ids[0]
        assert int(page.text_content("td.chosen")) == 1 + (logits > logits[column]).sum()
    page.fill("#word", "two words")
    assert not any(re.fullmatch(r">\d+", text) for text in page.locator("#grid td").all_text_contents())
    assert "Nothing is measured" in page.text_content("#note")


def test_printing_keeps_colours_and_every_column(opened):
    page = opened()
    page.emulate_media(media="print")
    page.wait_for_selector("#printed td")
    assert page.locator("#printed td").count() == page.locator("#grid td").count()
    assert page.evaluate("getComputedStyle(document.querySelector('#printed td')).printColorAdjust") == "exact"
    assert page.locator("#printed table").last.bounding_box()["width"] < 700


def test_a_long_figure_has_bands_and_a_whole_title(lens, cache):
    grid = show(lens, cache, stages=[4])
    assert len(grid.tokens) > 131 and sum(len(axes.texts) for axes in grid.figure().axes) == len(grid.tokens)
    figure = show(lens, cache, last=1).figure()
    figure.draw_without_rendering()
    assert figure.bbox.containsx(figure.texts[0].get_window_extent().x1)


def test_a_first_look_in_one_command(tiny, images, tmp_path):
    asked = [tiny("idefics3"), "--prompt", "What?", "--image", images[0], "--word", "q"]
    assert "Wrote" in run("show", *asked, "-o", tmp_path / "page.html").output
    assert "q: at most" in run("show", "logit", *asked, "--map", "-o", tmp_path / "map.png").output
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")
    assert "give it a --prompt" in run("show", tiny("idefics3"), "--image", images[0]).output
