import functools
import random

import numpy as np
import pytest
import transformers
from PIL import Image

import actcache
from actcache.heads.datasets import open_questions, read_queries
from actcache.stats.splits import Origins, split_examples
from actcache.tracing import masks
from tests.families import save_tiny

transformers.logging.disable_progress_bar()
WORDS = ["red", "blue", "cat", "dog", "runs", "sleeps", "under", "over", "the", "a", "quick", "table", "why", "not"]


def sentences(count, seed=0, longest=12):
    rng = random.Random(seed)
    return [{"text": " ".join(rng.choices(WORDS, k=rng.randint(3, longest)))} for _ in range(count)]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a family's tiny model."""
    return functools.cache(lambda family, seed=0: save_tiny(family, tmp_path_factory.mktemp(family), seed))


@pytest.fixture(scope="session")
def loaded(tiny):
    return functools.cache(lambda family, dtype="float32": actcache.load_model(tiny(family), dtype=dtype))


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Paths of noise images. The first two have one size, and so the same placeholder tokens."""
    folder, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    paths = []
    for number, shape in enumerate([(64, 64), (64, 64), (40, 100), (120, 60)]):
        paths.append(str(folder / f"{number}.png"))
        Image.fromarray(rng.integers(0, 256, (*shape, 3), np.uint8)).save(paths[-1])
    return paths


@pytest.fixture(scope="session")
def text_cache(loaded, tmp_path_factory):
    """A read-only cache of 120 sentences, for a family."""

    @functools.cache
    def build(family="llama", dtype="float32"):
        records = [record | {"topic": "abc"[n % 3], "n": n} for n, record in enumerate(sentences(120))]
        return actcache.extract(loaded(family, dtype), records, tmp_path_factory.mktemp("cache"))

    return build


@pytest.fixture(params=["banded", "dense"])
def either_mask(request, monkeypatch):
    """Even a tiny model's rows attend band by band, as long trees do on a CPU; or all at once, as on a GPU."""
    monkeypatch.setattr(masks, "BAND", 8)
    monkeypatch.setattr(masks, "MAX_DENSITY", 1 if request.param == "banded" else 0)


@pytest.fixture
def banded(monkeypatch):
    monkeypatch.setattr(masks, "BAND", 8)
    monkeypatch.setattr(masks, "MAX_DENSITY", 1)


def checked_shapes(model):
    """For each shape of batch so far, whether the fast path equalled a plain forward pass."""
    return model.learnt.get("checked shapes", {})


def split_groups(groups, seed):
    """Of groups that share nothing."""
    return split_examples(Origins.of(groups, [[] for _ in groups]), seed)


def questions_in(data, scratch, **options):
    return read_queries(open_questions(data), scratch, **options)
