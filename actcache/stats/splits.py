"""Training, validation and test sets, with nothing on two sides.

Every example has a group, and subjects: digests of its images, its document, or else its whole text. Groups that share
a subject, directly or through others, form a cluster. Splits, folds and resamples all take whole clusters.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actcache.runtime.errors import ActcacheError
from actcache.runtime.hashes import digest

HELD_OUT_SHARE = 0.1
FEWEST_CLUSTERS = 3


@dataclass(frozen=True)
class Origins:
    """Where some examples come from. These are Arrow arrays, since a corpus has millions of passages."""

    groups: pa.Array
    subjects: pa.ListArray

    @classmethod
    def of(cls, groups: Sequence[str], subjects: Sequence[Sequence[str]]) -> "Origins":
        return cls(pa.array(groups, pa.string()), pa.array(subjects, pa.list_(pa.string())))

    def __len__(self) -> int:
        return len(self.groups)

    def in_groups(self, groups: Sequence[str]) -> np.ndarray:
        """For each example, whether its group is one of these."""
        return _is_in(self.groups, groups)

    def about(self, subjects: Sequence[str]) -> np.ndarray:
        """For each example, whether it has one of these subjects."""
        found = np.zeros(len(self), bool)
        found[self._owners()[_is_in(self.subjects.flatten(), subjects)]] = True
        return found

    def subjects_of(self, groups: Sequence[str]) -> list[str]:
        """The distinct subjects of the examples in these groups."""
        return pc.unique(self.subjects.filter(self.in_groups(groups)).flatten()).to_pylist()

    def clusters(self) -> dict[str, str]:
        """For each group, the name of its cluster: the first, alphabetically, of the groups that it is tied to."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        # One graph of names, in which an edge joins an example's group to each of its subjects.
        names = pa.concat_arrays([self.groups, self.subjects.flatten()]).dictionary_encode()
        group_nodes, subject_nodes = np.split(names.indices.to_numpy(), [len(self)])
        edges = group_nodes[self._owners()], subject_nodes
        graph = coo_array((np.ones(len(subject_nodes), bool), edges), shape=(len(names.dictionary),) * 2)
        _, component_of = connected_components(graph, directed=False)
        nodes = np.unique(group_nodes)
        groups = zip(names.dictionary.take(nodes).to_pylist(), component_of[nodes].tolist(), strict=True)
        firsts: dict[int, str] = {}
        return {group: firsts.setdefault(component, group) for group, component in sorted(groups)}

    def _owners(self) -> np.ndarray:
        """For each entry of the flattened subjects, its example."""
        return np.repeat(np.arange(len(self)), self.subjects.value_lengths().to_numpy())


class Split(NamedTuple):
    """The names of the groups on each side."""

    training: list[str]
    validation: list[str]
    test: list[str]


def split_examples(origins: Origins, seed: int, by_group: bool = False) -> Split:
    """Order the clusters by a seeded hash, and cut off a tenth for testing and a tenth for validation.

    With `by_group`, each group is a cluster of its own, and so an image or a text may be on several sides.
    """
    groups = sorted(pc.unique(origins.groups).to_pylist())
    cluster_of = {group: group for group in groups} if by_group else origins.clusters()
    members = defaultdict(list)
    for group in groups:
        members[cluster_of[group]].append(group)
    if len(members) < FEWEST_CLUSTERS:
        raise _too_few(len(groups), len(members))
    ranked = sorted(members, key=lambda name: digest(f"{seed}:{name}".encode()))
    held = max(1, round(HELD_OUT_SHARE * len(ranked)))  # Ranks, unlike thresholds, leave no side empty.

    def groups_of(clusters: list[str]) -> list[str]:
        return [group for cluster in clusters for group in members[cluster]]

    return Split(
        training=groups_of(ranked[2 * held :]),
        validation=groups_of(ranked[held : 2 * held]),
        test=groups_of(ranked[:held]),
    )


def _is_in(values: pa.Array, wanted: Sequence[str]) -> np.ndarray:
    return pc.is_in(values, pa.array(wanted, pa.string())).to_numpy(zero_copy_only=False)


def _too_few(groups: int, clusters: int) -> ActcacheError:
    need = f"a fit needs at least {FEWEST_CLUSTERS} groups (training, validation, test)"
    if groups < FEWEST_CLUSTERS:
        return ActcacheError(
            f"{need} and these examples form {groups}; add images or documents, or give the records a finer "
            "`group` column and pass --split-by-group"
        )
    return ActcacheError(
        f"{need}, and these {groups:,} share images, documents or texts, which ties them into {clusters}; add data, "
        "or pass --split-by-group to let those be on several sides"
    )
