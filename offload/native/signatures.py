"""A function's annotations as its C prototype, and the check of each compiled call against that."""

import ctypes
import functools
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

from numba import types

from .primitives import I64, CallSite
from .structs import Reference, Struct

Object = Annotated[Any, "PyObject"]  # any object to a caller in Python, and its address in compiled code


def prototype(arity: int, result: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *[ctypes.c_int64] * arity)


@functools.cache
def _c_function(address: int, arity: int, result: Any) -> Any:
    return prototype(arity, result)(address)


def call_c(address: int, arguments: tuple[Any, ...], result: Any = ctypes.c_int64) -> Any:
    """Call a C function from Python, without the GIL. A struct stands for its address.

    The addresses are taken here. If ctypes had to run Python code for them, it would turn a Ctrl-C there
    into an ArgumentError.
    """
    words = [ctypes.addressof(each) if isinstance(each, Struct) else each for each in arguments]
    return _c_function(address, len(words), result)(*words)


def _numba_type(annotation: Any) -> Any:
    if annotation is None:
        return types.void
    if typing.get_origin(annotation) is typing.Annotated:
        return types.int64
    if typing.get_origin(annotation) is list:
        return Reference(ctypes.c_int64)
    return Reference(annotation) if issubclass(annotation, Struct) else types.int64


@functools.cache
def signature_of(function: Callable[..., Any]) -> Any:
    *parameters, result = map(_numba_type, inspect.get_annotations(function).values())
    return result(*parameters)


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
