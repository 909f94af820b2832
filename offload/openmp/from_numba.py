"""Filling in a `Call` from an `@njit` function's arguments.

Only this marshalling is compiled into the caller, and into its disk cache. The rest is reached through one
address, which the first call fills in.

Such a cache outlives an upgrade of offload, and LLVM ends the process if a symbol in it is missing. So these
must keep their modules and names: `_Perform`, `_load_perform` and `services.serve_compiled`.
"""

from errno import EINTR
from typing import Any

import numpy as np
from numba import TypingError, literal_unroll, types
from numba.extending import overload

from ..core.errors import FatalDeviceError, recording_failure, report_as
from ..entry.openmp import BARE_ADDRESS, CALL_VERSION, Call, perform_blocking
from ..native import Word, address_of, call, local, static, users_callback
from ..native.cpython import PyErr_SetInterrupt
from ..transfer.blocks import HOST
from ..transfer.layouts import MAX_RANK
from .from_python import must_raise, submit
from .services import as_address, serve, serve_compiled

_FATAL = "an OpenMP routine cannot go on; offload.last_error() says why"


class _Perform(Word):
    """The address of `perform_blocking`, once it is loaded."""


_PERFORM = static(_Perform)


@users_callback
def _load_perform() -> bool:
    with recording_failure():
        _PERFORM.value = address_of(perform_blocking)
        return True
    report_as("offload")
    return False


def _put_integers(integers: Any, given: Any) -> None: ...
def _put_pointer(pointer: Any, given: Any) -> None: ...
def _integer(given: Any) -> int:
    raise TypeError("only compiled code calls this")


def _compile_integer(given: Any) -> Any:
    if isinstance(given, types.NoneType):
        return lambda given: 0
    if isinstance(given, types.Integer | types.Boolean):
        return lambda given: np.int64(given)
    raise TypingError(f"expected an integer, not {given}; note that int64 and uint64 together make a float")


def _compile_put_integers(integers: Any, given: Any) -> Any:
    def put_none(integers: Any, given: Any) -> None:
        integers.length = 0

    def put_sequence(integers: Any, given: Any) -> None:
        integers.length = len(given)
        for position in range(min(len(given), MAX_RANK)):
            integers.values[position] = _integer(given[position])

    def put_mixed_tuple(integers: Any, given: Any) -> None:
        integers.length = 0
        for value in literal_unroll(given):
            if integers.length < MAX_RANK:
                integers.values[integers.length] = _integer(value)
            integers.length += 1

    if isinstance(given, types.NoneType) or (isinstance(given, types.BaseTuple) and not given):
        return put_none
    return put_mixed_tuple if isinstance(given, types.Tuple) else put_sequence


def _compile_put_pointer(pointer: Any, given: Any) -> Any:
    is_writable = isinstance(given, types.Array) and given.mutable

    def put_array(pointer: Any, given: Any) -> None:
        pointer.address, pointer.nbytes, pointer.device, pointer.stream = (
            given.ctypes.data,
            given.nbytes,
            HOST,
            0,
        )
        pointer.is_contiguous, pointer.is_writable = given.flags.c_contiguous, is_writable

    def put_address(pointer: Any, given: Any) -> None:
        pointer.address, pointer.nbytes, pointer.stream = _integer(given), BARE_ADDRESS, 0

    return put_array if isinstance(given, types.Array) else put_address


def _compile_submit(routine: Any, dst: Any, src: Any, *rest: Any) -> Any:
    def submit(routine: Any, dst: Any, src: Any, *rest: Any) -> int:
        (
            element_size,
            num_dims,
            volume,
            dst_offsets,
            src_offsets,
            dst_dims,
            src_dims,
            dst_device,
            src_device,
        ) = rest
        record = local(Call)
        record.version, record.routine = CALL_VERSION, routine
        record.element_size, record.num_dims = _integer(element_size), _integer(num_dims)
        record.dst.device_num, record.src.device_num = _integer(dst_device), _integer(src_device)
        _put_pointer(record.dst, dst)
        _put_pointer(record.src, src)
        _put_integers(record.volume, volume)
        _put_integers(record.dst.offsets, dst_offsets)
        _put_integers(record.src.offsets, src_offsets)
        _put_integers(record.dst.dimensions, dst_dims)
        _put_integers(record.src.dimensions, src_dims)
        if not (_PERFORM.value or _load_perform()):
            raise FatalDeviceError(_FATAL)
        result = call(_PERFORM.value, record)
        if must_raise(record.error):
            raise FatalDeviceError(_FATAL)
        return result

    return submit


def _compile_serve(service: Any, value: Any, device_num: Any) -> Any:
    def serve(service: Any, value: Any, device_num: Any) -> int:
        result = local(Word)
        result.value = EINTR  # it stays if the callback is interrupted
        if not serve_compiled(result, service, _integer(value), _integer(device_num)):
            if result.value == EINTR:
                PyErr_SetInterrupt()  # compiled code cannot raise KeyboardInterrupt, but this replaces ours
            raise FatalDeviceError(_FATAL)
        return result.value

    return serve


def _compile_as_address(value: Any) -> Any:
    return lambda value: np.uintp(value)


for _function, _compile in (
    (_integer, _compile_integer),
    (_put_integers, _compile_put_integers),
    (_put_pointer, _compile_put_pointer),
    (submit, _compile_submit),
    (serve, _compile_serve),
    (as_address, _compile_as_address),
):
    overload(_function, strict=False)(_compile)
