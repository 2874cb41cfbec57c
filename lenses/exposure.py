"""What a fit may see, and what it has seen, so that a lens is never scored on its own training data."""

from dataclasses import dataclass, field

from actcache.runtime.splits import Split, split_examples
from actcache.store.cache import Cache


def split_cache(cache: Cache, seed: int) -> Split:
    return split_examples(cache.example_groups, cache.subjects, seed)


@dataclass(frozen=True)
class Exposure:
    groups: list[str] = field(default_factory=list)
    subjects: list[str] = field(default_factory=list)
    """Digests of those groups' images and texts, which another cache may group under other names.

    A digest that is also its group's name is listed there alone.
    """
    test_groups: list[str] = field(default_factory=list)
    shared: list[str] = field(default_factory=list)
    """The digests that the test groups have too: a user's grouping may share an image on purpose."""

    @classmethod
    def of(cls, cache: Cache, split: Split) -> "Exposure":
        groups = sorted(split.training + split.validation)
        seen, tested = (set(cache.take(cache.in_groups(side)).distinct_subjects) for side in (groups, split.test))
        return cls(groups, sorted(seen.difference(groups)), sorted(split.test), sorted(seen & tested))

    def __or__(self, other: "Exposure") -> "Exposure":
        groups, subjects = sorted({*self.groups, *other.groups}), sorted({*self.subjects, *other.subjects})
        tested = sorted({*self.test_groups, *other.test_groups}.difference(groups))
        return Exposure(groups, subjects, tested, sorted({*self.shared, *other.shared}))

    def unseen(self, cache: Cache) -> Cache:
        """The fit's own test groups always count. Their names alone prove nothing, since other data may reuse them."""
        seen = cache.in_groups(self.groups) | cache.about(self.subjects + self.groups)
        return cache.take(~seen | (cache.in_groups(self.test_groups) & cache.about(self.shared)))
