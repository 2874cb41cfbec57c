import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TRACING = {"runtime", "data", "tracing", "transformers", "nnsight"}
MAY_IMPORT = {
    "actcache/runtime": set(),
    "actcache/stats": {"runtime"},
    "actcache/data": {"runtime"},
    "actcache/store": {"runtime"},
    "actcache/tracing": TRACING,
    "actcache/extraction": TRACING | {"stats", "store"},
    "lenses": {"runtime", "stats", "store"},
    "heads": TRACING | {"stats"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]:
                top, *rest = name.split(".")
                yield from rest[:1] if top == "actcache" else {top} & {"transformers", "nnsight"}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_each_folder_imports_only_what_it_may(folder):
    used = {name for path in (ROOT / folder).rglob("*.py") for name in imports(path)}
    assert used - {Path(folder).name} <= MAY_IMPORT[folder]
