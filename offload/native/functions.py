"""The kinds of function that compiled code can call.

=============== ==============================================================================
`helper`        compiled into each caller; also runs as the plain Python that it is
`inline`        a helper that is always inlined, so that constant arguments specialise it
`compiled`      compiled once, cached on disk, and called by symbol from Python or compiled code
`builtin`       compiled likewise, but only for callers in Python; see `builtins`
`callback`      stays Python, and takes the GIL; see `callbacks`
`external`      a C function of this process; see `foreign`
`FunctionTable` C functions whose addresses are supplied at run time; see `foreign`
=============== ==============================================================================

Signatures come from the annotations. No address is baked into machine code, so all of it caches.
"""

import ctypes
import functools
import os
import typing
from collections.abc import Callable
from typing import Any

import numba

from . import cache, machine_code
from .assumptions import verify_assumptions
from .contexts import PrimitiveType
from .machine_code import ObjectCode
from .numba_internals import global_compiler_lock
from .primitives import CallSite, F, primitive, symbol_address, symbol_of
from .signatures import arguments_at, call_c, signature_of
from .translation import call_helper, translate

UNITS: dict[str, "Unit"] = {}  # by their symbols
# Our own threads load code too, and a child forked meanwhile would never get the lock.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


def _returning_as_annotated(function: F, emit: Callable[[CallSite], Any]) -> F:
    return primitive(emit, lambda *_: signature_of(function).return_type)(function)


def _link_into_callers(function: F, *, always_inline: bool) -> F:
    def emit(site: CallSite) -> Any:
        return call_helper(site, function, arguments_at(site, function), always_inline)

    return _returning_as_annotated(function, emit)


def helper(function: F) -> F:
    return _link_into_callers(function, always_inline=False)


def inline(function: F) -> F:
    return _link_into_callers(function, always_inline=True)


class Unit:
    """The machine code of one `compiled` function, built or read from the cache at first use."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.symbol = function, symbol_of(function)
        self._address = 0

    def address(self) -> int:
        if not self._address:
            with global_compiler_lock:
                self._address = self._address or self._load()
        return self._address

    def code(self) -> ObjectCode:
        """From the cache; or else compiled now, and left there."""
        if numba.config.DISABLE_JIT:
            raise RuntimeError("offload's copies are compiled code: unset NUMBA_DISABLE_JIT")
        with global_compiler_lock:
            verify_assumptions()
            return ObjectCode.from_bytes(cache.read_or_make(self.function, self._compile))

    def _compile(self) -> bytes:
        return machine_code.generate(translate(self.function), self.symbol).to_bytes()

    def _load(self) -> int:
        code = self.code()
        for symbol in code.needs:
            if symbol in UNITS:
                UNITS[symbol].address()  # LLVM ends the process if a symbol is missing
        return machine_code.load(code, self.symbol)


def compiled(function: F) -> F:
    """Called from Python, it releases the GIL. Such functions must not call each other in a cycle."""
    unit = Unit(function)

    @functools.wraps(function)
    def from_python(*arguments: Any) -> Any:
        return call_c(unit.address(), arguments)

    def emit(site: CallSite) -> Any:
        return site.call(symbol_address(site.builder, unit.symbol), arguments_at(site, function))

    UNITS[unit.symbol] = unit
    return typing.cast(F, _returning_as_annotated(from_python, emit))


def _emit_address(site: CallSite) -> Any:
    if isinstance(site.types[0], PrimitiveType):
        return symbol_address(site.builder, symbol_of(site.types[0].function))
    return site.word(0)


@primitive(_emit_address)
def address_of(target: Any) -> int:
    """The address of a struct, an array field or a compiled function."""
    return UNITS[symbol_of(target)].address() if callable(target) else ctypes.addressof(target)
