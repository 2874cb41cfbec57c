"""Published findings, on real weights."""

import random

import pyarrow.compute as pc
import pytest

import actcache
from tests.patching.brute import branched

pytestmark = pytest.mark.real
NAMES = ["Mary", "John", "Tom", "James", "Dan", "Sid", "Martin", "Amy", "Anna", "Paul", "Sarah", "Mark"]
# Wang et al., 2022 (arXiv:2211.00593), figure 2: the heads of GPT-2 small that act at the last token.
NAME_MOVERS = {(9, 9), (9, 6), (10, 0)}
S_INHIBITORS = {(7, 3), (7, 9), (8, 6), (8, 10)}
NEGATIVE_NAME_MOVERS = {(10, 7), (11, 10)}


def indirect_object_pairs(count):
    rng = random.Random(0)
    for _ in range(count):
        first, second = rng.sample(NAMES, 2)
        place, thing = rng.choice(["store", "park", "school", "office"]), rng.choice(["drink", "ball", "book", "ring"])
        text = f"When {first} and {second} went to the {place}, {{}} gave a {thing} to"
        yield {"recipient": text.format(second), "donor": text.format(first), "answers": [first, second]}


def test_the_heads_of_the_indirect_object_circuit_come_out_on_top():
    model = actcache.load_model("openai-community/gpt2", dtype="float32")
    result = actcache.patching.study(model, list(indirect_object_pairs(12)), sites="head")
    ranked = result.settings["ranked_heads"]
    assert set(ranked[:4]) <= NAME_MOVERS | S_INHIBITORS
    assert {(9, 9), *S_INHIBITORS} <= set(ranked[:8])
    assert set(ranked[-2:]) == NEGATIVE_NAME_MOVERS
    direct = result.direct_means.sort_by([("logit", "descending")]).to_pylist()
    assert {(row["layer"], row["head"]) for row in direct[:3]} == NAME_MOVERS
    (four,) = result.top_heads.filter(pc.field("k") == 4).to_pylist()
    assert four["ci_low"] > four["random_mean"]
    assert branched(model)
