"""Sites and stages as users name them. A list of stages is `0,8,20-28`, and -1 is the final one."""

import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral

from actcache.runtime.errors import ActcacheError

StageSpec = str | int | Iterable[int] | None
# In the order in which a layer reaches them.
SITE_KINDS = ("stage", "head", "attention", "mlp")
STORES = ("exact", "int8")
RANGE = re.compile(r"\s*(-?\d+)\s*(?:-\s*(-?\d+)\s*)?")


def choose_stages(spec: StageSpec, available: Sequence[int], owner: str, final: int) -> list[int]:
    """The stages that `spec` names, in order. None names all that `owner` has. `final` is the model's last stage."""
    if spec is None:
        return list(available)
    named: Iterable[int]
    if isinstance(spec, str):
        named = _parse(spec, final)
    elif isinstance(spec, int | Integral):
        named = [int(spec)]
    else:
        named = spec
    chosen = {choose_stage(stage, available, owner, final) for stage in named}
    if not chosen:
        raise ActcacheError("the list of stages is empty")
    return sorted(chosen)


def choose_stage(stage: int, available: Sequence[int], owner: str, final: int) -> int:
    """One stage, counted from 0."""
    try:
        number = _from_start(operator.index(stage), final)
    except TypeError:
        raise ActcacheError(f"a stage is a whole number, not {stage!r}") from None
    if number not in available:
        raise ActcacheError(f"stage {stage} does not exist: {owner} has stages {format_stages(available)}")
    return number


def format_stages(stages: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for stage in stages:
        if runs and stage == runs[-1][-1] + 1:
            runs[-1].append(stage)
        else:
            runs.append([stage])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def describe_sites(layers: dict[str, list[int]]) -> str:
    """As in "stages 0-30, mlp 0-29"."""
    return ", ".join(f"{'stages' if kind == 'stage' else kind} {format_stages(own)}" for kind, own in layers.items())


def _from_start(stage: int, final: int) -> int:
    return stage + final + 1 if -final - 1 <= stage < 0 else stage


def _parse(spec: str, final: int) -> Iterator[int]:
    for piece in spec.split(","):
        stages = range(0)
        if match := RANGE.fullmatch(piece):
            first = _from_start(int(match[1]), final)
            last = _from_start(int(match[2] or match[1]), final)
            stages = range(first, last + 1)
        if not stages:
            raise ActcacheError(f"cannot read {piece!r} as a stage or a rising range; write stages as 0,8,20-28")
        yield from stages
