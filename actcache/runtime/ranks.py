"""The processes of a torchrun launch. Outside one there is a single rank, and every call here is trivial.

Ranks meet through the launch's key-value store. torch.distributed's own gather and barrier have one fixed timeout,
which is either too short for a rank that extracts for hours longer than the rest, or too long for one that has died.
Here a rank waits for as long as the others show signs of life, and draws its progress bar meanwhile.
"""

import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

from actcache.runtime.errors import ActcacheError, first_line

Item = TypeVar("Item")
POLL_SECONDS = 0.05
BEAT_SECONDS = 5
SILENT_SECONDS = 600
# Of a value, in one message: the store refuses more than 8 MiB.
MESSAGE_BYTES = 1 << 22


def launched_rank() -> int | None:
    """This process's rank, if torchrun started it beside others."""
    together = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1
    return int(os.environ["RANK"]) if together else None


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    store: Any = None
    names: Iterator[int] = field(default_factory=itertools.count)
    """Every rank makes the same calls in the same order, so a count names each meeting."""

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def gather(self, value: Any = None, waiting: Callable[[], object] = lambda: None) -> list[Any]:
        """Every rank's value, through JSON, once all have come this far."""
        if self.size == 1:
            return [value]
        name = next(self.names)
        text = json.dumps(value)
        pieces = [text[at : at + MESSAGE_BYTES] for at in range(0, len(text), MESSAGE_BYTES)]
        for number, piece in enumerate(pieces):
            self.store.set(f"{name}/{self.rank}/{number}", piece)
        self.store.set(f"{name}/{self.rank}", str(len(pieces)))
        return [self._receive(f"{name}/{rank}", rank, waiting) for rank in range(self.size)]

    def counter(self) -> Callable[[int], int]:
        """A function that adds to a sum over all ranks, and returns it."""
        name = f"sum/{next(self.names)}"
        total = 0

        def add(amount: int) -> int:
            nonlocal total
            total = self.store.add(name, amount) if self.store else total + amount
            return total

        return add

    @contextmanager
    def process_group(self, device: Any) -> Iterator[None]:
        """For collectives, where ranks do move in step."""
        import torch
        from torch import distributed

        if self.size == 1 or distributed.is_initialized():
            yield
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self.gather()
        backend = "nccl" if device.type == "cuda" else "gloo"
        store = distributed.PrefixStore(f"group/{next(self.names)}", self.store)
        distributed.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.size, timeout=timedelta(hours=2)
        )
        try:
            yield
        except BaseException:
            # Destroying a group waits for its collectives, which the other ranks will never finish.
            with suppress(RuntimeError):
                distributed.distributed_c10d._abort_process_group()
            raise
        distributed.destroy_process_group()

    def _receive(self, key: str, rank: int, waiting: Callable[[], object]) -> Any:
        beats = 0
        heard = time.monotonic()
        while not self.store.check([key]):
            if self.store.check(["failed"]):
                raise ActcacheError(f"rank {self.store.get('failed').decode()} failed; finished work is kept")
            latest = self.store.add(f"beats/{rank}", 0)
            if latest != beats:
                beats = latest
                heard = time.monotonic()
            if beats and time.monotonic() - heard > SILENT_SECONDS:
                raise ActcacheError(f"rank {rank} has died; finished work is kept, and the same launch goes on from it")
            waiting()
            time.sleep(POLL_SECONDS)
        pieces = [self.store.get(f"{key}/{number}") for number in range(int(self.store.get(key)))]
        return json.loads(b"".join(pieces))


@contextmanager
def together(shared: bool = True) -> Iterator[Ranks]:
    """One job's ranks. Without `shared` storage to meet in, each process works alone."""
    if not shared or launched_rank() is None:
        yield Ranks()
        return
    from torch import distributed

    store, rank, size = _launch()
    done = threading.Event()
    # torchrun keeps its store when it restarts its workers.
    store = distributed.PrefixStore(f"actcache/{os.environ['TORCHELASTIC_RESTART_COUNT']}/{next(_JOBS)}", store)

    def beat() -> None:
        with suppress(distributed.DistError):
            while store.add(f"beats/{rank}", 1) and not done.wait(BEAT_SECONDS):
                pass

    threading.Thread(target=beat, daemon=True).start()
    ranks = Ranks(rank, size, store)
    try:
        yield ranks
        ranks.gather()
        # The store lives on rank 0's node, so that rank leaves last.
        left = ranks.counter()
        left(1)
        while ranks.is_first and left(0) < size:
            time.sleep(POLL_SECONDS)
    except distributed.DistError as error:
        raise ActcacheError(f"lost the other ranks ({first_line(error)}); finished work is kept") from None
    except BaseException:
        with suppress(distributed.DistError):
            store.compare_set("failed", "", str(rank))
        raise
    finally:
        done.set()


_JOBS = itertools.count()


@cache
def _launch() -> tuple[Any, int, int]:
    from torch import distributed

    return next(distributed.rendezvous("env://"))
