"""An unfinished training on disk: the optimiser's state and the history, as of the last validation.

A checkpoint is found by its job, a digest of all that decides the run. It lies in the head's draft. actcache 0.1.0,
which wrote format 1, kept the same content at `unfinished/JOB.safetensors`, under a digest of its own. It also split
data by a looser rule, so its checkpoint is taken up only if it was trained on the very split that this run makes.
"""

import json
import re
from dataclasses import asdict, replace
from itertools import chain
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from actcache.heads.datasets import Query
from actcache.heads.head import Head
from actcache.heads.settings import TrainSettings
from actcache.runtime.errors import ActcacheError
from actcache.runtime.hashes import digest_json
from actcache.runtime.outputs import Draft
from actcache.runtime.progress import notify
from actcache.stats.splits import Origins, Split, split_examples

CHECKPOINT_FILE = "checkpoint.safetensors"
FORMAT_1_FOLDER = "unfinished"
FORMAT_1_NAME = re.compile(r"[0-9a-f]{32}\.safetensors")
History = list[dict[str, Any]]


class Checkpoints:
    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self._format_1_folder = draft.output.folder / FORMAT_1_FOLDER
        self._format_1_file: str | None = None
        """The checkpoint of format 1 that this run goes on from."""

    @staticmethod
    def job_of(head: Head, settings: TrainSettings, datasets: list[list[Query]], format_version: int = 2) -> str:
        source = dict(head.source)
        deciding = asdict(replace(settings, wandb=False, checkpointing=False))
        if format_version == 1:
            source["weights"] = source.pop("unordered_weights")
            del deciding["split_by_group"]
        contents = [
            [(query.state.image_key, query.state.text, query.question, query.group, query.target) for query in dataset]
            for dataset in datasets
        ]
        processor = head.backbone.checkpoint.settings.processor
        return digest_json([source, processor, asdict(head.settings), deciding, contents])

    def save(self, state: dict[str, Tensor], history: History) -> None:
        history_bytes = torch.frombuffer(bytearray(json.dumps(history).encode()), dtype=torch.uint8)
        self.draft.write(CHECKPOINT_FILE, safetensors.torch.save(state | {"history": history_bytes}))

    def load(self) -> tuple[dict[str, Tensor], History] | None:
        """The optimiser's state and the history, or None if the run is new."""
        if self.draft.has(CHECKPOINT_FILE):
            content = self.draft.read(CHECKPOINT_FILE)
        elif self._format_1_file:
            content = self._format_1_folder.read(self._format_1_file)
        else:
            return None
        state = safetensors.torch.load(content)
        history = json.loads(state.pop("history").numpy().tobytes())
        return state, history

    def adopt_format_1(self, head: Head, settings: TrainSettings, datasets: list[list[Query]], split: Split) -> None:
        """Take up a checkpoint of format 1, if there is one. One that does not fit is never passed over in silence."""
        folder = self._format_1_folder
        names = [] if folder.is_file() else list(filter(FORMAT_1_NAME.fullmatch, folder.names()))
        if not names:
            return
        name = f"{self.job_of(head, settings, datasets, format_version=1)}.safetensors"
        if name not in names:
            cause = "with other data or options"
        elif not _is_format_1_split(split, list(chain(*datasets)), settings.seed):
            cause = "on another split, which --split-by-group may give again"
        else:
            self._format_1_file = name
            return
        problem = f"{folder} holds a training that actcache 0.1.0 began {cause}"
        if not (self.draft.output.overwrite or self.draft.has(CHECKPOINT_FILE)):
            raise ActcacheError(problem, "finish it with that version, or pass --overwrite to start again beside it")
        notify(f"{problem}; it is left as it is")

    def remove_resumed(self) -> None:
        """Once the head is saved, remove the checkpoint of format 1 that it came from. A draft removes itself."""
        if self._format_1_file is None:
            return
        self._format_1_folder.remove(self._format_1_file)
        if not self._format_1_folder.names():
            self.draft.output.folder.remove(FORMAT_1_FOLDER)


def _is_format_1_split(split: Split, queries: list[Query], seed: int) -> bool:
    """Whether format 1 put every group on the same side.

    It tied a group to its images or its text only where the user had not named the group, or had named none for
    another query about them. What was tied took the first of all its names, those of images included.
    """
    groups = {query.group for query in queries}
    ties = []
    for query in queries:
        subjects = [image.digest for image in query.state.images] or [query.default_group]
        is_unnamed = query.group == query.default_group
        ties.append([subject for subject in subjects if is_unnamed or subject in groups])
    tied_names = sorted(set(chain(*ties)))
    origins = Origins.of([query.group for query in queries] + tied_names, ties + [[] for _ in tied_names])
    try:
        earlier = split_examples(origins, seed)
    except ActcacheError:  # Too few groups: format 1 would have refused these data.
        return False
    return all(groups.intersection(old) == set(new) for old, new in zip(earlier, split, strict=True))
