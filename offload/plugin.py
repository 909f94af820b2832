"""The plugin interface. It is provisional: a release that changes it raises `API_VERSION`."""

from .device.contract import API_VERSION, Plugin
from .device.registry import register

__all__ = ["API_VERSION", "Plugin", "register"]
