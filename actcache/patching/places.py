"""Where a patch goes in the recipient, and where it comes from in the donor.

Single positions are aligned from the end. A group's tokens are aligned in order, if both prompts have as many. What
cannot be aligned is left out, with its cause.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from actcache.patching.groups import BUILT_IN, PARTS, QUARTERS, region_boxes, span_texts, token_groups
from actcache.runtime.errors import ActcacheError
from actcache.runtime.options import suggestion
from actcache.runtime.text.roles import IMAGE
from actcache.tracing.prompts import Prompt
from actcache.tracing.tokenizer import SafeTokenizer

POSITION = re.compile(r"-?[0-9]{1,9}")
OF_POSITIONS = ("each", "text")
# As a share of the image. Padding moves boxes by less, between pictures of nearly one shape.
SAME_PLACE = 0.03


class Place(NamedTuple):
    name: str
    """`last`, a group's name, or a position in the recipient."""
    recipient: np.ndarray
    donor: np.ndarray


class Alignment(NamedTuple):
    places: list[Place]
    unaligned: dict[str, str]
    """The cause, for each place that is left out."""


def require_known(option: str, names: Sequence[str], spans: Collection[str], others: Collection[str] = ()) -> None:
    """Check that each name is a group, a position, or one of `others`."""
    known = [*others, *BUILT_IN, *spans]
    for name in names:
        if name not in known and not POSITION.fullmatch(name):
            raise ActcacheError(f"--{option} has no group {name!r}", suggestion(name, known))


def align(recipient: Prompt, donor: Prompt, names: Sequence[str], tokenizer: SafeTokenizer) -> Alignment:
    """`names` are the entries of `positions`."""
    alignment = Alignment([], {})
    ours: dict[str, np.ndarray] = {"last": np.array([len(recipient) - 1])}
    theirs: dict[str, np.ndarray] = {"last": np.array([len(donor) - 1])}
    if any(name not in ("last", *OF_POSITIONS) and not POSITION.fullmatch(name) for name in names):
        ours = token_groups(recipient, tokenizer)
        theirs = token_groups(donor, tokenizer)
    causes = _position_causes(recipient, donor)
    for name in dict.fromkeys(_expand(names, recipient, donor, ours.keys() | theirs.keys())):
        if not POSITION.fullmatch(name):
            place = Place(name, ours.get(name, np.arange(0)), theirs.get(name, np.arange(0)))
            cause = _group_cause(place) or _region_cause(place, recipient, donor)
        else:
            position = np.array([int(name)])
            place = Place(name, position, position + len(donor) - len(recipient))
            inside = 0 <= int(name) < len(recipient)
            cause = causes[int(name)] if inside else "the recipient has no such position"
        if cause:
            alignment.unaligned[name] = cause
        else:
            alignment.places.append(place)
    return alignment


def from_start(name: str, prompt: Prompt) -> str:
    """A position as it counts from 0, if the prompt has it."""
    number = int(name)
    return str(number + len(prompt) if -len(prompt) <= number < 0 else number)


def _expand(names: Sequence[str], recipient: Prompt, donor: Prompt, present: Collection[str]) -> Iterator[str]:
    for name in names:
        if name in OF_POSITIONS:
            yield from map(str, recipient.positions("all" if name == "each" else "text"))
        elif name == "regions":
            yield from region_boxes(recipient.example) | region_boxes(donor.example) or QUARTERS
        elif name == "groups":
            yield from (part for part in PARTS if part in present)
            yield from span_texts(recipient.example) | span_texts(donor.example)
            yield "last"
        else:
            yield from_start(name, recipient) if POSITION.fullmatch(name) else name


def _group_cause(place: Place) -> str:
    if not len(place.recipient) or not len(place.donor):
        return f"the {'donor' if len(place.recipient) else 'recipient'} has no such group"
    if len(place.recipient) != len(place.donor):
        return "the recipient and the donor have different numbers of tokens there"
    return ""


def _region_cause(place: Place, recipient: Prompt, donor: Prompt) -> str:
    """One box may hold as many tokens of a wide picture as of a tall one, and yet in other places."""
    ours, theirs = ((QUARTERS | region_boxes(prompt.example)).get(place.name) for prompt in (recipient, donor))
    if ours is None or theirs is None or not np.array_equal(ours, theirs):
        return ""
    apart = np.abs(recipient.geometry()[1][place.recipient] - donor.geometry()[1][place.donor])
    return "the images are cut into different grids there" if apart.max() > SAME_PLACE else ""


def _position_causes(recipient: Prompt, donor: Prompt) -> list[str]:
    """For each of the recipient's positions, why it has no counterpart; or nothing.

    Where texts of unequal length follow an image, counting from the end would pair one piece of it with another.
    """
    ours = (recipient.roles == IMAGE)[::-1]
    theirs = (donor.roles == IMAGE)[::-1]
    shared = min(len(ours), len(theirs))
    same_kind = ours[:shared] == theirs[:shared]
    same_piece = (ours.cumsum()[:shared] == theirs.cumsum()[:shared]) & (ours.sum() == theirs.sum())
    aligned = same_kind & (same_piece | ~ours[:shared])
    causes = ["" if fits else "the images do not line up from the end" for fits in aligned]
    causes += ["the donor is shorter"] * (len(ours) - shared)
    return causes[::-1]
