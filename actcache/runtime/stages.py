"""Lists of stages as users write them: `0,8,20-28`."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from actcache.runtime.errors import ActcacheError

StageSpec = str | int | Iterable[int] | None


def choose_stages(spec: StageSpec, available: Sequence[int], owner: str) -> list[int]:
    """The stages that `spec` names, in order; None names all that `owner` has."""
    if spec is None:
        return list(available)
    chosen: set[int] = set()
    for stage in _parse(spec) if isinstance(spec, str) else [spec] if isinstance(spec, int) else spec:
        if stage not in available:
            raise ActcacheError(f"stage {stage} does not exist: {owner} has stages {format_stages(available)}")
        chosen.add(int(stage))
    if not chosen:
        raise ActcacheError("the list of stages is empty")
    return sorted(chosen)


def format_stages(stages: Iterable[int]) -> str:
    runs = ([stage for _, stage in run] for _, run in groupby(enumerate(stages), lambda at: at[1] - at[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _parse(spec: str) -> Iterable[int]:
    for piece in spec.split(","):
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", piece)
        stages = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not stages:
            raise ActcacheError(f"cannot read {piece!r} as a stage or a rising range; write stages as 0,8,20-28")
        yield from stages
