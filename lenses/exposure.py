"""What a fit may see, and what it has seen, so that a lens is never scored on its own training data."""

from dataclasses import dataclass, field

from actcache.runtime.splits import Split, split_groups
from actcache.store.cache import Cache


def split_cache(cache: Cache, seed: int) -> Split:
    """A group that is named after its first image is tied to its other images. The user's own groups stand."""
    groups = cache.groups
    named = set(groups)
    return split_groups(groups, seed, (tie for tie in cache.subjects if len(tie) > 1 and tie[0] in named))


@dataclass(frozen=True)
class Exposure:
    groups: list[str] = field(default_factory=list)
    subjects: list[str] = field(default_factory=list)
    """Digests of those groups' images and texts, which another cache may group under other names.

    A digest that is also its group's name is listed there alone.
    """
    test_groups: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, cache: Cache, split: Split) -> "Exposure":
        groups = sorted(split.training + split.validation)
        subjects = {subject for listed in cache.take(cache.in_groups(groups)).subjects for subject in listed}
        return cls(groups, sorted(subjects.difference(groups)), sorted(split.test))

    def __or__(self, other: "Exposure") -> "Exposure":
        groups, subjects = sorted({*self.groups, *other.groups}), sorted({*self.subjects, *other.subjects})
        return Exposure(groups, subjects, sorted({*self.test_groups, *other.test_groups}.difference(groups)))

    def unseen(self, cache: Cache) -> Cache:
        """The fit's own test groups always count: a user's grouping may share an image on purpose."""
        seen = cache.in_groups(self.groups) | cache.about(self.subjects + self.groups)
        return cache.take(~seen | cache.in_groups(self.test_groups))
