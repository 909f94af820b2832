"""The kinds of function that compiled code can call.

=============== ==============================================================================
`helper`        compiled into each caller; also runs as the plain Python that it is
`inline`        a helper that is always inlined, so that constant arguments specialise it
`compiled`      compiled once, cached on disk, and called by symbol from Python or compiled code
`callback`      stays Python, and takes the GIL; see `callbacks`
`external`      a C function of this process
`FunctionTable` C functions whose addresses are supplied at run time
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
from numba.core import compiler, types
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from .cache import cache_for
from .primitives import I32, I64, CallSite, F, compiled_only, pointer, primitive, symbol_address
from .structs import Reference, Struct

_PROCESS = ctypes.CDLL(None)
_helpers: set[Callable[..., Any]] = set()
_units: dict[Callable[..., Any], "_Unit"] = {}
# Our own threads load code too, and a child forked meanwhile would never get the lock.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


def prototype(arity: int, result: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *[ctypes.c_int64] * arity)


@functools.cache
def _c_function(address: int, arity: int, result: Any = ctypes.c_int64) -> Any:
    return prototype(arity, result)(address)


def _numba_type(annotation: Any) -> Any:
    if annotation is None:
        return types.void
    if typing.get_origin(annotation) is typing.Annotated:
        return types.int64
    if typing.get_origin(annotation) is list:
        return Reference(ctypes.c_int64)
    return Reference(annotation) if issubclass(annotation, Struct) else types.int64


def signature_of(function: Callable[..., Any]) -> Any:
    *parameters, result = map(_numba_type, inspect.get_annotations(function).values())
    return result(*parameters)


def symbol_of(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def arguments_at(site: CallSite, function: Callable[..., Any]) -> list[Any]:
    """The call's words, then the defaults that it leaves out."""
    wanted_types = signature_of(function).args
    parameters = list(inspect.signature(function).parameters.values())
    defaults = [parameter.default for parameter in parameters[len(site.types) :]]
    if len(site.types) > len(parameters) or inspect.Parameter.empty in defaults:
        raise TypeError(f"{function.__name__} takes {len(parameters)} arguments")
    # Everything is a word to LLVM, so a struct of the wrong class would otherwise pass unnoticed.
    for given, wanted in zip(site.types, wanted_types, strict=False):
        if (isinstance(given, Reference) or isinstance(wanted, Reference)) and given != wanted:
            raise TypeError(f"{function.__name__} wants {wanted}, not {given}")
    return site.words() + [I64(int(default)) for default in defaults]


class _SourceLibrary(JITCodeLibrary):  # type: ignore[misc]
    """LLVM code that is only ever linked into its callers. Machine code for it would be time wasted."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _link_into_callers(function: F, *, always_inline: bool) -> F:
    signature = signature_of(function)

    @functools.cache
    def compile_body() -> Any:
        flags = compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
        flags.error_model = "numpy"  # no test for division by zero
        flags.forceinline = always_inline
        contexts = cpu_target.typing_context, cpu_target.target_context
        library = _SourceLibrary(cpu_target.target_context.codegen(), function.__name__)
        return compiler.compile_internal(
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
        for callee in _reachable_units(self.function, set()):
            callee.address()  # its symbol must exist before this function is linked
        signature = signature_of(self.function)
        options = {"error_model": "numpy", "_nrt": False, "no_rewrites": True}
        code = CFunc(self.function, (signature.args, signature.return_type), {}, options)
        code._cache = cache_for(self.function)
        code.compile()
        binding.add_symbol(symbol_of(self.function), code.address)
        return code


def compiled(function: F) -> F:
    """Called from Python, it releases the GIL.

    Compiled callers must import it by name, and such functions must not call each other in a cycle.
    """
    unit = _Unit(function)

    @functools.cache
    def c_function() -> Any:
        return _c_function(unit.address(), function.__code__.co_argcount)

    @functools.wraps(function)
    def from_python(*arguments: Any) -> Any:
        return c_function()(*arguments)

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


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def builtin(entry: Callable[[int, list[int], int], int]) -> Callable[..., Any]:
    """Expose `entry(self, arguments, count)`, a compiled function, as a built-in function of CPython.

    It gets the argument objects' addresses with the GIL held, and returns a new reference. A call
    through ctypes or numba's dispatcher would cost as much as a whole small copy.
    """
    fastcall = 0x80
    method = _MethodDef(entry.__name__.encode(), address_of(entry), fastcall, None)
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    # As the function's `self`, the definition lives as long as the function does.
    function = new(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.addressof(method), method, None)
    return typing.cast(Callable[..., Any], function)


def runs_through(function: Callable[..., Any], compiled_function: Callable[..., Any]) -> None:
    """Have the callers of `function` load the compiled function that its calls turn into."""
    _units[function] = _units[compiled_function]


def external(symbol: str, *, returns_int: bool = False, fixed: int | None = None) -> Callable[..., int]:
    """`returns_int` marks a result of C's 32-bit `int`. `fixed` counts a variadic one's named parameters."""

    def from_python(*arguments: Any) -> int:
        result = ctypes.c_int32 if returns_int else ctypes.c_int64
        return int(_c_function(address, len(arguments), result)(*arguments))

    def emit(site: CallSite) -> Any:
        return site.call(
            symbol_address(site.builder, alias), site.words(), I32 if returns_int else I64, fixed
        )

    # Under its own name it could clash with numba's or LLVM's declaration, whose prototype differs.
    alias = f"offload.{symbol}"
    address = ctypes.cast(_PROCESS[symbol], ctypes.c_void_p).value
    binding.add_symbol(alias, address)
    return primitive(emit)(from_python if fixed is None else compiled_only(symbol))


class FunctionTable:
    """C functions that return `int`. Every call reads `addresses` anew, so an entry can be replaced."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.addresses: dict[str, ctypes.c_void_p] = {}

    def entry(self, symbol: str) -> Callable[..., int]:
        slot = self.addresses[symbol] = ctypes.c_void_p()
        binding.add_symbol(f"{self._name}.{symbol}", ctypes.addressof(slot))

        def from_python(*arguments: Any) -> int:
            return int(_c_function(slot.value, len(arguments), ctypes.c_int32)(*arguments))

        def emit(site: CallSite) -> Any:
            slot_address = symbol_address(site.builder, f"{self._name}.{symbol}")
            return site.call(site.builder.load(pointer(site.builder, slot_address)), site.words(), I32)

        from_python.__name__ = symbol
        return primitive(emit)(from_python)
