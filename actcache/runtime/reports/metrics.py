"""The folder that an evaluation writes: `metrics.json`, beside the tables and figures that it lists."""

from collections.abc import Iterable
from typing import Any

from actcache.runtime.folders import Location
from actcache.runtime.outputs import Output

METRICS_FILE = "metrics.json"


def claim_report(location: Location, names: Iterable[str], overwrite: bool, inputs: Iterable[Any] = ()) -> Output:
    """Check, before evaluating, that a report with the files `names` may go there."""
    return Output.claim(location, METRICS_FILE, names, overwrite=overwrite, inputs=inputs)


def write_report(location: Location, metrics: dict[str, Any], files: dict[str, bytes], overwrite: bool) -> None:
    """`metrics` says how much it left out, under a key that ends in `_left_out`, which marks the file as a report."""
    draft = claim_report(location, files, overwrite).draft()
    for name, content in files.items():
        draft.write(name, content)
    draft.publish(list(files), metrics | {"files": list(files)})
