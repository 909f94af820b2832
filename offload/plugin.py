"""The plugin interface. It is provisional: a release that changes it raises `API_VERSION`."""

from .core.contract import API_VERSION, Plugin
from .core.registry import register

__all__ = ["API_VERSION", "Plugin", "register"]
