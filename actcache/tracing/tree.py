"""The prefix tree: prompts that start alike, flattened into one row in which each distinct prefix occurs once.

    [image] What colour? A. red          tokens:  [image] What colour? A. red blue
    [image] What colour? A. blue         parents:  -      0    1       2  3   3

A node keeps the position that it has in its prompts and attends to its ancestors, so its state is the one that
each of those prompts would give it alone. This module is the arithmetic, and knows nothing of models.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

# A prompt joins a tree only if that saves this share of its tokens: a mask makes attention dearer.
MIN_SHARED = 0.25
BRANCH_TOKENS = 1024


@dataclass
class Tree:
    members: list[int] = field(default_factory=list)
    """The prompts in this row."""
    paths: list[np.ndarray] = field(default_factory=list)
    """For each member, the node of each of its tokens."""
    size: int = 0

    def add(self, member: int, length: int, shared: int) -> None:
        """Add a prompt whose first `shared` tokens are those of the member before it."""
        trunk = self.paths[-1][:shared] if shared else np.arange(0)
        self.members.append(member)
        self.paths.append(np.concatenate([trunk, np.arange(self.size, self.size + length - shared)]))
        self.size += length - shared


def grow_trees(
    tokens: Sequence[np.ndarray], images: Sequence[Hashable], forks: Sequence[int], budget: int
) -> list[Tree]:
    """Put every prompt in a tree.

    Args:
        tokens: Each prompt's ids.
        images: What stands for each prompt's images, whose placeholders have the same id whatever they show.
        forks: For each prompt, the position from which it shares nothing.
        budget: The most tokens in a batch.
    """
    ranks = {key: rank for rank, key in enumerate(dict.fromkeys(images))}
    # In sorted order, a prompt's longest common prefix with any earlier one is that with its neighbour.
    order = sorted(range(len(tokens)), key=lambda member: (ranks[images[member]], tokens[member].tobytes()))
    trees: list[Tree] = []
    for previous, member in zip([None, *order], order, strict=False):
        length = len(tokens[member])
        shared = 0
        if previous is not None and images[member] == images[previous]:
            shared = min(common_prefix(tokens[previous], tokens[member]), forks[previous], forks[member])
            room = length + min(budget // 2, max(BRANCH_TOKENS, length))  # Dense attention is quadratic.
            if shared < MIN_SHARED * length or trees[-1].size + length - shared > room:
                shared = 0
        if not shared:
            trees.append(Tree())
        trees[-1].add(member, length, shared)
    return trees


def batch_trees(trees: list[Tree], budget: int, max_padding: float) -> Iterator[list[Tree]]:
    """Rows of like size together, longest first, so that a lack of memory shows at once."""
    batch: list[Tree] = []
    for tree in sorted(trees, key=lambda tree: -tree.size):
        cells = (len(batch) + 1) * batch[0].size if batch else 0
        padding = cells - tree.size - sum(row.size for row in batch)
        if batch and (cells > budget or padding > max_padding):
            yield batch
            batch = []
        batch.append(tree)
    if batch:
        yield batch


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
