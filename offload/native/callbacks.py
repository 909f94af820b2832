"""Calling Python from compiled code.

Python runs a pending signal's handler as soon as any function starts, which after a long copy may be one
of these. The handler's exception, such as Ctrl-C's, belongs to the program: it must not be lost, nor keep a
callback from cleaning up. So it is held back until the main thread runs Python again.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from llvmlite import binding

from . import libc
from .cpython import (
    Py_AddPendingCall,
    Py_DecRef,
    Py_MakePendingCalls,
    PyErr_Fetch,
    PyErr_Restore,
    PyErr_WriteUnraisable,
    PyGILState_Ensure,
    PyGILState_Release,
    PyLong_AsLong,
    PyObject_CallFunction,
    is_python_thread,
)
from .functions import address_of, compiled, helper
from .primitives import I64, CallSite, F, primitive, symbol_address, symbol_of
from .signatures import arguments_at, prototype, signature_of
from .structs import Reference, Struct, Word, at, size_of, static


class Raised(Struct):
    type: Word
    value: Word
    traceback: Word


class _MainThread(Word):
    """Its pthread_t."""


_MAIN_THREAD = static(_MainThread)
_MAIN_THREAD.value = threading.main_thread().ident or 0
os.register_at_fork(after_in_child=lambda: setattr(_MAIN_THREAD, "value", threading.get_ident()))


class _ForeignKey(Word):
    """A pthread key, which is set on a thread that runs Python only for compiled code."""


_FOREIGN_KEY = static(_ForeignKey)
libc.pthread_key_create(_FOREIGN_KEY, 0)


@helper
def is_main_thread() -> bool:
    return libc.pthread_self() == _MAIN_THREAD.value


@helper
def mark_foreign_thread() -> None:
    libc.pthread_setspecific(_FOREIGN_KEY.value, 1)


@helper
def is_foreign_thread() -> bool:
    """Whether Python did not start this thread, as in a `prange` loop. Its Python state does not last."""
    return libc.pthread_getspecific(_FOREIGN_KEY.value) != 0 or not is_python_thread()


@helper
def fetch_exception(raised: Raised) -> None:
    PyErr_Fetch(raised.type, raised.value, raised.traceback)


@helper
def restore_exception(raised: Raised) -> None:
    PyErr_Restore(raised.type.value, raised.value.value, raised.traceback.value)


@helper
def hold_exception(held: int) -> int:
    """The address of a Raised for the exception that is set; `held`, if there is one already."""
    raised = libc.malloc(size_of(Raised)) if not held and is_main_thread() else 0
    if not raised:
        PyErr_WriteUnraisable(0)
        return held
    fetch_exception(at(Raised, raised))
    return raised


@helper
def hold_what_is_pending() -> int:
    """`hold_exception`, for any that the next Python function would raise before its first line."""
    return hold_exception(0) if Py_MakePendingCalls() else 0


@compiled
def _raise_again(raised: Raised) -> int:
    restore_exception(raised)
    libc.free(raised)
    return -1


@helper
def raise_later(held: int) -> None:
    """Have the main thread raise what `hold_exception` gave, if anything, when it next runs Python."""
    if held:
        Py_AddPendingCall(address_of(_raise_again), held)


@compiled
def call_python(function: int, if_failed: int, count: int, first: int, second: int = 0) -> int:
    """Call the Python object at an address, with one or two integers. It must return an integer."""
    thread = PyGILState_Ensure()
    held = hold_what_is_pending()
    answer = (
        PyObject_CallFunction(function, "L", first)
        if count == 1
        else PyObject_CallFunction(function, "LL", first, second)
    )
    result = PyLong_AsLong(answer) if answer else if_failed
    if not answer:
        held = hold_exception(held)
    Py_DecRef(answer)
    raise_later(held)
    PyGILState_Release(thread)
    return result


def _taking_words(function: Callable[..., Any]) -> Callable[..., int]:
    kinds = signature_of(function).args

    def call(*words: int) -> int:
        arguments = [
            kind.element.from_address(word) if isinstance(kind, Reference) else word
            for kind, word in zip(kinds, words, strict=False)
        ]
        return function(*arguments) or 0

    return call


def _publish(function: Callable[..., Any], owner: object, address: int | None) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    binding.add_symbol(symbol_of(function), address)


def callback(function: F) -> F:
    """It takes one or two words, and the GIL. Compiled callers get 0 if it raises."""

    def emit(site: CallSite) -> Any:
        words = [
            symbol_address(site.builder, symbol_of(function)),
            I64(0),
            I64(2),
            *arguments_at(site, function),
            I64(0),
        ]
        return site.call(symbol_address(site.builder, symbol_of(call_python)), words[:5])

    call = _taking_words(function)
    _publish(function, call, id(call))
    return primitive(emit, signature_of(function).return_type)(function)


def users_callback(function: F) -> F:
    """Publish a C function for what users have cached, which may run before any of our code is loaded.

    Its first parameter is where the result goes, since ctypes leaves one undefined after an exception.
    """
    call = _taking_words(function)

    def store_result(result: int, *words: int) -> None:
        if not sys._getframe().f_back:
            mark_foreign_thread()
        ctypes.c_int64.from_address(result).value = call(*words)

    thunk = prototype(1 + function.__code__.co_argcount, None)(store_result)
    _publish(function, thunk, ctypes.cast(thunk, ctypes.c_void_p).value)
    return function
