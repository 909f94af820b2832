"""numba's disk cache, keyed on all the source that a compiled function can contain.

numba itself looks only at the function's own file, and serves stale code after a callee changes.
"""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.core import caching

_CORE = Path(__file__).parents[1]


@functools.cache
def _digest(directory: Path) -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(directory.rglob("*.py")))).digest()


class _PackageStamp:
    _py_file: str

    def get_disambiguator(self) -> str:
        """Part of the files' names. numba writes its index first, so a reused name could be read stale."""
        package = Path(self._py_file).parent
        while (package.parent / "__init__.py").exists():
            package = package.parent
        return hashlib.sha256(_digest(_CORE) + _digest(package)).hexdigest()[:16]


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
        # The base class first imports all of numba's NumPy support, which our machine code never calls.
        return self._load_overload(signature, context)


def cache_for(function: Callable[..., Any]) -> Any:
    try:
        return _PackageCache(function)
    except RuntimeError:  # no directory is writable
        return caching.NullCache()
