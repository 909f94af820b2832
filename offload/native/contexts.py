"""What numba's type inference and lowering consult about our code: a typing context and a target context.

numba's own would first load its support for NumPy, strings and containers, and then search it at each step.
With these, users' functions do not see our primitives either.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from . import machine_code
from .numba_internals import (
    BaseCallConv,
    BaseTargetContext,
    BaseTypingContext,
    create_error_model,
    load_basic_support,
    relies_on,
    signature,
    typing_registry,
)
from .operators import define_operators
from .primitives import I64, PRIMITIVES, CallSite
from .structs import Fields

_LOOPS_AND_TUPLES = "getiter", "iternext", "pair_first", "pair_second", "static_getitem"


class PrimitiveType(types.Callable, types.Opaque):  # type: ignore[misc]
    """numba's type for a function that has been decorated with `primitive`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        super().__init__(function.__name__)

    @property
    def key(self) -> Callable[..., Any]:
        return self.function

    def get_call_type(self, context: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        returns = PRIMITIVES[self.function].returns
        result = returns if isinstance(returns, types.Type) else returns(*arguments)
        return None if keywords or result is None else signature(result, *arguments)

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), True

    def get_impl_key(self, call: Any) -> Callable[..., Any]:
        return self.function


register_model(PrimitiveType)(models.OpaqueModel)
_primitive_type = functools.cache(PrimitiveType)


class _TypingContext(BaseTypingContext):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.insert_attributes(Fields(self))
        self.insert_global(range, next(kind for value, kind in typing_registry.globals if value is range))
        for rule in typing_registry.functions:
            if rule.key in _LOOPS_AND_TUPLES:
                self.insert_function(rule(self))

    def refresh(self) -> None:
        """It takes no other rules. Merely making some of them loads all of numba."""

    def resolve_value_type(self, value: Any) -> Any:
        if callable(value) and value in PRIMITIVES:
            return _primitive_type(value)
        return types.int64 if isinstance(value, str) else super().resolve_value_type(value)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        """It gets a type, an operator, or the name of one of numba's own operations."""
        kind = _primitive_type(function) if function in PRIMITIVES else function
        if isinstance(kind, PrimitiveType):
            return kind.get_call_type(self, arguments, keywords)
        return super().resolve_function_type(function, arguments, keywords)


class _WordConvention(BaseCallConv):  # type: ignore[misc]
    """C's calling convention. A function with no result returns 0, and so does one that would raise."""

    def get_arguments(self, function: Any) -> Any:
        return function.args

    def return_value(self, builder: Any, value: Any) -> None:
        builder.ret(value if value.type == I64 else I64(0))

    def return_user_exc(self, builder: Any, *_: Any, **__: Any) -> None:
        builder.ret(I64(0))

    def init_call_helper(self, builder: Any) -> None:
        """numba's convention keeps its exceptions there."""


def word_function(module: Any, symbol: str, arity: int) -> Any:
    return module.globals.get(symbol) or ir.Function(module, ir.FunctionType(I64, [I64] * arity), symbol)


class _TargetContext(BaseTargetContext):  # type: ignore[misc]
    call_conv: Any = None  # it hides the base class's property

    def __init__(self) -> None:
        super().__init__(_TypingContext(), "cpu")
        self.call_conv = _WordConvention(self)
        self.error_model = create_error_model("numpy", self)  # a division by zero gives 0
        self.refresh()

    @property
    def target_data(self) -> Any:
        return machine_code.target_machine().target_data

    def subtarget(self, **_: Any) -> "_TargetContext":
        """numba would make a copy for each function, to hold the Python objects that ours never have."""
        return self

    def declare_function(self, module: Any, description: Any) -> Any:
        return word_function(module, module.name, len(description.args))

    def get_constant_generic(self, builder: Any, kind: Any, value: Any) -> Any:
        if isinstance(value, str):
            return builder.ptrtoint(self.insert_const_string(builder.module, value), I64)
        if kind == types.int64:
            return I64(int(value))  # numba would leave True as it is, which LLVM refuses
        return super().get_constant_generic(builder, kind, value)

    def get_function(self, function: Any, call: Any, **options: Any) -> Any:
        if not isinstance(function, PrimitiveType):
            return super().get_function(function, call, **options)

        def write(builder: Any, values: Any, *_: Any) -> Any:
            value = PRIMITIVES[function.function].emit(CallSite(self, builder, call.args, tuple(values)))
            return self.get_dummy_value() if call.return_type == types.void else value

        return write

    def get_abi_sizeof(self, kind: Any) -> int:
        """Lowering asks only for debugging information, which we do not keep; and the answer is slow."""
        return 0


relies_on(BaseTypingContext, "refresh", "resolve_value_type", "resolve_function_type")
relies_on(BaseTargetContext, "subtarget", "declare_function", "get_constant_generic", "get_function")


@functools.cache
def target_context() -> Any:
    load_basic_support()
    define_operators()
    return _TargetContext()
