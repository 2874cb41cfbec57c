"""The model that users hold: to capture states from, to trace and to intervene on."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxtyping import Bool, Float, Int
from torch import Tensor

from actcache.data.chats import Reply
from actcache.extraction.filling import fill
from actcache.extraction.job import open_data, open_job
from actcache.extraction.settings import EXTRACT_HELP, ExtractSettings
from actcache.runtime.errors import ActcacheError, require_choice
from actcache.runtime.folders import Folder, Location
from actcache.runtime.identity import ModelIdentity
from actcache.runtime.options import Names, checks_options, public_names, settings_from, with_help
from actcache.runtime.ranks import Ranks
from actcache.runtime.stages import StageSpec
from actcache.store.cache import Cache
from actcache.store.output import CacheOutput
from actcache.store.proof import proved_readout
from actcache.store.readout import Readout
from actcache.tracing.backbone import Backbone
from actcache.tracing.checkpoint import Checkpoint
from actcache.tracing.generation import generation_options, stop_tokens
from actcache.tracing.padded import PaddedBatch, pad_records
from actcache.tracing.settings import MODEL_HELP, PROCESSOR_HELP, TEMPLATE_HELP, WEIGHTS_HELP, ModelSettings
from actcache.tracing.sites import Sites

Records = Mapping[str, Any] | str | Iterable[Any]
RECORDS_HELP = """
records: One record or several. A record is a dict with `text`, `prompt` or `messages`, and perhaps `image`.
    A string is a `text`.
