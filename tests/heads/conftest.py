import functools

import pytest
import torch

from actcache.heads import Head
from actcache.heads.backbones import load_backbone
from actcache.heads.settings import HeadSettings
from actcache.tracing.settings import ModelSettings

CHOICE = {"type": "choice", "instructions": "Which?", "criteria": {"red": None, "blue": "sky", "tan": ""}}
SCORE = {"type": "score", "instructions": "How much?", "criteria": ["no", "some", "a lot", "all"]}
NOUL = {"type": "noul", "instructions": "Is it?", "criteria": {"true": "y", "false": "n"}}
QUESTIONS = {"a": CHOICE, "b": SCORE, "c": NOUL}


def new_head(folder, attention=None, **settings):
    torch.manual_seed(0)
    backbone = load_backbone(folder, ModelSettings(dtype="float32"), None)
    return Head(backbone, HeadSettings(attention, **{"dropout": 0} | settings))


@pytest.fixture(scope="session")
def heads(tiny):
    """Untrained heads, which tests must leave as they are."""
    return functools.cache(lambda family="idefics3", *more, **settings: new_head(tiny(family), *more, **settings))
