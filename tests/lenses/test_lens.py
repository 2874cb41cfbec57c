"""What holds for every kind of lens, as a notebook user meets it."""

import pytest
import torch

from actcache import ActcacheError
from actcache.lenses import Moments, TemplateLens, evaluate, fit_template, fit_tuned, show


@pytest.fixture(scope="module", params=[fit_tuned, fit_template])
def lens(request, text_cache):
    return request.param(text_cache(), stages=[1, -2])


def test_a_negative_stage_counts_back_from_the_final_one(lens, text_cache):
    cache, h = text_cache(), torch.randn(3, 32)
    assert lens.stages == [1, 3]
    assert torch.equal(lens(h, -2), lens(h, 3))
    assert lens.top(h, -2).tokens == lens.top(h, 3).tokens
    assert torch.equal(lens.direction(5, -2), lens.direction(5, 3))
    assert evaluate(lens, cache, stages=-2).stages == evaluate(lens, cache, stages=3).stages
    assert show(lens, cache, stages="-4,-2").stages == [1, 3]


def test_moments_take_negative_stages_too(text_cache):
    moments = Moments.expecting([20, 20], 32)
    moments.add(torch.randn(40, 32), [0, 1] * 20)
    lens = TemplateLens.from_moments({-1: moments}, ["cat", "dog"], like=text_cache())
    assert lens.stages == [4]
    assert lens.moments(-1) is moments
    assert repr(moments) == "<Moments of 2 words, 32 wide, after 40 passages>"


def test_a_direction_takes_an_id_from_top(lens):
    column = lens.columns_of("a")[0]
    assert torch.equal(lens.direction(torch.tensor(column), 3), lens.direction("a", 3))
    for wrong in (-1, lens.column_count):
        with pytest.raises(ActcacheError, match=f"id {wrong} does not exist"):
            lens.direction(wrong, 3)
    with pytest.raises(ActcacheError, match="whole number"):
        lens.spell(1.5)


def test_reprs_are_a_line_and_completion_shows_no_internals(lens, text_cache):
    grid = show(lens, text_cache())
    for value in (lens, grid, grid.readings, evaluate(lens, text_cache())):
        assert len(repr(value)) < 300 and "\n" not in repr(value)
    for value in (lens, grid):
        assert all(hasattr(value, name) for name in dir(value))
        assert "save" in dir(value)
        assert not {"publish", "measurer", "entries", "shading"} & set(dir(value))


def test_one_word_to_rank_is_not_taken_for_its_letters(text_cache):
    grid = show(fit_template(text_cache(), stages=[1]), text_cache(), words="table")
    assert list(grid.readings[0].ranks) == ["table"]
