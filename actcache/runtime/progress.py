"""The one progress bar, and notices. Both go to standard error, which leaves standard output for results."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from actcache.runtime.messages import presentable
from actcache.runtime.ranks import Ranks, launched_rank

SECONDS_BETWEEN_LOG_LINES = 30
SECONDS_WORTH_A_LINE = 2

# Messages quote users' text, which must never be read as markup.
console = Console(stderr=True, markup=False, emoji=False, highlight=False)


def notify(message: str) -> None:
    """Tell the user of a choice that was made for them, or of something that was left out."""
    console.print(presentable(message), soft_wrap=True)


@contextmanager
def progress(
    label: str, total: int | None, unit: str, ranks: Ranks | None = None, parts: int = 1
) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount of work done. A log file gets lines in place of a bar.

    Only rank 0 shows anything. Given `ranks`, it shows their sum, and the block ends when all have finished.
    Where one unit may take long, the amounts are in `parts` of a unit.
    """
    ranks = ranks or Ranks()
    add = ranks.counter()
    if total is not None:
        total = sum(ranks.gather(total))
    shown = not launched_rank()
    live = shown and (console.is_terminal or console.is_jupyter)
    start = logged = time.monotonic()
    done = 0.0

    def status() -> str:
        rate = done / max(time.monotonic() - start, 1e-6)
        count = f"{int(done):,} {unit}" if total is None else f"{int(done):,}/{total:,} {unit}"
        if not total or not 0 < done < total:
            return f"{count}, {rate:,.1f}/s"
        return f"{count}, {rate:,.1f}/s, {timedelta(seconds=round((total - done) / rate))} left"

    def advance(amount: int) -> None:
        nonlocal done, logged
        done = add(amount) / parts
        if live:
            bar.update(task, completed=done, status=status())
        elif shown and time.monotonic() - logged > SECONDS_BETWEEN_LOG_LINES:
            logged = time.monotonic()
            notify(f"{label}: {status()}")

    columns = TextColumn(label, markup=False), BarColumn(), TextColumn("{task.fields[status]}")
    # Redirected, a result that is printed meanwhile would go to standard error.
    with Progress(*columns, console=console, transient=True, disable=not live, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total, status=status())
        yield advance
        ranks.gather(waiting=lambda: advance(0))
        advance(0)
    seconds = time.monotonic() - start
    if shown and total and seconds > SECONDS_WORTH_A_LINE:
        notify(f"{label}: {status()}, in {seconds:.1f} s")
