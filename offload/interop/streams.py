"""Other libraries' streams: the handle in a stream object, and PyTorch's and CuPy's current ones."""

import ctypes
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

from ..dispatch import current_streams
from .tensors import current_stream_function

_HANDLE_ATTRIBUTES = ("cuda_stream", "ptr", "handle")  # PyTorch's, CuPy's and numba's


def stream_handle(operation: str, stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = next((getattr(stream, name) for name in _HANDLE_ATTRIBUTES if hasattr(stream, name)), stream)
    if isinstance(handle, ctypes.c_void_p):
        return handle.value or 0
    if type(handle).__name__ in ("CUstream", "cudaStream_t"):
        return int(handle)
    if (
        isinstance(handle, bool)
        or not hasattr(handle, "__index__")
        or (hasattr(stream, "shape") and stream.shape)
    ):
        raise TypeError(
            f"{operation}: {stream!r} is not a numba, CuPy or PyTorch stream, nor a stream's handle"
        )
    return operator.index(handle)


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
