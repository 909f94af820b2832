"""numba's disk cache, keyed on all the source that a compiled function can contain.

numba itself looks only at the function's own file, and so serves stale machine code after a helper or a
struct in another file has changed.
"""

import contextlib
import functools
import hashlib
import inspect
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from .numba_internals import (
    CompileResultCacheImpl,
    FunctionCache,
    InTreeCacheLocator,
    NullCache,
    UserProvidedCacheLocator,
    UserWideCacheLocator,
    cpu_target,
    relies_on,
)

_OFFLOAD = Path(__file__).parents[1]


@functools.cache
def _digest(directory: Path) -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(directory.rglob("*.py")))).digest()


@functools.cache
def _stamp(directory: Path) -> str:
    """Stands for the compiler, the processor, our source, and that of the package around `directory`."""
    while (directory.parent / "__init__.py").exists():
        directory = directory.parent
    compiler = repr((numba.__version__, cpu_target.target_context.codegen().magic_tuple())).encode()
    return hashlib.sha256(compiler + _digest(_OFFLOAD) + _digest(directory)).hexdigest()[:16]


class _Storage(CompileResultCacheImpl):  # type: ignore[misc]
    # The package's own directory comes last: files left there by `pip uninstall` shadow a later install.
    _locator_classes = (UserProvidedCacheLocator, UserWideCacheLocator, InTreeCacheLocator)

    def __init__(self, function: Callable[..., Any]) -> None:
        self._stamp = _stamp(Path(inspect.getfile(function)).parent)
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        """The stamp goes in the files' names, so that a name only ever stands for one content.

        numba writes its index before the code, and takes no lock. With the stamp only in the index, two
        machines that share a home directory could give one name to code for different processors.
        """
        return f"{super().get_filename_base(fullname, abiflags)}-{self._stamp}"


class _PackageCache(FunctionCache):  # type: ignore[misc]
    _impl_class = _Storage

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # The base class first imports all of numba's NumPy support, which our machine code never calls.
            return self._load_overload(signature, context)
        except (EOFError, OSError, pickle.UnpicklingError):  # a crash can leave a file cut short
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, data: Any) -> None:
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):  # a full disk, say
            super().save_overload(signature, data)


relies_on(CompileResultCacheImpl, "_locator_classes", "get_filename_base")
relies_on(FunctionCache, "_impl_class", "_load_overload", "load_overload", "save_overload", "flush")


def cache_for(function: Callable[..., Any]) -> Any:
    try:
        return _PackageCache(function)
    except RuntimeError:  # no directory is writable
        return NullCache()
