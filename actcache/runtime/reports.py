"""The folder that an evaluation writes: `metrics.json`, beside tables and figures."""

from typing import Any

from actcache.runtime.folders import Folder, Location

METRICS_FILE = "metrics.json"


def write_report(location: Location, metrics: dict[str, Any], files: dict[str, bytes], overwrite: bool) -> None:
    folder = Folder.at(location)
    folder.require_vacant(METRICS_FILE, overwrite)
    if folder.has(METRICS_FILE):  # An earlier report's tables must not pass for this one's.
        earlier = folder.read_json(METRICS_FILE)
        for name in set(folder.names()) & set(earlier.get("files", [])):
            folder.remove(name)
    for name, content in files.items():
        folder.write(name, content)
    folder.write_json(METRICS_FILE, metrics | {"files": list(files)})
