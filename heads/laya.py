"""A Laya head on its backbone (the design of Laya Vision, thaitea/laya-vision): logits, and typed answers."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from actcache.data.images import ImageFinder
from actcache.data.sources import Data
from actcache.heads.datasets import Item, open_questions, parse_questions, read_items
from actcache.heads.fitted import Training
from actcache.heads.network import Network
from actcache.heads.questions import Question, State
from actcache.heads.reading import Edit, RowReader, Shown
from actcache.heads.sequences import Layout, Sequences, describe_truncation, option_orders
from actcache.heads.settings import TYPES, HeadSettings
from actcache.runtime.errors import ActcacheError, blaming, require_positive
from actcache.runtime.folders import Location
from actcache.runtime.progress import progress
from actcache.runtime.scratch import scratch_folder
from actcache.tracing.backbone import Backbone
from actcache.tracing.features import ImageFeatures

ROWS_AT_ONCE = 64
BUCKETS = {2: "2", 5: "3-5", 10: "6-10", math.inf: "11+"}
Order = Sequence[int]


class TruncationError(ActcacheError, ValueError):
    """A question does not fit its budgets, and `strict` forbids cutting it."""


class Head:
    def __init__(self, backbone: Backbone, settings: HeadSettings) -> None:
        checkpoint = backbone.checkpoint
        if checkpoint.masked and settings.option_attention:
            raise ActcacheError(f"{checkpoint.name} attends both ways everywhere, so it takes no option_attention")
        self.settings = replace(
            settings, option_attention=None if checkpoint.masked else settings.option_attention or "block"
        )
        self.backbone, self.sequences = backbone, Sequences(checkpoint.encoder, settings, checkpoint.masked)
        self.reader = RowReader(backbone, self.sequences, self.settings.option_attention)
        self.network = Network(checkpoint.width, settings.head_layers, settings.dropout).to(backbone.device).eval()
        self.training, self.history = Training(), list[dict[str, Any]]()
        self.tuned: dict[str, Tensor] = {}
        """The backbone's parameters that training changed, in float32."""
        self.source: dict[str, Any] = {"id": checkpoint.name, "revision": checkpoint.revision}
        """Where the backbone's other weights come from."""
        self.location: str | None = None

    def __repr__(self) -> str:
        return f"<Laya head on {self.source['id']}>"

    def save(self, location: Location, *, overwrite: bool = False) -> None:
        from actcache.heads.files import save

        save(self, location, overwrite)

    def predict(
        self, state: Any, questions: Mapping[str, Any], n_permutations: int = 1, **options: Any
    ) -> dict[str, Any]:
        """Answer `questions`, a map from id to question, about one state. See `answer` for the options."""
        return self.predict_batch([(state, questions)], n_permutations, **options)[0]

    def predict_batch(
        self, requests: Iterable[tuple[Any, Mapping[str, Any]]], n_permutations: int = 1, **options: Any
    ) -> list[dict[str, Any]]:
        """`predict` for several pairs of state and questions, which go through the model together."""
        with scratch_folder() as scratch:
            finder = ImageFinder(scratch)
            parsed = [(State.parse(state, finder), parse_questions(questions)) for state, questions in requests]
            asked = [[Item(state, each, name=name) for name, each in questions.items()] for state, questions in parsed]
            return list(self.answer(asked, n_permutations, **options))

    def answer(
        self,
        requests: list[list[Item]],
        n_permutations: int = 1,
        *,
        strict: bool = False,
        temperature: float | Mapping[str, float] | None = None,
        edit: Edit | None = None,
    ) -> Iterator[dict[str, Any]]:
        """`strict` refuses to truncate. `temperature` overrides the head's. `edit` runs within each trace."""
        require_positive(n_permutations=n_permutations)
        given = (
            dict(temperature)
            if isinstance(temperature, Mapping)
            else dict.fromkeys(TYPES if temperature is not None else (), temperature)
        )
        if given.keys() - set(TYPES) or not all(value is not None and 0 < value < math.inf for value in given.values()):
            raise ActcacheError(f"temperature is a positive number, or a map to such numbers from {', '.join(TYPES)}")
        features = ImageFeatures(self.backbone, lasting=True)
        pairs = [(item, order) for items in requests for item in items for order in _orders(item, n_permutations)]
        found = self.stream(pairs, features, strict=strict, edit=edit)
        for items in requests:
            answers, temperatures, ids = {}, {}, []
            for item in items:
                orders, layout = _orders(item, n_permutations), self.lay_out(item, features, strict)
                temperatures[item.name] = given.get(item.question.type) or self.temperature(item.question)
                logits = torch.stack(list(islice(found, len(orders)))).mean(0) / temperatures[item.name]
                answers[item.name] = _answer(item.question, logits.softmax(0).tolist(), layout)
                ids += [layout.row(order).ids for order in orders]
            usage = {"input_tokens": sum(map(len, ids)), "output_tokens": 0, "images": len(items[0].state.images)}
            provenance = self._provenance(ids) | {"n_permutations": n_permutations, "temperatures": temperatures}
            yield {"model": "laya-vlm", "answers": answers, "usage": usage, "provenance": provenance}

    def temperature(self, question: Question) -> float:
        bucket = next(name for most, name in BUCKETS.items() if len(question.names) <= most)
        known = self.training.temperatures
        return max(known.get(f"{question.type}:{bucket}", known[question.type]), 1e-3)

    def lay_out(self, item: Item, features: ImageFeatures, strict: bool = False) -> Layout:
        with blaming(item.source or f"question {item.name!r}"):
            layout = self.sequences.lay_out(features.processed([item.state.images])[0], item.state.text, item.question)
        if strict and layout.truncated:
            place = f" ({item.source})" * bool(item.source)
            raise TruncationError(
                f"question '{item.name}' would be truncated: {describe_truncation(layout.truncated)}{place}"
            )
        return layout

    def show(self, item: Item, order: Order, features: ImageFeatures, strict: bool = False) -> Shown:
        return Shown(item.state.images, self.lay_out(item, features, strict).row(order))

    def logits(
        self,
        pairs: Sequence[tuple[Item, Order]],
        features: ImageFeatures,
        *,
        strict: bool = False,
        edit: Edit | None = None,
    ) -> Float[Tensor, "rows options"]:
        """For each item shown in an order, its logits in the labels' own order, with gradients and no temperature."""
        with suppress(ActcacheError):  # The tower takes them together. A bad one is then named below, with its row.
            features.processed([item.state.images for item, _ in pairs])
        shown = [self.show(item, order, features, strict) for item, order in pairs]
        device = self.backbone.device
        h = pad_sequence(self.reader.read(shown, features, edit), batch_first=True).to(device)
        padding = torch.arange(h.shape[1]) >= torch.tensor([[len(row.ids)] for _, row in shown])
        markers = pad_sequence([torch.from_numpy(row.markers) for _, row in shown], batch_first=True, padding_value=-1)
        types = torch.tensor([TYPES.index(item.question.type) for item, _ in pairs])
        with torch.autocast(device.type, torch.bfloat16, enabled=h.dtype == torch.bfloat16):
            return self.network(h, padding.to(device), types.to(device), markers.to(device))

    def stream(self, pairs: Sequence[tuple[Item, Order]], features: ImageFeatures, **options: Any) -> Iterator[Tensor]:
        """The logits of any number of pairs, without gradients. Neighbours that share a state share its prefix."""
        with progress("ask", len(pairs), "rows") as advance:
            for start in range(0, len(pairs), ROWS_AT_ONCE):
                some = pairs[start : start + ROWS_AT_ONCE]
                with torch.no_grad():
                    logits = self.logits(some, features, **options).cpu()
                advance(len(some))
                yield from (row[: len(order)] for row, (_, order) in zip(logits, some, strict=True))

    def _provenance(self, rows: list[np.ndarray]) -> dict[str, Any]:
        spelt = (len(ids).to_bytes(8, "little") + ids.astype("<i4").tobytes() for ids in rows)
        return {
            "prompt_format_version": "1",
            "checkpoint": {"id": self.location, "revision": None},
            "backbone": {name: self.source[name] for name in ("id", "revision")},
            "dtype": {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}[self.backbone.checkpoint.dtype],
            "device": str(self.backbone.device),
            **VERSIONS,
            "readout": "mask" if self.sequences.masked else "terminator",
            "option_attention": self.settings.option_attention or "causal",
            "input_ids_sha256": hashlib.sha256(b"".join(spelt)).hexdigest(),
            "n_rows": len(rows),
        }


