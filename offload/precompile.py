"""Filling the cache of machine code ahead of its use, as for a container image. It starts no device."""

import importlib
import os
import pkgutil
import sys

import offload

from .core.errors import OffloadError
from .device import registry
from .native import cache
from .native.functions import UNITS
from .native.machine_code import processor

_PROGRESS_LINES = 20  # a build's log keeps every one


def _import_all_compiled_code() -> None:
    """A plugin's module must import all of its compiled functions, as it does for `open` to name them."""
    for module in pkgutil.walk_packages(offload.__path__, "offload."):
        if module.name != "offload.__main__":
            importlib.import_module(module.name)
    for plugin in registry.entry_points():
        try:
            plugin.load()
        except Exception as error:
            print(f"Skipping the {plugin.name} plugin, which cannot be imported: {error!r}", file=sys.stderr)


def fill_cache() -> None:
    directory = cache.writable_directory()
    if directory is None:
        tried = ", ".join(map(str, cache.directories()))
        raise OffloadError(f"compile: none of {tried} can be written; set NUMBA_CACHE_DIR to one that can")
    _import_all_compiled_code()
    units = [unit for unit in UNITS.values() if cache.can_keep(unit.function)]
    print(f"Compiling {len(units)} functions for the processor {processor().name!r}.", flush=True)
    for count, unit in enumerate(units, 1):
        unit.code()
        if cache.read(unit.function) is None:
            raise OffloadError(f"compile: cannot write {unit.symbol} to {directory}; is the disk full?")
        if count * _PROGRESS_LINES % len(units) < _PROGRESS_LINES:
            print(f"{count:>5} of {len(units)}", flush=True)
    for prepare in cache.PREPARATIONS:
        prepare()
    print(f"Filled {directory}")
    if "NUMBA_CPU_NAME" not in os.environ:
        print("It serves only this model of processor. For more, set NUMBA_CPU_NAME and NUMBA_CPU_FEATURES.")
