"""The one policy for lack of memory: halve the batch, go on, and grow it again once things have gone well."""

from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TypeVar

import torch

from actcache.runtime.devices import is_out_of_memory
from actcache.runtime.progress import notify

Item = TypeVar("Item", bound=Sized)
Result = TypeVar("Result")
BATCH_TOKENS = {"cuda": 8192, "cpu": 2048}
# A tree may take the whole budget. Short rows are stacked only so far, which keeps a CPU's activations in its cache.
STACKED_TOKENS = {"cpu": 640}
BATCHES_BEFORE_GROWING = 8


class TokenBudget:
    def __init__(self, device: torch.device, tokens: int | None = None) -> None:
        self.hardware = device.type
        self.limit = tokens or BATCH_TOKENS[self.hardware]
        self.tokens = self.limit
        """The most tokens in a batch, for now."""
        self._stacked = tokens or STACKED_TOKENS.get(self.hardware, self.limit)
        self._patience = BATCHES_BEFORE_GROWING
        self._successes = 0
        self._has_grown = False

    @property
    def stacked_tokens(self) -> int:
        return min(self.tokens, self._stacked)

    def run(
        self,
        items: Iterable[Item],
        attempt: Callable[[list[Item]], Iterator[tuple[list[Item], Result]]],
        too_large: Callable[[Item], None],
    ) -> Iterator[Result]:
        """Yield results until every item is done.

        Args:
            items: The work. An item's length is its number of tokens.
            attempt: Works on some or all of the items that it is given, in batches of `self.tokens`. It yields each
                batch's items with its result. It is called again for the rest.
            too_large: Is told of an item that does not fit even alone. It may raise.
        """
        left = dict.fromkeys(items)
        while left:
            longest = max(left, key=len)
            alone = self.tokens < self.limit and self.tokens < len(longest)
            try:
                for done, result in attempt([longest] if alone else list(left)):
                    for item in done:
                        del left[item]
                    yield result
                    if self._grow():
                        break
                continue
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            # Out here, the error no longer holds the failed batch's tensors.
            if alone:
                del left[longest]
                self.tokens = self.limit
                too_large(longest)
            else:
                self._shrink()

    def _shrink(self) -> None:
        self.tokens //= 2
        self._successes = 0
        if self._has_grown:  # The lack is lasting, so try less often.
            self._patience *= 2
            self._has_grown = False
        notify(f"out of memory; going on with batches of {max(self.tokens, 1):,} tokens")

    def _grow(self) -> bool:
        self._successes += 1
        if self.tokens == self.limit or self._successes < self._patience:
            return False
        self.tokens = min(max(2 * self.tokens, 1), self.limit)
        self._successes = 0
        self._has_grown = True
        return True
