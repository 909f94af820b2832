"""Finding the handle in another library's stream object."""

import ctypes
import operator
from typing import Any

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
