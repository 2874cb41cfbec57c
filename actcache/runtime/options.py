"""What every public function does with its keywords: name the nearest one to a typo."""

import difflib
import inspect
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from actcache.runtime.errors import ActcacheError

Names = str | Sequence[str]
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])


class UnknownOption(ActcacheError, TypeError):
    """A keyword that the function does not have."""


def checks_options(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a public function, so that a mistyped keyword is answered with the one that was probably meant."""
    known = [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Result:
        for name in keywords:
            if name not in known:
                raise UnknownOption(f"{function.__name__} has no option {name!r}", suggestion(name, known))
        return function(*arguments, **keywords)

    return call


def suggestion(name: str, known: Collection[str]) -> str:
    """The remedy for an unknown name: the nearest known one, or else all of them."""
    nearest = difflib.get_close_matches(name, known, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"it has {', '.join(known)}"


def listed(option: str, value: str | int | Iterable[str | int]) -> list[str]:
    """One name, several, or several with commas between them, each once."""
    several = value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    names = [str(each).strip() for each in several]
    if not names or "" in names:
        raise ActcacheError(f"--{option} has an empty name, or none")
    return list(dict.fromkeys(names))


def public_names(value: object) -> list[str]:
    """For a class's `__dir__`, so that tab completion lists the names in its `PUBLIC` and no internals."""
    return sorted(type(value).PUBLIC)  # type: ignore[attr-defined]


def settings_from(kind: Callable[..., Result], arguments: Mapping[str, Any]) -> Result:
    """A dataclass of settings, from a public function's `locals()`. Its parameters have the fields' names."""
    return kind(**{name: arguments[name] for name in inspect.signature(kind).parameters if name in arguments})


def with_help(**passages: str) -> Callable[[Function], Function]:
    """Put passages into a docstring at their `{names}`, so that options which functions share are explained once."""

    def fill(function: Function) -> Function:
        text = inspect.cleandoc(function.__doc__ or "")
        for name, passage in passages.items():
            text = text.replace(f"{{{name}}}", textwrap.indent(passage.strip(), "    ").lstrip())
        function.__doc__ = text
        return function

    return fill
