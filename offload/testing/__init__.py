"""Conformance checks, for the authors of plugins."""

from .conformance import ConformanceError, check_device

__all__ = ["ConformanceError", "check_device"]
