"""Train a Laya head end to end: its gradients flow back through the trace, into the language model.

This checks the options and loads the data and the model. `loop.py` takes the steps.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from actcache.data.sources import Data, Source
from actcache.heads.backbones import load_backbone
from actcache.heads.datasets import open_questions, read_queries
from actcache.heads.files import claim_head
from actcache.heads.head import Head
from actcache.heads.loop import Run
from actcache.heads.settings import HeadSettings, TrainSettings
from actcache.runtime.errors import ActcacheError
from actcache.runtime.folders import Location
from actcache.runtime.options import checks_options, settings_from, with_help
from actcache.runtime.ranks import together
from actcache.runtime.scratch import scratch_folder
from actcache.runtime.signals import stopping_on_sigterm
from actcache.tracing.features import ImageFeatures
from actcache.tracing.settings import MODEL_HELP, ModelSettings


@checks_options
@with_help(loading=MODEL_HELP)
def train(
    model: Location,
    data: Data | Sequence[Location],
    out: Location | None = None,
    *,
    train: str = TrainSettings.train,
    last_n: int = TrainSettings.last_n,
    objective: str = TrainSettings.objective,
    epochs: float = TrainSettings.epochs,
    steps: int | None = None,
    batch: int = TrainSettings.batch,
    accumulate: int = TrainSettings.accumulate,
    head_rate: float = TrainSettings.head_rate,
    backbone_rate: float = TrainSettings.backbone_rate,
    weights: Sequence[float] = TrainSettings.weights,
    checkpointing: bool = False,
    validate_every: int = TrainSettings.validate_every,
    seed: int = TrainSettings.seed,
    split_by_group: bool = False,
    wandb: bool = False,
    option_attention: str | None = None,
    head_layers: int = HeadSettings.head_layers,
    dropout: float = HeadSettings.dropout,
    max_len: int = HeadSettings.max_len,
    head_max_len: int = HeadSettings.head_max_len,
    option_max_len: int = HeadSettings.option_max_len,
    image_size: int | None = None,
    revision: str | None = None,
    dtype: str = ModelSettings.dtype,
    device: str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    processor: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Head:
    """Train a head that answers typed questions about images and text, and fit its temperatures.

    A tenth of the groups validates and calibrates, and another tenth is kept for `evaluate`. Training takes bfloat16
    or float32, since its gradients underflow float16.

    Args:
        model: The backbone's Hub id or folder.
        data: A file, a list of files, or records. Each has a state (`image`, `images` and `state_text`, or `state`),
            a `question` as `Head.predict` takes it, and a `label`.
        out: Where to save the head. With it, an interrupted run goes on from its last validation.
        train: What trains besides the head. "head": nothing. "last-n": the last layers and the final norm.
            "full": all but the vision tower.
        last_n: How many layers "last-n" trains.
        objective: "rlcd", Laya's policy gradient plus a cross-entropy, or "ce", the cross-entropy alone.
        epochs: How many times the training questions are drawn. It may be a fraction.
        steps: How many steps to take, in place of `epochs`.
        batch: Questions in one forward and backward pass, over all ranks.
        accumulate: Batches in one step.
        head_rate: The head's peak learning rate.
        backbone_rate: The backbone's peak learning rate.
        weights: Each file's share of the questions that are drawn. Equal by default, whatever their sizes.
        checkpointing: Recompute activations in the backward pass, to save memory.
        validate_every: Steps between validations. Each also saves a checkpoint in `out`.
        seed: Decides the split, the first weights and the order of the questions.
        split_by_group: Let an image or a text be on several sides of the split, if its groups are.
        wandb: Send the history to Weights & Biases too.
        option_attention: How the options see each other. "block", the default: all see all. "causal": each sees
            those before it. "parallel": none sees another, so their order cannot matter. A bidirectional backbone
            takes none.
        head_layers: How many encoder layers the head has.
        dropout: Within those layers.
        max_len: The most tokens in a row, images included. The state's text is cut to fit.
        head_max_len: The most tokens that a question and its options share.
        option_max_len: The most tokens in one option.
        image_size: For SmolVLM and ModernVBERT, the edge of the square that an image is squashed to.
        {loading}
        overwrite: Replace a head that actcache wrote there, once the new one is whole.

    Example:
        >>> head = actcache.heads.train("HuggingFaceTB/SmolVLM-256M-Instruct", "train.jsonl", image_size=256)
    """
    arguments = dict(locals())
    head_settings = settings_from(HeadSettings, arguments)
    loading = settings_from(ModelSettings, arguments)
    settings = settings_from(TrainSettings, arguments)
    if dtype == "float16":
        raise ActcacheError("a head's gradients underflow float16; train in bfloat16 or float32")
    sources = _open_sources(data)
    if weights and len(weights) != len(sources):
        raise ActcacheError(f"there are {len(sources)} datasets and {len(weights)} weights; give one for each")
    inputs = [model, *(file for source in sources for file in source.files)]
    output = None if out is None else claim_head(out, overwrite, inputs)
    with stopping_on_sigterm(), together() as ranks, scratch_folder() as scratch, torch.random.fork_rng():
        if batch < ranks.size:
            raise ActcacheError(f"a batch of {batch} cannot be shared among {ranks.size} ranks; raise --batch")
        datasets = [read_queries(source, scratch) for source in sources]
        head = _new_head(model, loading, head_settings, seed)
        features = ImageFeatures(head.backbone, lasting=True, connector_trains=train == "full")
        with ranks.process_group(head.backbone.device):
            run = Run(head, datasets, settings, features, output, ranks)
            run.finish()
        if run.checkpoints and ranks.is_first:
            head.publish(run.checkpoints.draft)
            run.checkpoints.remove_resumed()
    return head


def _open_sources(data: Any) -> list[Source]:
    """A list of paths is several datasets. Any other list is one dataset's records."""
    is_list = isinstance(data, list | tuple) and len(data) > 0
    if is_list and all(isinstance(each, str | os.PathLike) for each in data):
        return [open_questions(path) for path in data]
    return [open_questions(data)]


def _new_head(model: Location, loading: ModelSettings, settings: HeadSettings, seed: int) -> Head:
    if Path(model).is_dir():  # The head stores this name, and may be opened from another folder.
        model = Path(model).resolve()
    backbone = load_backbone(model, loading, settings.image_size)
    torch.manual_seed(seed)
    head = Head(backbone, settings)
    identity = backbone.identify()
    head.source |= {"weights": identity.weights, "unordered_weights": identity.unordered_weights}
    return head
