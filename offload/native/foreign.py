"""Calling C functions, from compiled code and from Python alike."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, cast

from llvmlite import binding

from .primitives import I32, I64, CallSite, F, compiled_only, pointer, primitive, symbol_address
from .signatures import arguments_at, call_c, signature_of
from .structs import Reference

_PROCESS = ctypes.CDLL(None)


def external(symbol: str, *, returns_int: bool = False, fixed: int | None = None) -> Callable[..., int]:
    """A function of the C library or of CPython.

    `returns_int` marks a result of C's 32-bit `int`. `fixed` counts a variadic function's named parameters.
    """

    def from_python(*arguments: Any) -> int:
        result = ctypes.c_int32 if returns_int else ctypes.c_int64
        return int(call_c(address, arguments, result))

    def emit(site: CallSite) -> Any:
        return site.call(
            symbol_address(site.builder, alias), site.words(), I32 if returns_int else I64, fixed
        )

    # Under its own name it could clash with numba's or LLVM's declaration, whose prototype differs.
    alias = f"offload.{symbol}"
    address = ctypes.cast(_PROCESS[symbol], ctypes.c_void_p).value or 0
    binding.add_symbol(alias, address)
    return primitive(emit)(from_python if fixed is None else compiled_only(symbol))


class FunctionTable:
    """The functions of a library that is opened at run time. Each returns C's `int`.

    Every call reads its address from `addresses` anew, so an entry can be replaced at any time.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self.addresses: dict[str, ctypes.c_void_p] = {}
        self._slots: dict[str, ctypes.c_void_p] = {}  # the same, by the prototypes' names

    def address_of(self, prototype: Callable[..., int]) -> int:
        return self._slots[prototype.__name__].value or 0

    def entry(self, suffix: str = "") -> Callable[[F], F]:
        """Decorate a prototype: a function with annotations and no body. Its symbol is its name and `suffix`.

        A call with the wrong number of arguments, or with a struct of another class, is a TypeError: when it
        is compiled, or from Python when it is made.
        """
        return functools.partial(self._declare, suffix)

    def _declare(self, suffix: str, declaration: F) -> F:
        symbol, parameters = declaration.__name__ + suffix, signature_of(declaration).args
        structs = [(n, kind.element) for n, kind in enumerate(parameters) if isinstance(kind, Reference)]
        address = self.addresses[symbol] = self._slots[declaration.__name__] = ctypes.c_void_p()
        binding.add_symbol(f"{self._name}.{symbol}", ctypes.addressof(address))

        @functools.wraps(declaration)
        def from_python(*arguments: Any) -> int:
            if len(arguments) != len(parameters) or not all(isinstance(arguments[n], s) for n, s in structs):
                raise TypeError(f"{declaration.__name__} takes {parameters}, not {arguments}")
            return int(call_c(address.value or 0, arguments, ctypes.c_int32))

        def emit(site: CallSite) -> Any:
            entry = pointer(site.builder, symbol_address(site.builder, f"{self._name}.{symbol}"))
            return site.call(site.builder.load(entry), arguments_at(site, declaration), I32)

        return cast(F, primitive(emit)(from_python))
