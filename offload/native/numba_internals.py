"""Every name that we take from `numba.core` and `numba.cpython`, which numba may change in any release.

Supporting a new numba starts here. A name that has gone stops the import, with an error that says so. The
attributes that we override or set are listed by `relies_on`, since a renamed one would be ignored silently.
"""

import functools
from typing import Any

from .assumptions import assumption, unsupported

try:
    from numba.core import cgutils
    from numba.core.caching import (
        CompileResultCacheImpl,
        FunctionCache,
        InTreeCacheLocator,
        NullCache,
        UserProvidedCacheLocator,
        UserWideCacheLocator,
    )
    from numba.core.ccallback import CFunc
    from numba.core.codegen import JITCodeLibrary
    from numba.core.compiler import Flags, compile_internal
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.imputils import (
        lower_builtin,
        lower_constant,
        lower_getattr_generic,
        lower_setattr_generic,
    )
    from numba.core.registry import cpu_target
    from numba.core.runtime._nrt_python import c_helpers as runtime_helpers
    from numba.core.typing.templates import (
        AbstractTemplate,
        AttributeTemplate,
        infer_getattr,
        infer_global,
        signature,
    )
    from numba.cpython import slicing
except ImportError as error:
    raise ImportError(unsupported(f"it needs a private part of numba that has moved ({error})")) from error

__all__ = [
    "AbstractTemplate",
    "AttributeTemplate",
    "CFunc",
    "CompileResultCacheImpl",
    "Flags",
    "FunctionCache",
    "InTreeCacheLocator",
    "JITCodeLibrary",
    "NullCache",
    "UserProvidedCacheLocator",
    "UserWideCacheLocator",
    "cgutils",
    "compile_internal",
    "cpu_target",
    "global_compiler_lock",
    "infer_getattr",
    "infer_global",
    "items_of_list",
    "lower_builtin",
    "lower_constant",
    "lower_getattr_generic",
    "lower_setattr_generic",
    "relies_on",
    "runtime_helpers",
    "signature",
    "slicing",
]


def items_of_list(context: Any, builder: Any, kind: Any, value: Any) -> tuple[Any, Any]:
    """The address and the number of a list's items. The import is slow, and few programs need it."""
    from numba.cpython.listobj import ListInstance

    instance = ListInstance(context, builder, kind, value)
    return instance.data, instance.size


def relies_on(owner: type, *names: str) -> None:
    """Have the self-check confirm that a class of numba's still has these private attributes."""
    for name in names:
        assumption(f"numba's {owner.__name__} has `{name}`")(functools.partial(hasattr, owner, name))
