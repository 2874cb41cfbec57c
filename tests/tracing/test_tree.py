import numpy as np
import pytest

from actcache.tracing.tree import batch_trees, grow_trees


@pytest.mark.parametrize("seed", range(20))
def test_each_node_is_one_distinct_prefix_of_one_family(seed):
    rng = np.random.default_rng(seed)
    tokens = [rng.choice([0, 256], rng.integers(1, 9)) for _ in range(40)]
    families = [("a", "b", None)[at] for at in rng.integers(0, 3, 40)]
    budget = int(rng.integers(2, 60))
    trees = grow_trees(tokens, families, [9 if family else 0 for family in families], budget)
    batched = [tree for batch in batch_trees(trees, budget, 8) for tree in batch]
    assert sorted(member for tree in batched for member in tree.members) == list(range(40))
    for tree in trees:
        nodes = {
            (node, families[member], tuple(tokens[member][: depth + 1]))
            for member, path in zip(tree.members, tree.paths, strict=True)
            for depth, node in enumerate(path)
        }
        assert sorted(node for node, *_ in nodes) == list(range(tree.size))
        assert len({tuple(prefix) for _, *prefix in nodes}) == tree.size
        assert len({families[member] for member in tree.members}) == 1
        assert len(tree.members) == 1 or families[tree.members[0]] is not None


def test_a_shared_prefix_is_paid_for_once_and_a_tree_is_capped():
    tokens = [np.r_[np.arange(100), [number] * 10] for number in range(200, 212)]
    assert [tree.size for tree in grow_trees(tokens, ["image"] * 12, [110] * 12, budget=2048)] == [220]
    assert [tree.size for tree in grow_trees(tokens, ["image"] * 12, [110] * 12, budget=100)] == [160, 160]


def test_a_prompt_shares_nothing_after_its_fork():
    (tree,) = grow_trees([np.arange(10)] * 3, [""] * 3, [10, 6, 10], budget=100)
    assert [len(np.intersect1d(tree.paths[1], tree.paths[other])) for other in (0, 2)] == [6, 6]