VERSIONS = {name: version(name) for name in ("torch", "transformers")}


def predict_file(head: Head, data: Data, n_permutations: int = 1, **options: Any) -> Iterator[dict[str, Any]]:
    """A result for each record, with its `id`. The options are those of `Head.answer`."""
    with scratch_folder() as scratch:
        items = read_items(open_questions(data), scratch, labelled=False)
        requests = [list(together) for _, together in groupby(items, lambda item: item.source)]
        for asked, result in zip(requests, head.answer(requests, n_permutations, **options), strict=True):
            yield {"id": asked[0].record_id} | result


def _orders(item: Item, count: int) -> list[tuple[int, ...]]:
    return option_orders(len(item.question.names), count)


def _answer(question: Question, p: list[float], layout: Layout) -> dict[str, Any]:
    entropy = -sum(value * math.log(value) for value in p if value > 0)
    confidence = round(min(max(1 - entropy / math.log(len(p)), 0), 1), 4) if len(p) > 1 else 1.0
    spread = {
        "probabilities": {name: round(value, 4) for name, value in zip(question.names, p, strict=True)},
        "confidence": confidence,
    }
    fields: dict[str, Any]
    if question.type == "choice":
        fields = {"choice": question.names[p.index(max(p))]} | spread
    elif question.type == "score":
        score = round(sum(level * value for level, value in enumerate(p)), 4)
        fields = {"score": score, "legend": dict(zip(question.names, question.descriptions, strict=True))} | spread
    else:
        fields = {"noul": round(p[1], 4), "confidence": round(max(p), 4)}
    return {"type": question.type} | fields | ({"truncated": layout.truncated} if layout.truncated else {})
