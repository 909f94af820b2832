"""Conformance checks, for the authors of plugins and for those who test OpenMP runtimes."""

from .conformance import ConformanceError, check_device
from .runtime import Runtime

__all__ = ["ConformanceError", "Runtime", "check_device"]
