"""Exact activation patching and attention knockout, which compute only what an edit can change."""

import lazy_loader

# The names are those of the stub beside this file. Each is imported on first use, so `--help` never waits for torch.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __dir__() -> list[str]:
    return list(__all__)
