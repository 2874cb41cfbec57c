"""One batch's gradient. Under torchrun each rank takes a run of its questions, through DistributedDataParallel."""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed, nn
from torch.nn.utils.rnn import pad_sequence

from actcache.heads.datasets import Item
from actcache.heads.laya import Head, Order
from actcache.heads.objective import cross_entropy, policy_loss
from actcache.runtime.ranks import Ranks
from actcache.tracing.features import ImageFeatures


class Learner(nn.Module):
    """The loss, as a module that holds every parameter that trains."""

    def __init__(
        self, head: Head, features: ImageFeatures, parameters: Sequence[Tensor], rlcd: bool, ranks: Ranks
    ) -> None:
        super().__init__()
        self.head, self.features, self.rlcd, self.ranks = head, features, rlcd, ranks
        self.trained = nn.ParameterList(parameters)

    def wrapped(self) -> nn.Module:
        if self.ranks.size == 1:
            return self
        return nn.parallel.DistributedDataParallel(self, find_unused_parameters=True)  # A batch may have no image.

    def forward(self, pairs: list[tuple[Item, Order]], noise: Tensor) -> tuple[Tensor, Tensor]:
        """A loss whose mean over the ranks is the batch's summed loss, and the batch's summed cross-entropy."""
        rank, size = self.ranks.rank, self.ranks.size
        ours = slice(len(pairs) * rank // size, len(pairs) * (rank + 1) // size)
        logits, items = self.head.logits(pairs[ours], self.features), [item for item, _ in pairs[ours]]
        targets = pad_sequence([torch.tensor(item.target) for item in items], True, -1).to(logits.device)
        present, targets = targets >= 0, targets.clamp_min(0)
        loss = plain = cross_entropy(logits, targets).sum()
        if self.rlcd:
            ordinal = torch.tensor([item.question.type == "score" for item in items], device=logits.device)
            noise = noise[:, ours, : logits.shape[1]].to(logits)
            loss = loss + policy_loss(logits, targets, present, ordinal, noise, self._total).sum()
        return loss * size, self._total(plain.detach().clone())

    def _total(self, value: Tensor) -> Tensor:
        if self.ranks.size > 1:
            distributed.all_reduce(value)
        return value