"""


@checks_options
@with_help(loading=MODEL_HELP, weights=WEIGHTS_HELP, template=TEMPLATE_HELP)
def load_model(
    name: Location,
    *,
    revision: str | None = None,
    dtype: str = ModelSettings.dtype,
    device: str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    processor: Mapping[str, Any] | None = None,
    template: Mapping[str, Any] | None = None,
    adapter: Location | None = None,
    bits: int | None = None,
) -> "Model":
    """Load a language or vision-language model, and prove that its readout gives its own logits.

    Args:
        name: A Hub id or a folder. No remote code is run.
        {loading}
        {template}
        {weights}

    Example:
        >>> model = actcache.load_model("HuggingFaceTB/SmolVLM-256M-Instruct", processor={"do_image_splitting": False})
    """
    return Model(Checkpoint(os.fspath(name), settings_from(ModelSettings, locals())))


class Model(Backbone):
    """A model under nnsight, with one name for each place on every family. `actcache.load_model` makes one.

    Within `trace` or `generate`, `stages`, `attention`, `mlp` and `heads` are tensors to read or assign, by layer.
    `envoy` is the plain nnsight model, `layers` are its decoder's, and `module` is the transformers model.

    Example:
        >>> model = actcache.load_model("openai-community/gpt2")
        >>> with model.trace("The capital of France is"):
        ...     model.mlp[3] = 0 * model.mlp[3]
        ...     logits = model.logits[:, -1].save()
    """

    PUBLIC = (
        *("trace", "generate", "capture", "replies", "positions", "batch"),
        *("stages", "attention", "mlp", "heads", "attention_weights", "logits"),
        *("readout", "tokenizer", "identity", "device", "envoy", "layers", "module"),
    )
    __dir__ = public_names

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.batch: PaddedBatch | None = None
        """The records of the latest `trace` or `generate`."""
        self._generated: Tensor | None = None
        self._stops: set[int] = set()
        self.notice_edits()
        proved_readout(self)

    @property
    def readout(self) -> Readout:
        """Call it on final states to get logits, in float32."""
        return proved_readout(self)

    @property
    def identity(self) -> ModelIdentity:
        """Its `name`, `revision`, `layers` and `width`, and a digest of its `weights` as they are now."""
        return self.identify()

    @property
    def tokenizer(self) -> Any:
        """The model's own, from transformers."""
        processor = self.checkpoint.encoder.processor
        return getattr(processor, "tokenizer", processor)

    @property
    def attention(self) -> Sites:
        """Within a trace, what each layer's attention adds to the residual: [records, tokens, d]."""
        return self.sites("attention")

    @property
    def mlp(self) -> Sites:
        """Within a trace, what each layer's MLP adds to the residual: [records, tokens, d]."""
        return self.sites("mlp")

    @property
    def heads(self) -> Sites:
        """Within a trace, each layer's heads, before their output projection: [records, tokens, heads, head width]."""
        return self.sites("head")

    @property
    def attention_weights(self) -> Sites:
        """Within a trace, each layer's [records, heads, query, key], to read. They come before that layer's heads."""
        return self.sites("attention weights")

    @property
    def logits(self) -> Float[Tensor, "records tokens vocabulary"]:
        """Within a trace, the model's output."""
        return self.envoy.output.logits

    @checks_options
    @with_help(records=RECORDS_HELP, extracting=EXTRACT_HELP, processor=PROCESSOR_HELP, template=TEMPLATE_HELP)
    def capture(
        self,
        records: Records,
        *,
        positions: str = ExtractSettings.positions,
        stages: StageSpec = None,
        sites: Names = ExtractSettings.sites,
        store: str = ExtractSettings.store,
        generate: int | None = None,
        temperature: float = ExtractSettings.temperature,
        top_p: float = ExtractSettings.top_p,
        seed: int = ExtractSettings.seed,
        prefill: str | None = None,
        columns: Mapping[str, str] | None = None,
        prompt: str | None = None,
        image_root: Location | None = None,
        fetch_urls: bool = False,
        subset: str | None = None,
        split: str | None = None,
        window: int | None = None,
        batch_tokens: int | None = None,
        skip_bad: bool = False,
        compress: bool = False,
        overwrite: bool = False,
        processor: Mapping[str, Any] | None = None,
        template: Mapping[str, Any] | None = None,
    ) -> Cache:
        """Trace records into a cache in memory, which any lens reads.

        Args:
            {records}
            {extracting}
            {processor}
            {template}

        Example:
            >>> h = model.capture("The capital of France is", positions="last").states(8)
        """
        settings = settings_from(ExtractSettings, locals())
        listed = _several(records)
        # A generator, since a list of strings that end in ".txt" would be taken for files.
        source = open_data((each for each in listed) if _are_texts(listed) else listed, settings)
        with open_job(self, source, settings, ModelSettings(processor=processor, template=template)) as job:
            return fill(job, CacheOutput(Folder.in_memory("the capture")), Ranks(), bundled=False)

    @checks_options
    @with_help(records=RECORDS_HELP)
    def trace(self, records: Records, *, prefill: str | None = None, logits: str = "all") -> Any:
        """nnsight's `with` block around one forward pass. Records are padded on the left, so -1 is each one's end.

        Images that several records share go through the vision tower once.

        Args:
            {records}
            prefill: Text that opens the reply. By default, multiple-choice records get the model's own lead-in.
            logits: "all", or "last" to compute `model.logits` at the last position alone, as [records, 1, vocabulary].

        Example:
            >>> with model.trace(["Paris is in", "Lima is in"], logits="last"):
            ...     h = model.stages[8].save()
            ...     best = model.logits[:, -1].argmax(-1).save()
        """
        require_choice("logits", logits, ("all", "last"))
        batch = self._begin(records, prefill, pixels=False)
        options: dict[str, Any] = {"use_cache": False}
        if logits == "last":
            if not self.takes("logits_to_keep"):
                raise ActcacheError(f"{type(self.module).__name__} computes every position's logits; use 'all'")
            options["logits_to_keep"] = 1
        if batch.image_sets and "pixel_values" not in batch.inputs:
            options["fn"] = batch.forward_sharing_images
        return self.envoy.trace(**batch.inputs, **options)

    @with_help(records=RECORDS_HELP)
    def generate(self, records: Records, *, prefill: str = "", max_new_tokens: int = 20, **generation: Any) -> Any:
        """nnsight's `with` block around transformers' `generate`. After the first step, states have one position.

        Args:
            {records}
            prefill: Text that opens the reply.
            max_new_tokens: The most tokens to add. The model may stop sooner.
            **generation: Fields of transformers' `GenerationConfig`, such as `do_sample`. Without that one, decoding
                is greedy, whatever the checkpoint's own settings say.

        Example:
            >>> with model.generate("The capital of France is", max_new_tokens=5) as tracer:
            ...     for step in tracer.iter[:]:
            ...         model.mlp[3] = 0 * model.mlp[3]
            >>> model.replies()
        """
        options = generation_options(self.module, generation | {"max_new_tokens": max_new_tokens})
        self._stops = stop_tokens(self.module, generation.get("eos_token_id"))
        inputs = self._begin(records, prefill, pixels=True).inputs
        inputs = {name: value for name, value in inputs.items() if name != "position_ids"}

        def generate_and_keep(**arguments: Any) -> Any:
            result = self.module.generate(**arguments)
            self._generated = getattr(result, "sequences", result)
            return result

        return self.envoy.trace(fn=generate_and_keep, **inputs, **options)

    @checks_options
    def positions(
        self, *roles: str, text: str | None = None, box: Sequence[float] | None = None
    ) -> Bool[Tensor, "records tokens"]:
        """A mask of some of the latest records' tokens, for the `where` of an edit.

        Args:
            *roles: Any of "image", "delimiter", "template", "user", "assistant" and "last". By default all.
            text: Keep only the last place within those roles that spells this, as whole words if any does.
            box: Keep only the image tokens whose centres lie in [x0, y0, x1, y1], in fractions of the upright image.

        Example:
            >>> with model.trace(record):
            ...     model.stages[8] = actcache.ablate(model.stages[8], red, where=model.positions(text="red"))
        """
        return self._latest().positions(roles, text, box).to(self.device)

    @checks_options
    def replies(self, ids: Int[Tensor, "records tokens"] | None = None) -> list[str]:
        """The text that the latest `generate` added to each record.

        Each remembers its tokens. As the last of a record's `messages`, it is traced as exactly what the model said.

        Args:
            ids: That block's `tracer.result`. The model keeps it, so it need not be given.

        Example:
            >>> model.replies()
        """
        ids = self._generated if ids is None else ids
        if ids is None:
            raise ActcacheError("there is no reply yet; ask after the `with model.generate(...)` block has ended")
        added = ids[:, self._latest().inputs["input_ids"].shape[1] :]
        replies: list[str] = []
        for row in added.tolist():
            end = next((place + 1 for place, token in enumerate(row) if token in self._stops), len(row))
            reply = Reply(self.checkpoint.encoder.tokenizer.decode(row[:end]))
            reply.ids = row[:end]
            replies.append(reply)
        return replies

    def _begin(self, records: Records, prefill: str | None, pixels: bool) -> PaddedBatch:
        self.batch = pad_records(self, _several(records), prefill, pixels=pixels)
        self._generated = None
        self.sites("mlp")  # Proved by a trace of its own, which cannot run inside the user's.
        return self.batch

    def _latest(self) -> PaddedBatch:
        if self.batch is None:
            raise ActcacheError("there are no records yet; call model.trace(records) first")
        return self.batch


def _several(records: Records) -> Any:
    is_one = isinstance(records, str | Mapping) and not hasattr(records, "with_format")
    return [records] if is_one else records


def _are_texts(records: Any) -> bool:
    return isinstance(records, list | tuple) and any(isinstance(each, str) for each in records)
