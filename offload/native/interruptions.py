"""Methods that Ctrl-C cannot stop halfway.

Python runs a signal's handler between almost any two steps, even before a function's first line. So no `try`
statement can protect an `__exit__` or a `finally` block, and an exception that is raised inside `__del__` is
lost. Machine code is never interrupted, so these wrappers do the catching there.
"""

import ctypes
import types
from collections.abc import Callable
from typing import Any

from .builtins import builtin, preload
from .callbacks import (
    Raised,
    fetch_exception,
    hold_exception,
    hold_what_is_pending,
    raise_later,
    restore_exception,
)
from .cpython import (
    Py_DecRef,
    PyErr_Clear,
    PyErr_ExceptionMatches,
    PyErr_WriteUnraisable,
    PyObject_CallFunctionObjArgs,
)
from .functions import helper
from .signatures import Object
from .structs import Word, local, static

_MOST_TRIES = 16  # each failure is one more signal, unless the function itself is at fault

# Unlike a Python function, a built-in one does not become a method by being in a class. This makes it one.
as_method: Callable[[Callable[..., Any]], Any] = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("PyInstanceMethod_New", ctypes.pythonapi)
)


class _ExceptionClass(Word):
    """The address of `Exception`."""


_EXCEPTION = static(_ExceptionClass)
_EXCEPTION.value = id(Exception)


@helper
def _call_until_it_returns(function: Object, instance: Object) -> None:
    for _ in range(_MOST_TRIES):
        result = PyObject_CallFunctionObjArgs(function, instance, 0)
        if result:
            Py_DecRef(result)
            return
        PyErr_Clear()


@builtin
def _call_with_cleanup(
    function: Object, cleanup: Object, instance: Object, a: Object = 0, b: Object = 0, c: Object = 0
) -> Object:
    result, raised = PyObject_CallFunctionObjArgs(function, instance, a, b, c, 0), local(Raised)
    if not result:
        fetch_exception(raised)
        _call_until_it_returns(cleanup, instance)
        restore_exception(raised)
    return result


@builtin
def _finalise(function: Object, instance: Object) -> None:
    held = hold_what_is_pending()
    result = PyObject_CallFunctionObjArgs(function, instance, 0)
    if result:
        Py_DecRef(result)
    elif PyErr_ExceptionMatches(_EXCEPTION.value):
        PyErr_WriteUnraisable(function)
    else:
        held = hold_exception(held)
        _call_until_it_returns(function, instance)
    raise_later(held)


def with_cleanup(method: Callable[..., Any], cleanup: Callable[[Any], None]) -> Any:
    """A method that is `method`, but if that raises, calls `cleanup(self)` first.

    `cleanup` starts again if it is interrupted, so each of its steps must be safe to repeat.
    """
    return as_method(types.MethodType(types.MethodType(_call_with_cleanup, method), cleanup))


def finaliser(method: Callable[[Any], None]) -> Any:
    """Decorate a `__del__` that is safe to repeat. If Ctrl-C hits it, it runs again, and the program hears.

    Call `prepare_finalisers` before making an instance.
    """
    return as_method(types.MethodType(_finalise, method))


def prepare_finalisers() -> None:
    preload(_finalise)
