"""A Laya head on its backbone, after the design of Laya Vision (thaitea/laya-vision).

    query, order ─► row of tokens ─► last states ─► a logit for each option ─► typed answer
                    sequences.py     reading.py     network.py                 results.py

A query is one question about one state. An order lists its options' indices as the model is shown them. Logits always
come back in the labels' own order.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from itertools import islice
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from actcache.data.images import ImageFinder
from actcache.heads.datasets import Query, parse_questions
from actcache.heads.files import StoredHead, claim_head
from actcache.heads.fitted import Training
from actcache.heads.network import Network
from actcache.heads.questions import Question, State
from actcache.heads.reading import Edit, RowTracer, RowWithImages
from actcache.heads.results import DTYPE_NAMES, describe_answer, digest_ids
from actcache.heads.sequences import Layout, Order, Sequences, describe_truncation, option_orders
from actcache.heads.settings import DEFAULT_ATTENTION, N_PERMUTATIONS, PERMUTATIONS_HELP, TYPES, HeadSettings
from actcache.runtime.errors import ActcacheError, blaming, require_positive
from actcache.runtime.folders import Location
from actcache.runtime.options import checks_options, public_names, with_help
from actcache.runtime.outputs import Draft
from actcache.runtime.progress import progress
from actcache.runtime.scratch import scratch_folder
from actcache.tracing.backbone import Backbone
from actcache.tracing.features import ImageFeatures

ROWS_AT_ONCE = 64
LOWEST_TEMPERATURE = 1e-3
# A published checkpoint may have a temperature for each range of option counts. These are their upper ends and names.
OPTION_RANGES = {2: "2", 5: "3-5", 10: "6-10", math.inf: "11+"}
VERSIONS = {name: version(name) for name in ("torch", "transformers")}
ASKING_HELP = f"""
{PERMUTATIONS_HELP.strip()}
strict: Refuse a question that does not fit its budgets of tokens. By default it is cut, and says so in `truncated`.
temperature: In place of the head's own: one number, or a map from a question's type to a number.
edit: A function of no arguments that runs within each nnsight trace of the decoder, where it may read or change
    `head.backbone.layers`.
