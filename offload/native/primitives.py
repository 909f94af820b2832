"""How a Python function is given a meaning in compiled code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from llvmlite import ir
from numba import types

F = TypeVar("F", bound=Callable[..., Any])

I32 = ir.IntType(32)
I64 = ir.IntType(64)


def symbol_address(builder: Any, symbol: str) -> Any:
    """The address of a process-wide symbol. The linker fills it in, so code that uses it can be cached."""
    declared = builder.module.globals.get(symbol) or ir.GlobalVariable(builder.module, ir.IntType(8), symbol)
    return builder.ptrtoint(declared, I64)


def pointer(builder: Any, address: Any, element: Any = I64) -> Any:
    return builder.inttoptr(address, element.as_pointer())


def stack_slot(builder: Any, nbytes: int) -> Any:
    """The address of uninitialised stack memory. numba's own helper would clear it on every call."""
    with builder.goto_entry_block():
        slot = builder.alloca(ir.ArrayType(I64, -(-nbytes // 8)))
        slot.align = 64
    return builder.ptrtoint(slot, I64)


def is_integer(kind: Any) -> bool:
    return isinstance(kind, types.Integer | types.Boolean)


@dataclass
class CallSite:
    """One call in compiled code, while its LLVM instructions are being written."""

    context: Any
    builder: Any
    types: tuple[Any, ...]
    values: tuple[Any, ...]

    def word(self, position: int) -> Any:
        kind, value = self.types[position], self.values[position]
        if is_integer(kind):
            return self.context.cast(self.builder, value, kind, types.int64)
        if value.type != I64:
            raise TypeError(f"{kind} does not fit in a word")
        return value

    def words(self) -> list[Any]:
        return [self.word(position) for position in range(len(self.values))]

    def call(self, address: Any, arguments: list[Any], result: Any = I64, fixed: int | None = None) -> Any:
        """Call a C function. `fixed` counts the named parameters of a variadic one.

        Linux's 64-bit conventions give a narrower integer parameter a whole register or stack
        slot, so any of them can be passed as a word.
        """
        prototype = ir.FunctionType(result, [I64] * (fixed or len(arguments)), var_arg=fixed is not None)
        return self.builder.sext(self.builder.call(pointer(self.builder, address, prototype), arguments), I64)


class Primitive(NamedTuple):
    emit: Callable[[CallSite], Any]
    returns: Any


PRIMITIVES: dict[Callable[..., Any], Primitive] = {}


def primitive(emit: Callable[[CallSite], Any], returns: Any = types.int64) -> Callable[[F], F]:
    """Decorate a function so that compiled code runs the instructions from `emit` in its place.

    `returns` is a numba type; or a function from the argument types to one, or to None if it refuses them.
    """

    def register(function: F) -> F:
        PRIMITIVES[function] = Primitive(emit, returns)
        return function

    return register


def symbol_of(definition: Any) -> str:
    """The process-wide name under which machine code finds a function, or a struct's static instance."""
    return f"{definition.__module__}.{definition.__qualname__}"


def compiled_only(name: str) -> Callable[..., Any]:
    def stand_in(*_: Any) -> Any:
        raise TypeError(f"{name} exists only in compiled code")

    stand_in.__name__ = name
    return stand_in
