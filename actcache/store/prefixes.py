"""A 64-bit digest of all that decides a row's state: its token, and the tokens and images that it attends to.

Rows with equal digests hold the same state, so one of them cannot be held out from a fit that has another. The digest
is a running sum of one scrambled term for each text token and each image. An image's placeholder tokens add nothing,
which lets format 1, whose caches have no digests and seldom those tokens, derive the same values.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actcache.runtime.text.roles import IMAGE, ROLES, TEMPLATE


def prompt_prefixes(
    ids: np.ndarray, roles: np.ndarray, causal: np.ndarray, images: Sequence[str], image_starts: Sequence[int]
) -> np.ndarray:
    """For each position of a whole prompt. `images` are digests, and `image_starts` their first positions."""
    image_terms = np.zeros(len(ids), np.uint64)
    if images:
        image_terms[list(image_starts)] = _image_terms(images)
    return _prefixes(np.arange(len(ids)), ids, roles, causal, image_terms, np.array([len(ids)]))


def derive_prefixes(tokens: pa.Table, examples: pa.Table, kept_positions: str | None) -> np.ndarray:
    """For the rows of a part that stores none. Where some of the text before a row is not stored, it is distinct."""
    counts = examples["rows"].to_numpy()
    starts = np.cumsum(counts) - counts
    positions = tokens["position"].to_numpy()
    roles = pc.index_in(tokens["role"], pa.array(ROLES)).to_numpy()
    after_gap = positions != np.arange(len(positions)) - np.repeat(starts, counts)
    whole = ~after_gap
    image_terms = np.zeros(len(positions), np.uint64)
    if kept_positions in ("text", "all"):  # So every gap is an image.
        whole = np.ones_like(whole)
        sees_images = after_gap | (roles == IMAGE)
        for start, count, images in zip(starts, counts, examples["images"].to_pylist(), strict=True):
            if images:
                image_terms[start + sees_images[start : start + count].argmax()] = _image_terms(images).sum()
    causal = tokens["causal"].to_numpy()
    derived = _prefixes(positions, tokens["token_id"].to_numpy(), roles, causal, image_terms, counts)
    own = np.repeat(_as_numbers(examples["digest"].to_pylist()), counts)
    return np.where(whole, derived, _scramble(own + positions.astype(np.uint64)))


def _prefixes(
    positions: np.ndarray,
    ids: np.ndarray,
    roles: np.ndarray,
    causal: np.ndarray,
    image_terms: np.ndarray,
    counts: np.ndarray,
) -> np.ndarray:
    """For the rows of several examples, `counts` of each, one after another."""
    token_terms = _scramble((positions.astype(np.uint64) << np.uint64(32)) | ids.astype(np.uint64))
    terms = np.where(roles >= TEMPLATE, token_terms, np.uint64(0)) + image_terms
    ends = np.cumsum(counts)
    sums = np.cumsum(terms)
    sums -= np.repeat((sums - terms)[ends - counts], counts)
    # A row that is not causal sees as far as the next row that is.
    stops = np.union1d(np.flatnonzero(causal), ends - 1)
    reach = stops[np.searchsorted(stops, np.arange(len(sums)))]
    return _scramble(sums[reach] + _scramble(token_terms))


def _image_terms(images: Sequence[str]) -> np.ndarray:
    return _scramble(_as_numbers(images) + np.arange(len(images), dtype=np.uint64))


def _as_numbers(digests: Sequence[str]) -> np.ndarray:
    return np.array([int(digest[:16], 16) for digest in digests], np.uint64)


def _scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function (Steele, Lea and Flood, 2014). Its arithmetic wraps around."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
