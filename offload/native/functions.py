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
import dis
import functools
import inspect
import os
import typing
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding
from numba import types

from .assumptions import assumption, verify_assumptions
from .cache import cache_for
from .numba_internals import (
    CFunc,
    Flags,
    JITCodeLibrary,
    NullCache,
    compile_internal,
    cpu_target,
    global_compiler_lock,
    relies_on,
)
from .primitives import CallSite, F, primitive, symbol_address, symbol_of
from .signatures import arguments_at, call_c, signature_of

_helpers: set[Callable[..., Any]] = set()
_units: dict[Callable[..., Any], "_Unit"] = {}
# Our own threads load code too, and a child forked meanwhile would never get the lock.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


class _SourceLibrary(JITCodeLibrary):  # type: ignore[misc]
    """LLVM code that is only ever linked into its callers. Machine code for it would be time wasted."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


relies_on(JITCodeLibrary, "_optimize_final_module", "_finalize_final_module", "_finalized")
relies_on(Flags, "no_compile", "no_cpython_wrapper", "no_cfunc_wrapper", "no_rewrites")
relies_on(Flags, "error_model", "forceinline")


def _link_into_callers(function: F, *, always_inline: bool) -> F:
    signature = signature_of(function)

    @functools.cache
    def compile_body() -> Any:
        flags = Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
        flags.error_model = "numpy"  # no test for division by zero
        flags.forceinline = always_inline
        contexts = cpu_target.typing_context, cpu_target.target_context
        library = _SourceLibrary(cpu_target.target_context.codegen(), function.__name__)
        return compile_internal(
            *contexts, library, function, signature.args, signature.return_type, flags, {}
        )

    def emit(site: CallSite) -> Any:
        body, arguments = compile_body(), arguments_at(site, function)
        site.context.add_linking_libs([body.library])
        return site.context.call_internal_no_propagate(site.builder, body.fndesc, signature, arguments)[1]

    _helpers.add(function)
    return primitive(emit, signature.return_type)(function)


def helper(function: F) -> F:
    return _link_into_callers(function, always_inline=False)


def inline(function: F) -> F:
    return _link_into_callers(function, always_inline=True)


def _reachable_units(function: Callable[..., Any], seen: set[Any]) -> list["_Unit"]:
    """The compiled functions that `function` names as globals, directly or through helpers."""
    loads = (step for step in dis.get_instructions(function) if step.opname == "LOAD_GLOBAL")
    named = [function.__globals__.get(step.argval) for step in loads]
    found = []
    for callee in filter(inspect.isfunction, named):
        if callee in _units:
            found.append(_units[callee])
        elif callee in _helpers and callee not in seen:
            seen.add(callee)
            found += _reachable_units(callee, seen)
    return found


def _uncompiled(function: Callable[..., Any]) -> Any:
    signature = signature_of(function)
    options = {"error_model": "numpy", "_nrt": False, "no_rewrites": True}
    return CFunc(function, (signature.args, signature.return_type), {}, options)


@assumption("numba's CFunc keeps its disk cache in `_cache`")
def _cache_can_be_replaced() -> bool:
    def sample() -> None: ...

    return isinstance(getattr(_uncompiled(sample), "_cache", None), NullCache)


class _Unit:
    """The machine code of one `compiled` function, built or read from the cache at first use."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._code: Any = None

    def address(self) -> int:
        if self._code is None:
            with global_compiler_lock:
                self._code = self._code or self._load()
        return int(self._code.address)

    def _load(self) -> Any:
        if numba.config.DISABLE_JIT:
            raise RuntimeError("offload's copies are compiled code: unset NUMBA_DISABLE_JIT")
        verify_assumptions()
        for callee in _reachable_units(self.function, set()):
            callee.address()  # its symbol must exist before this function is linked
        code = _uncompiled(self.function)
        code._cache = cache_for(self.function)
        code.compile()
        binding.add_symbol(symbol_of(self.function), code.address)
        return code


def compiled(function: F) -> F:
    """Called from Python, it releases the GIL.

    Compiled callers must import it by name, and such functions must not call each other in a cycle.
    """
    unit = _Unit(function)

    @functools.wraps(function)
    def from_python(*arguments: Any) -> Any:
        return call_c(unit.address(), arguments)

    def emit(site: CallSite) -> Any:
        return site.call(symbol_address(site.builder, symbol_of(function)), arguments_at(site, function))

    _units[from_python] = unit
    return typing.cast(F, primitive(emit, signature_of(function).return_type)(from_python))


def _emit_address(site: CallSite) -> Any:
    if isinstance(site.types[0], types.Function):
        return symbol_address(site.builder, symbol_of(site.types[0].typing_key))
    return site.word(0)


@primitive(_emit_address)
def address_of(target: Any) -> int:
    """The address of a struct, an array field or a compiled function."""
    return _units[target].address() if callable(target) else ctypes.addressof(target)


def runs_through(function: Callable[..., Any], compiled_function: Callable[..., Any]) -> None:
    """Have the callers of `function` load the compiled function that its calls turn into."""
    _units[function] = _units[compiled_function]
