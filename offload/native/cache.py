"""numba's disk cache, keyed on all the source that a compiled function can contain.

numba itself looks only at the function's own file, and serves stale code after a callee changes.
"""

import contextlib
import functools
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching
from numba.core.registry import cpu_target

_CORE = Path(__file__).parents[1]


@functools.cache
def _digest(directory: Path) -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(directory.rglob("*.py")))).digest()


class _PackageStamp:
    _py_file: str

    def get_disambiguator(self) -> str:
        """Part of the files' names, which must stand for one content each.

        numba writes its index first, and takes no lock: two machines that share a home directory could
        otherwise give one name to code for different processors.
        """
        package = Path(self._py_file).parent
        while (package.parent / "__init__.py").exists():
            package = package.parent
        compiler = repr((numba.__version__, cpu_target.target_context.codegen().magic_tuple())).encode()
        return hashlib.sha256(compiler + _digest(_CORE) + _digest(package)).hexdigest()[:16]


class _Storage(caching.CompileResultCacheImpl):  # type: ignore[misc]
    # The package's own directory comes last: files left there by `pip uninstall` shadow a later install.
    _locator_classes = tuple(
        type(locator.__name__, (_PackageStamp, locator), {})
        for locator in (
            caching.UserProvidedCacheLocator,
            caching.UserWideCacheLocator,
            caching.InTreeCacheLocator,
        )
    )


class _PackageCache(caching.FunctionCache):  # type: ignore[misc]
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


def cache_for(function: Callable[..., Any]) -> Any:
    try:
        return _PackageCache(function)
    except RuntimeError:  # no directory is writable
        return caching.NullCache()
