"""What a call in a user's `@njit` function reaches when it runs, and how its exception gets out.

`user_calls` writes the other end into the user's function, and so into the user's disk cache, which outlives
an upgrade of offload. These must therefore stay as they are: the numbers below, the first field of a
Link, the parameters of an entry and of `_call_function`, and the names `_Gateway` and `CompiledFailure`.
"""

import importlib.util
import os
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from . import libc
from .callbacks import Raised, fetch_exception, is_foreign_thread, is_main_thread, mark_foreign_thread
from .cpython import (
    Py_AddPendingCall,
    Py_DecRef,
    Py_IncRef,
    PyErr_NormalizeException,
    PyErr_Occurred,
    PyErr_SetObject,
    PyEval_GetGlobals,
    PyException_SetTraceback,
    PyObject,
    PyObject_CallFunctionObjArgs,
    PyObject_SetAttrString,
    PyObject_Vectorcall,
)
from .functions import address_of, compiled, helper
from .instructions import call
from .structs import Struct, Text, Word, at, local, static

# An entry returns one of the first three, as a plugin does. After RAISED the user's function raises a
# CompiledFailure. After ABANDONED it returns at once with no exception, which the main thread will get.
FAILED, DONE, DECLINED, RAISED, ABANDONED = range(5)
# What the calling function does with an exception.
PASSES_ON, DROPS, CATCHES = range(3)


class Link(Struct):
    """One operation, for one set of argument types. It lasts as long as the process."""

    # The address of a compiled function (link, values, result), which is tried first, or 0. It needs no GIL.
    entry: int
    function: int  # the Python function that takes over if the entry declines
    keywords: int  # a tuple of the names under which that gets the boxed arguments
    raise_failure: int  # the Python function that raises a failure which the entry has recorded


class _Gateway(Word):
    """The address of `_call_function`, once any Link has been made."""


class _State(Struct):
    raised: int  # the address of `_raised`
    none: int
    deferred: int  # the exception that the main thread is about to get, or 0
    thread_pool: Text  # the path of numba's library that runs `prange` loops on OpenMP


GATEWAY, _STATE = static(_Gateway), static(_State)
_raised = threading.local()
_STATE.raised, _STATE.none = id(_raised), id(None)
_RTLD_IF_LOADED = os.RTLD_LAZY | os.RTLD_NOLOAD
_never_freed: list[object] = []


class CompiledFailure(Exception):
    """numba raises only a class that it knows when it compiles. Making this one raises the true error."""

    def __new__(cls) -> NoReturn:
        raise vars(_raised).pop("exception")


@helper
def _is_in_region_of(library: int) -> bool:
    get_level = libc.dlsym(library, "omp_get_level")
    return get_level != 0 and call(get_level) & 0xFFFFFFFF != 0  # it returns C's `int`


@helper
def _is_in_parallel_loop() -> bool:
    """The thread that starts a loop takes a share of it too. PyOMP's runtime is among the global symbols."""
    thread_pool = libc.dlopen(_STATE.thread_pool, _RTLD_IF_LOADED)
    return is_foreign_thread() or _is_in_region_of(0) or (thread_pool != 0 and _is_in_region_of(thread_pool))


@compiled
def _raise_deferred(unused: int) -> int:
    exception, _STATE.deferred = _STATE.deferred, 0
    PyErr_SetObject(at(PyObject, exception).type, exception)
    Py_DecRef(exception)
    return -1


@helper
def _defer(exception: int) -> None:
    """Have the main thread raise it when it next runs Python, unless another came first."""
    if not _STATE.deferred:
        Py_IncRef(exception)
        _STATE.deferred = exception
        Py_AddPendingCall(address_of(_raise_deferred), 0)


@helper
def _take_exception(handling: int) -> int:
    """numba drops an exception in a parallel loop, so there it is deferred.

    PyOMP drops one in any `with openmp(...)` block. Nothing says whether a caller further up is in one, so
    beside PyOMP it is deferred as well as raised. An `except` in compiled code does not tell us either, and
    the exception may stay here for long. So it loses its traceback, which would keep the arrays alive.
    """
    raised = local(Raised)
    fetch_exception(raised)
    PyErr_NormalizeException(raised.type, raised.value, raised.traceback)
    exception, is_dropped = raised.value.value, handling == DROPS or _is_in_parallel_loop()
    PyException_SetTraceback(exception, _STATE.none)
    if is_dropped or (handling == PASSES_ON and is_main_thread() and libc.dlsym(0, "__tgt_get_device_info")):
        _defer(exception)
    if not is_dropped:
        PyObject_SetAttrString(_STATE.raised, "exception", exception)
    for reference in (raised.type.value, exception, raised.traceback.value):
        Py_DecRef(reference)
    return ABANDONED if is_dropped else RAISED


@compiled
def _call_function(link: Link, outcome: int, boxed: int, result: Word, handling: int) -> int:
    """Finish a call that its entry has not. The caller holds the GIL, and may have an exception set already.

    After DONE, `result` is a new reference.
    """
    if not PyEval_GetGlobals():
        mark_foreign_thread()
    if PyErr_Occurred():
        return _take_exception(handling)
    if outcome == DECLINED:
        result.value = PyObject_Vectorcall(link.function, boxed, 0, link.keywords)
    else:
        result.value = PyObject_CallFunctionObjArgs(link.raise_failure, 0)
    return DONE if result.value else _take_exception(handling)


def publish(
    link: Link, function: Callable[..., Any], keywords: tuple[str, ...], raise_failure: Callable[[], NoReturn]
) -> int:
    """Complete a Link, and return its address."""
    if not GATEWAY.value:
        thread_pool = importlib.util.find_spec("numba.np.ufunc.omppool")
        _STATE.thread_pool = os.fsencode(thread_pool.origin or "") if thread_pool else None
        GATEWAY.value = address_of(_call_function)
    _never_freed.append((link, function, keywords, raise_failure))
    link.function, link.keywords, link.raise_failure = id(function), id(keywords), id(raise_failure)
    return address_of(link)
