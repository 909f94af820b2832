"""Every name that we take from `numba.core` and `numba.cpython`, which numba may change in any release.

Supporting a new numba starts here. A name that has gone stops the import, with an error that says so. The
attributes that we override or set are listed by `relies_on`, since a renamed one would be ignored silently.
"""

import functools
from typing import Any

from .assumptions import assumption, unsupported

try:
    from numba.core import cgutils
    from numba.core import ir as numba_ir
    from numba.core.base import BaseContext as BaseTargetContext
    from numba.core.bytecode import ByteCode, FunctionIdentity
    from numba.core.callconv import BaseCallConv, create_error_model
    from numba.core.codegen import get_host_cpu_features
    from numba.core.compiler import Flags
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.funcdesc import PythonFunctionDescriptor
    from numba.core.imputils import (
        lower_builtin,
        lower_constant,
        lower_getattr_generic,
        lower_setattr_generic,
    )
    from numba.core.interpreter import Interpreter
    from numba.core.lowering import Lower
    from numba.core.registry import cpu_target
    from numba.core.runtime._nrt_python import c_helpers as runtime_helpers
    from numba.core.targetconfig import ConfigStack
    from numba.core.typed_passes import type_inference_stage
    from numba.core.typing.context import BaseContext as BaseTypingContext
    from numba.core.typing.templates import (
        AbstractTemplate,
        AttributeTemplate,
        infer_getattr,
        infer_global,
        signature,
    )
    from numba.core.typing.templates import builtin_registry as typing_registry
    from numba.cpython import slicing
except ImportError as error:
    raise ImportError(unsupported(f"it needs a private part of numba that has moved ({error})")) from error

__all__ = [
    "AbstractTemplate",
    "AttributeTemplate",
    "BaseCallConv",
    "BaseTargetContext",
    "BaseTypingContext",
    "ByteCode",
    "ConfigStack",
    "Flags",
    "FunctionIdentity",
    "Interpreter",
    "Lower",
    "PythonFunctionDescriptor",
    "cgutils",
    "cpu_target",
    "create_error_model",
    "get_host_cpu_features",
    "global_compiler_lock",
    "infer_getattr",
    "infer_global",
    "items_of_list",
    "load_basic_support",
    "lower_builtin",
    "lower_constant",
    "lower_getattr_generic",
    "lower_setattr_generic",
    "numba_ir",
    "relies_on",
    "runtime_helpers",
    "signature",
    "slicing",
    "type_inference_stage",
    "typing_registry",
]


def items_of_list(context: Any, builder: Any, kind: Any, value: Any) -> tuple[Any, Any]:
    """The address and the number of a list's items. The import is slow, and few programs need it."""
    from numba.cpython.listobj import ListInstance

    instance = ListInstance(context, builder, kind, value)
    return instance.data, instance.size


def load_basic_support() -> None:
    """Have numba register its rules for numbers, ranges and tuples. Only compiling needs them."""
    from numba.core.typing import builtins as rules  # noqa: F401
    from numba.cpython import builtins, iterators, numbers, rangeobj, tupleobj  # noqa: F401


def relies_on(owner: type, *names: str) -> None:
    """Have the self-check confirm that a class of numba's still has these private attributes."""
    for name in names:
        assumption(f"numba's {owner.__name__} has `{name}`")(functools.partial(hasattr, owner, name))
