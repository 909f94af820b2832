"""Calling compiled code from Python, quickly.

A call through ctypes or numba's dispatcher costs as much as a whole small copy. So a `builtin` is a built-in
function of CPython, like `len`. All of them share one piece of machine code, which converts the arguments as
the function's annotations say:

=========== ===================== =============================================================
Annotation  Python passes         The compiled function gets
=========== ===================== =============================================================
`int`       any integer           its value, clamped to 64 signed bits
`Text`      bytes                 the address of the characters
a `Struct`  an instance           that struct itself, and not a copy
`Object`    anything              the object's address, which `cpython` can read under the GIL
=========== ===================== =============================================================

A parameter may have a default, which must be 0. The result is an integer; or, if it is annotated as `Object`,
a new reference that the function made, or 0 with Python's exception set.
"""

import ctypes
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, cast

from .cpython import (
    CDataObject,
    PyBytes_AsString,
    PyErr_BadArgument,
    PyErr_Occurred,
    PyLong_FromLongLong,
    PyNumber_AsSsize_t,
    PyObject,
    is_instance,
    release_gil,
    restore_gil,
)
from .functions import address_of, compiled, helper
from .instructions import call
from .primitives import F
from .signatures import Object
from .structs import Int32, Struct, Text, at, local

_MAX_ARGUMENTS = 13
_METH_FASTCALL = 0x80
_INTEGER, _TEXT, _OBJECT = range(3)  # a struct's kind is the address of its class
_KINDS = {int: _INTEGER, bool: _INTEGER, Text: _TEXT, Object: _OBJECT}

_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_never_freed: list[object] = []


class _Words(Struct):
    values: Annotated[list[int], _MAX_ARGUMENTS]


class _Definition(Struct):
    """CPython's PyMethodDef, followed by what `_call_builtin` needs. It is the built-in function's `self`."""

    name: Text
    code: int
    flags: Int32
    doc: Text

    function: int
    releases_gil: bool
    returns_object: bool
    required: int
    arity: int
    kinds: _Words


@helper
def _as_word(argument: Object, kind: int) -> int:
    """A bad argument sets Python's exception."""
    if kind == _INTEGER:
        return PyNumber_AsSsize_t(argument, 0)
    if kind == _TEXT:
        return PyBytes_AsString(argument)
    if at(PyObject, argument).type == kind or is_instance(argument, kind):
        return at(CDataObject, argument).buffer
    return PyErr_BadArgument()


@compiled
def _call_builtin(self: Object, arguments: list[int], count: int) -> int:
    definition, converted = at(_Definition, at(CDataObject, self).buffer), local(_Words)
    if not definition.required <= count <= definition.arity:
        PyErr_BadArgument()
        return 0
    w = converted.values
    for number in range(count, definition.arity):
        w[number] = 0
    for number in range(count):
        kind = definition.kinds.values[number]
        w[number] = arguments[number] if kind == _OBJECT else _as_word(arguments[number], kind)
        if kind != _OBJECT and PyErr_Occurred():
            return 0
    thread = release_gil(definition.releases_gil)
    # In Linux's calling conventions a function ignores surplus arguments, so one call serves every arity.
    result = call(
        definition.function, w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12]
    )
    restore_gil(thread)
    return result if definition.returns_object else PyLong_FromLongLong(result)


def _expose(function: Callable[..., Any], releases_gil: bool) -> Callable[..., Any]:
    *parameters, result = inspect.get_annotations(function).values()
    definition = _Definition(function.__name__.encode(), address_of(_call_builtin), _METH_FASTCALL)
    definition.function, definition.arity = address_of(function), len(parameters)
    definition.required = len(parameters) - len(inspect.unwrap(function).__defaults__ or ())
    definition.releases_gil, definition.returns_object = releases_gil, result == Object
    definition.kinds.values[: len(parameters)] = [_KINDS.get(each, id(each)) for each in parameters]
    return cast(Callable[..., Any], _new_function(ctypes.addressof(definition), definition, None))


class _Unloaded:
    """What a builtin calls until its machine code has been loaded."""

    def __init__(self, function: Callable[..., Any], releases_gil: bool, undone_by: Any = None) -> None:
        self._function, self._releases_gil, self._undone_by = function, releases_gil, undone_by
        # A `partial` forwards a call in C, and its target can be replaced; a Python wrapper is much slower.
        self.builtin = functools.partial(self)

    def load(self) -> None:
        if self._undone_by:
            preload(self._undone_by)
        exposed = _expose(self._function, self._releases_gil)
        # A `partial` holds no reference to its target during a call. If two threads load at once, the second
        # would otherwise free the function that the first is already running.
        _never_freed.append((self, exposed))
        self.builtin.__setstate__((exposed, (), self.builtin.keywords, None))  # type: ignore[attr-defined]

    def __call__(self, *arguments: Any) -> Any:
        self.load()
        return self.builtin(*arguments)


def builtin(function: F) -> F:
    """Compile an adapter, which only Python calls. It runs with the GIL held."""
    return with_gil(compiled(function))


def with_gil(function: F, *, undone_by: Callable[..., Any] | None = None) -> F:
    """A builtin for a brief `compiled` function. `undone_by` is a finaliser's, to `preload` along with it."""
    return cast(F, _Unloaded(function, False, undone_by).builtin)


def without_gil(function: F) -> F:
    """A builtin for a `compiled` function that may wait. Other threads can run Python meanwhile."""
    return cast(F, _Unloaded(function, True).builtin)


def preload(function: Callable[..., Any]) -> None:
    """Load a builtin that a finaliser will call. Loading takes numba's lock, and a finaliser must not."""
    target = function.func  # type: ignore[attr-defined]
    if isinstance(target, _Unloaded):
        target.load()