"""


class TruncationError(ActcacheError, ValueError):
    """A question does not fit its budgets, and `strict` forbids cutting it."""


class Head:
    """Answers typed questions about images and text. `actcache.heads.train` and `actcache.heads.load` make one.

    `backbone` is the model under it, and `network` its own torch module. `settings` has its shape and budgets,
    `history` an entry for each step of training, and `training` its `temperatures` and what it has `seen`.
    `location` is where it is saved, if it is.

    Example:
        >>> head = actcache.heads.load("runs/head")
        >>> head.predict("It purrs.", {"cat": {"type": "noul", "instructions": "Is it a cat?"}})["answers"]
    """

    PUBLIC = ("predict", "predict_batch", "save", "backbone", "network", "settings", "history", "training", "location")
    __dir__ = public_names

    def __init__(self, backbone: Backbone, settings: HeadSettings) -> None:
        checkpoint = backbone.checkpoint
        if checkpoint.masked and settings.option_attention:
            raise ActcacheError(f"{checkpoint.name} attends both ways everywhere, so it takes no option_attention")
        if not checkpoint.masked and not settings.option_attention:
            settings = replace(settings, option_attention=DEFAULT_ATTENTION)
        self.settings = settings
        self.backbone = backbone
        self.sequences = Sequences(checkpoint.encoder, settings, checkpoint.masked)
        self.tracer = RowTracer(backbone, self.sequences, settings.option_attention)
        self.network = Network(checkpoint.width, settings.head_layers, settings.dropout).to(backbone.device).eval()
        self.training = Training()
        self.history: list[dict[str, Any]] = []
        self.tuned: dict[str, Tensor] = {}
        """The backbone's parameters that training changed, in float32."""
        self.source: dict[str, Any] = {"id": checkpoint.name, "revision": checkpoint.revision}
        """Where the backbone's other weights come from."""
        self.location: str | None = None

    def __repr__(self) -> str:
        return f"<Laya head on {self.source['id']}>"

    @checks_options
    @with_help(asking=ASKING_HELP)
    def predict(
        self,
        state: Any,
        questions: Mapping[str, Any],
        n_permutations: int = N_PERMUTATIONS,
        *,
        strict: bool = False,
        temperature: float | Mapping[str, float] | None = None,
        edit: Edit | None = None,
    ) -> dict[str, Any]:
        """Answer questions about one state. The result has `answers`, by question id, `usage` and `provenance`.

        Args:
            state: A text, an image, or a dict whose `image` and `images` are seen and whose other keys are read as
                JSON. A string alone is text, never a path.
            questions: A map from id to question. A question has a `type`, `instructions` and `criteria`: for a
                "choice", the options' names, or a map from name to description; for a "score", the levels, lowest
                first; for a "noul", which is true or false, nothing.
            {asking}

        Example:
            >>> head = actcache.heads.load("runs/head")
            >>> kind = {"type": "choice", "instructions": "What is this?", "criteria": ["coat", "bag"]}
            >>> head.predict("It has sleeves.", {"kind": kind})["answers"]["kind"]["probabilities"]
        """
        requests = [(state, questions)]
        return self.predict_batch(requests, n_permutations, strict=strict, temperature=temperature, edit=edit)[0]

    @checks_options
    @with_help(asking=ASKING_HELP)
    def predict_batch(
        self,
        requests: Iterable[tuple[Any, Mapping[str, Any]]],
        n_permutations: int = N_PERMUTATIONS,
        *,
        strict: bool = False,
        temperature: float | Mapping[str, float] | None = None,
        edit: Edit | None = None,
    ) -> list[dict[str, Any]]:
        """`predict` for several states, which go through the model together.

        Args:
            requests: Pairs of a state and its questions, as `predict` takes them.
            {asking}

        Example:
            >>> head = actcache.heads.load("runs/head")
            >>> questions = {"cat": {"type": "noul", "instructions": "Is it a cat?"}}
            >>> first, second = head.predict_batch([("It purrs.", questions), ("It barks.", questions)])
        """
        with scratch_folder() as scratch:
            finder = ImageFinder(scratch)
            parsed = []
            for given, questions in requests:
                state = State.parse(given, finder)
                parsed.append([Query(state, each, name=name) for name, each in parse_questions(questions).items()])
            return list(self.answer(parsed, n_permutations, strict=strict, temperature=temperature, edit=edit))

    @checks_options
    def save(self, location: Location, *, overwrite: bool = False) -> None:
        """Write the head, and the backbone's parameters that training changed, for `actcache.heads.load`.

        Args:
            location: A folder or a URL.
            overwrite: Replace a head that actcache wrote there.

        Example:
            >>> actcache.heads.load("runs/head").save("runs/head-copy")
        """
        self.publish(claim_head(location, overwrite).draft())

    def publish(self, draft: Draft) -> None:
        """Save the head through a draft, which may be the one that holds its training's checkpoint."""
        if "weights" not in self.source:
            raise ActcacheError(f"a published head is saved already, at {self.location}; copy that folder")
        stored = StoredHead(
            source=self.source,
            processor=self.backbone.checkpoint.settings.processor,
            settings=self.settings,
            training=self.training,
            network_weights=self.network.state_dict(),
            backbone_weights=self.tuned,
            history=self.history,
        )
        stored.publish(draft)
        self.location = str(draft.output.folder)

    def answer(
        self,
        requests: list[list[Query]],
        n_permutations: int,
        *,
        strict: bool,
        temperature: float | Mapping[str, float] | None,
        edit: Edit | None,
    ) -> Iterator[dict[str, Any]]:
        """A result for each request, which is the queries about one state."""
        require_positive(n_permutations=n_permutations)
        overrides = _temperatures_by_type(temperature)
        features = ImageFeatures(self.backbone, lasting=True)

        def orders_of(query: Query) -> list[tuple[int, ...]]:
            return option_orders(len(query.question.names), n_permutations)

        pairs = [(query, order) for request in requests for query in request for order in orders_of(query)]
        row_logits = self.stream(pairs, features, strict=strict, edit=edit)
        for request in requests:
            answers = {}
            temperatures = {}
            row_ids = []
            for query in request:
                orders = orders_of(query)
                layout = self.lay_out(query, features, strict)
                logits = torch.stack(list(islice(row_logits, len(orders)))).mean(0)
                temperatures[query.name] = overrides.get(query.question.type) or self.temperature(query.question)
                probabilities = (logits / temperatures[query.name]).softmax(0).tolist()
                answers[query.name] = describe_answer(query.question, probabilities, layout.truncated)
                row_ids += [layout.row(order).ids for order in orders]
            usage = {"input_tokens": sum(map(len, row_ids)), "output_tokens": 0, "images": len(request[0].state.images)}
            provenance = self._provenance(row_ids) | {"n_permutations": n_permutations, "temperatures": temperatures}
            yield {"model": "laya-vlm", "answers": answers, "usage": usage, "provenance": provenance}

    def temperature(self, question: Question) -> float:
        """The head's own for this type of question, or for the type and this many options if it has one."""
        known = self.training.temperatures
        option_range = next(name for most, name in OPTION_RANGES.items() if len(question.names) <= most)
        temperature = known.get(f"{question.type}:{option_range}", known[question.type])
        return max(temperature, LOWEST_TEMPERATURE)

    def lay_out(self, query: Query, features: ImageFeatures, strict: bool = False) -> Layout:
        """The query's tokens, cut to the head's budgets."""
        with blaming(query.source or f"question {query.name!r}"):
            (images,) = features.processed([query.state.images])
            layout = self.sequences.lay_out(images, query.state.text, query.question)
        if strict and layout.truncated:
            place = f" ({query.source})" if query.source else ""
            losses = describe_truncation(layout.truncated)
            raise TruncationError(f"question '{query.name}' would be truncated: {losses}{place}")
        return layout

    def row(self, query: Query, order: Order, features: ImageFeatures, strict: bool = False) -> RowWithImages:
        return RowWithImages(query.state.images, self.lay_out(query, features, strict).row(order))

    def logits(
        self,
        pairs: Sequence[tuple[Query, Order]],
        features: ImageFeatures,
        *,
        strict: bool = False,
        edit: Edit | None = None,
    ) -> Float[Tensor, "rows options"]:
        """For each query shown in an order, its logits in the labels' own order, with gradients and no temperature."""
        # The vision tower takes all the images at once. If one is bad, `row` meets it again and names its record.
        with suppress(ActcacheError):
            features.processed([query.state.images for query, _ in pairs])
        rows = [self.row(query, order, features, strict) for query, order in pairs]
        device = self.backbone.device
        states = pad_sequence(self.tracer.last_states(rows, features, edit), batch_first=True).to(device)
        lengths = torch.tensor([len(row.ids) for _, row in rows])
        padding = torch.arange(states.shape[1]) >= lengths[:, None]
        markers = pad_sequence([torch.from_numpy(row.markers) for _, row in rows], batch_first=True, padding_value=-1)
        types = torch.tensor([TYPES.index(query.question.type) for query, _ in pairs])
        with torch.autocast(device.type, torch.bfloat16, enabled=states.dtype == torch.bfloat16):
            return self.network(states, padding.to(device), types.to(device), markers.to(device))

    def stream(
        self,
        pairs: Sequence[tuple[Query, Order]],
        features: ImageFeatures,
        *,
        strict: bool = False,
        edit: Edit | None = None,
    ) -> Iterator[Float[Tensor, "options"]]:
        """The logits of any number of pairs, without gradients. Neighbours that share a state share its prefix."""
        with progress("ask", len(pairs), "rows") as advance:
            for start in range(0, len(pairs), ROWS_AT_ONCE):
                batch = pairs[start : start + ROWS_AT_ONCE]
                with torch.no_grad():
                    logits = self.logits(batch, features, strict=strict, edit=edit).cpu()
                advance(len(batch))
                for padded, (_, order) in zip(logits, batch, strict=True):
                    yield padded[: len(order)]

    def _provenance(self, row_ids: list[np.ndarray]) -> dict[str, Any]:
        return {
            "prompt_format_version": "1",
            "checkpoint": {"id": self.location, "revision": None},
            "backbone": {"id": self.source["id"], "revision": self.source["revision"]},
            "dtype": DTYPE_NAMES[self.backbone.checkpoint.dtype],
            "device": str(self.backbone.device),
            **VERSIONS,
            "readout": "mask" if self.sequences.masked else "terminator",
            "option_attention": self.settings.option_attention or "causal",
            "input_ids_sha256": digest_ids(row_ids),
            "n_rows": len(row_ids),
        }


def _temperatures_by_type(given: float | Mapping[str, float] | None) -> dict[str, float]:
    if given is None:
        return {}
    by_type = dict(given) if isinstance(given, Mapping) else dict.fromkeys(TYPES, given)
    for kind, value in by_type.items():
        if kind not in TYPES or value is None or not 0 < value < math.inf:
            raise ActcacheError(f"temperature is a positive number, or a map to such numbers from {', '.join(TYPES)}")
    return by_type
