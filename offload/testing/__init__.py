"""Conformance checks, for the authors of plugins and for those who test OpenMP runtimes."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["ConformanceError", "Runtime", "check_device"]

if TYPE_CHECKING:
    from .conformance import ConformanceError, check_device
    from .runtime import Runtime
else:

    def __getattr__(name: str) -> object:
        """They are loaded at first use, so that `import offload` does not pay for them."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(".runtime" if name == "Runtime" else ".conformance", __name__)
        return getattr(module, name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
