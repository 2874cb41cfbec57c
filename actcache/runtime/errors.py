"""The errors that a user can act on. Each message is one line: the cause, then the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from actcache.runtime.messages import presentable


class ActcacheError(Exception):
    """Something is wrong with the input, not with actcache. The message is one line: the cause, then the remedy.

    Example:
        >>> try:
        ...     cache = actcache.open("runs/cache")
        ... except actcache.ActcacheError as error:
        ...     print(error)
    """

    def __str__(self) -> str:
        return presentable("; ".join(map(str, self.args)))


class StorageError(ActcacheError):
    """A disk or a server failed. That says nothing of what it holds, so nothing may be skipped or repaired for it."""


class RowError(ActcacheError):
    """One record cannot be used. `--skip-bad` records these and goes on."""

    def __init__(self, source: str, cause: str) -> None:
        super().__init__(source, cause)
        self.source = source
        self.cause = cause

    def __str__(self) -> str:
        return presentable(f"{self.source}: {self.cause}")


class DamageError(ActcacheError):
    """Stored bytes are not those that were written."""

    @property
    def cause(self) -> str:
        """The message without its remedy."""
        return presentable(self.args[0])


@contextmanager
def blaming(source: str) -> Iterator[None]:
    """Name the record that an error within is about."""
    try:
        yield
    except StorageError:
        raise
    except ActcacheError as error:
        raise RowError(source, str(error)) from None


def first_line(error: BaseException) -> str:
    """The gist of a library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def unsupported(model: object, reason: str) -> ActcacheError:
    return ActcacheError(f"{type(model).__name__} is not supported: {reason}")


def require_choice(option: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ActcacheError(f"{option} is {value!r}; choose from {', '.join(map(str, choices))}")


def require_package(name: str, extra: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise ActcacheError(f"this needs actcache's `{extra}` extra; run: pip install {name}") from None


def require_positive(**values: int | None) -> None:
    for option, value in values.items():
        if value is not None and value < 1:
            raise ActcacheError(f"{option} is {value}; it must be at least 1")


def require_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise ActcacheError(f"seed is {seed}; it must be from 0 to {2**32 - 1}")
