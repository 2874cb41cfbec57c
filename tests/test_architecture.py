"""The table of docs/architecture.md, and no circle of imports. Imports within functions and for types count too."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LIBRARIES = {"transformers", "nnsight"}
TRACING = {"runtime", "data", "tracing", *LIBRARIES}
MAY_IMPORT = {
    "runtime": set(),
    "stats": {"runtime"},
    "data": {"runtime"},
    "store": {"runtime"},
    "tracing": TRACING,
    "extraction": TRACING | {"stats", "store"},
    "patching": TRACING | {"stats", "store"},
    "model": TRACING | {"stats", "store", "extraction", "patching"},
    "lenses": {"runtime", "stats", "store"},
    "heads": TRACING | {"stats"},
}


def module_name(path):
    parts = [part for part in path.relative_to(ROOT).with_suffix("").parts if part not in ("actcache", "__init__")]
    return ".".join(["actcache", *parts])


FILES = [
    path
    for folder in ("actcache", "lenses", "heads", "cli")
    for path in (ROOT / folder).rglob("*.py*")
    if path.suffix in (".py", ".pyi")
]
MODULES = set(map(module_name, FILES))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            # Only the stubs of the packages' public names have relative imports.
            source = ".".join(filter(None, [module_name(path) if node.level else "", node.module]))
            for alias in node.names:
                yield f"{source}.{alias.name}" if f"{source}.{alias.name}" in MODULES else source


def folder_of(name):
    top, *rest = name.split(".")
    return (rest or ["actcache"])[0] if top == "actcache" else top if top in LIBRARIES else None


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_each_folder_imports_only_what_it_may(folder):
    used = {folder_of(name) for path in FILES if folder_of(module_name(path)) == folder for name in imports(path)}
    assert used - {folder, None} <= MAY_IMPORT[folder]


def test_imports_form_no_circle():
    graph = graphlib.TopologicalSorter()
    for path in FILES:
        graph.add(module_name(path), *MODULES.intersection(imports(path)))
    order = list(graph.static_order())  # This raises CycleError, with the circle.
    assert order.index("actcache.runtime.errors") < order.index("actcache.model") < order.index("actcache")
