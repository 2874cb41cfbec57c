"""An example's tokens, as a person should read them."""

from itertools import groupby
from typing import Any

from actcache.runtime.text.spelling import increments, spell_tokens
from actcache.store.cache import Cache


def describe_tokens(view: Cache, whole: Cache, marks_images: bool) -> list[dict[str, Any]]:
    """Of some of an example's rows. With `marks_images`, an image token's label says that the lens does not know it."""
    ids = whole.tokens["token_id"].to_pylist()
    texts = spell_tokens(whole.tokenizer, ids)
    labels = list(texts)
    start = 0
    for end, added in enumerate(increments(whole.tokenizer, ids), 1):
        if added:
            if end - start > 1 and not added.isascii():  # The bytes of one character, or of a few.
                labels[start:end] = (f"{added} {part}/{end - start}" for part in range(1, end - start + 1))
            start = end
    described = {}
    for token, text, label in zip(whole.tokens.select(["position", "role"]).to_pylist(), texts, labels, strict=True):
        is_unfitted = marks_images and token["role"] == "image"
        described[token["position"]] = token | {"text": text, "label": "unfitted" if is_unfitted else label}
    return [described[position] for position in view.tokens["position"].to_pylist()]


def describe_prompt(whole: Cache) -> list[dict[str, Any]]:
    """An image's patches, and any marks between its tiles, are one piece."""
    rows = whole.tokens.select(["position", "role", "image", "box"]).to_pylist()
    texts = increments(whole.tokenizer, whole.tokens["token_id"].to_pylist())
    pieces = []
    for is_picture, run in groupby(
        zip(rows, texts, strict=True), lambda each: each[0]["role"] in ("image", "delimiter")
    ):
        tokens = list(run)
        firsts = {row["image"]: row["position"] for row, _ in reversed(tokens) if row["box"]}
        if is_picture and firsts:
            pieces += [
                {"position": firsts[image], "role": "image", "text": f"[image {image}]"} for image in sorted(firsts)
            ]
        else:
            pieces += [{"position": row["position"], "role": row["role"], "text": text} for row, text in tokens]
    return pieces
