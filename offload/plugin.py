"""The plugin interface. It is provisional, and may change in any release."""

from .core.contract import Plugin
from .core.registry import register

__all__ = ["Plugin", "register"]
