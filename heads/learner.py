"""One batch's loss. Under torchrun each rank takes a share of its questions, through DistributedDataParallel."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor, distributed, nn
from torch.nn.utils.rnn import pad_sequence

from actcache.heads.datasets import Query
from actcache.heads.head import Head
from actcache.heads.objective import cross_entropy, policy_loss
from actcache.heads.sequences import Order
from actcache.runtime.ranks import Ranks
from actcache.tracing.features import ImageFeatures


class Learner(nn.Module):
    """The loss, as a module that holds every parameter that trains, which is what DistributedDataParallel needs."""

    def __init__(
        self, head: Head, features: ImageFeatures, parameters: Sequence[Tensor], objective: str, ranks: Ranks
    ) -> None:
        super().__init__()
        self.head = head
        self.features = features
        self.objective = objective
        self.ranks = ranks
        self.trained = nn.ParameterList(parameters)

    def across_ranks(self) -> nn.Module:
        if self.ranks.size == 1:
            return self
        # A batch with no image leaves the connector unused.
        return nn.parallel.DistributedDataParallel(self, find_unused_parameters=True)

    def forward(
        self, pairs: Sequence[tuple[Query, Order]], noise: Float[Tensor, "samples rows options"]
    ) -> tuple[Tensor, Tensor]:
        """A loss whose mean over the ranks is the batch's summed loss, and the batch's summed cross-entropy."""
        start = len(pairs) * self.ranks.rank // self.ranks.size
        stop = len(pairs) * (self.ranks.rank + 1) // self.ranks.size
        queries = [query for query, _ in pairs[start:stop]]
        logits = self.head.logits(pairs[start:stop], self.features)
        padded = pad_sequence([torch.tensor(query.target) for query in queries], batch_first=True, padding_value=-1)
        present = padded.to(logits.device) >= 0
        targets = padded.to(logits.device).clamp_min(0)

        own_cross_entropy = cross_entropy(logits, targets).sum()
        loss = own_cross_entropy
        if self.objective == "rlcd":
            ordinal = torch.tensor([query.question.type == "score" for query in queries], device=logits.device)
            own_noise = noise[:, start:stop, : logits.shape[1]].to(logits)
            loss = loss + policy_loss(logits, targets, present, ordinal, own_noise, self._sum_over_ranks).sum()
        return loss * self.ranks.size, self._sum_over_ranks(own_cross_entropy.detach().clone())

    def _sum_over_ranks(self, value: Tensor) -> Tensor:
        if self.ranks.size > 1:
            distributed.all_reduce(value)
        return value
