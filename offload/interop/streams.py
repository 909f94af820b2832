"""Other libraries' streams: the handle in a stream or an event, and PyTorch's and CuPy's current ones."""

import ctypes
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

from ..dispatch import current_streams
from ..native import Object, Struct, at, compiled, static, with_gil
from ..native.cpython import PyDict_GetItem, PyErr_Clear, PyLong_AsLong, PyObject, int_attribute
from .tensors import current_stream_function

_STREAM_ATTRIBUTES = ("cuda_stream", "ptr", "handle")  # PyTorch's, CuPy's and numba's
_EVENT_ATTRIBUTES = ("cuda_event", "event_id", "ptr", "handle")  # PyTorch has two kinds
# For the classes of stream seen so far whose handle is a plain attribute, which is the quickest way to it.
_plain_attributes: dict[type, str] = {}


class _Known(Struct):
    """The addresses of Python objects."""

    plain_attributes: int
    int_class: int


_KNOWN = static(_Known)
_KNOWN.plain_attributes, _KNOWN.int_class = id(_plain_attributes), id(int)


def _as_handle(handle: Any) -> int | None:
    if isinstance(handle, ctypes.c_void_p):
        return handle.value or 0
    if type(handle).__name__ in ("CUstream", "cudaStream_t", "CUevent", "cudaEvent_t"):
        return int(handle)
    is_integer = (
        hasattr(handle, "__index__") and not isinstance(handle, bool) and not getattr(handle, "shape", ())
    )
    return operator.index(handle) if is_integer else None


@compiled
def read_stream_quickly(stream: Object) -> int:
    """The handle in an `int`, or in a class that `stream_handle` has seen; else a negative number."""
    name = PyDict_GetItem(_KNOWN.plain_attributes, at(PyObject, stream).type)
    handle = int_attribute(stream, name) if name else -1
    if at(PyObject, stream).type == _KNOWN.int_class:
        handle = PyLong_AsLong(stream)
    if handle < 0:
        PyErr_Clear()
    return handle


_read_quickly = with_gil(read_stream_quickly)


def stream_handle(operation: str, stream: Any) -> int:
    if (known := _read_quickly(stream)) >= 0:
        return known
    name = next((name for name in _STREAM_ATTRIBUTES if hasattr(stream, name)), None)
    given = getattr(stream, name) if name else stream
    if hasattr(stream, "__cuda_stream__"):
        handle: int | None = int(stream.__cuda_stream__()[1])
    else:
        handle = None if getattr(stream, "shape", ()) else _as_handle(given)
    if handle is None:
        raise TypeError(
            f"{operation}: {stream!r} is not a numba, CuPy or PyTorch stream, nor a stream's handle"
        )
    if name and type(given) is int and type(stream).__module__.partition(".")[0] in ("torch", "cupy"):
        _plain_attributes[type(stream)] = sys.intern(name)
    return handle


def event_handle(event: Any) -> int | None:
    """That of another library's event; 0 if it has never been recorded, and None for anything else."""
    device = getattr(getattr(event, "device", None), "type", "cuda")
    if device == "cuda" and any(kind.__name__.endswith("Event") for kind in type(event).__mro__):
        for name in _EVENT_ATTRIBUTES:
            if hasattr(event, name):
                return _as_handle(getattr(event, name))
    return None


@functools.cache
def _start_of_cuda_in(torch: Any) -> list[bool]:
    """A list that gets an item when PyTorch starts CUDA. Asking for a stream before that would start it."""
    started: list[bool] = []

    def note_start() -> None:
        started.append(True)
        current_streams.look_again()

    torch.cuda._lazy_call(note_start)
    return started


def _find_torch() -> tuple[Callable[[int], int], int] | None:
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(vars(torch).get("cuda"), "_lazy_call") or not _start_of_cuda_in(torch):
        return None
    # `torch.cuda.current_stream` costs as much as a small copy, so call what PyTorch's compiler calls.
    return torch._C._cuda_getCurrentRawStream, current_stream_function(torch)


@functools.cache
def _handle_getter(get_stream: Callable[[int], Any]) -> Callable[[int], int]:
    return lambda ordinal: get_stream(ordinal).ptr


def _find_cupy() -> tuple[Callable[[int], int], int] | None:
    get_stream = getattr(sys.modules.get("cupy.cuda"), "get_current_stream", None)
    return None if get_stream is None else (_handle_getter(get_stream), 0)


current_streams.finders += _find_torch, _find_cupy
