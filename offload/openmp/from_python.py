"""Filling in a `Call` from Python's arguments."""

from errno import EINTR, ENODEV
from typing import Any

from ..arrays.readers import as_pointer
from ..arrays.views import View, read_view
from ..core.errors import exception_for, recording_failure
from ..core.transfer import MAX_RANK
from ..native import builtin, compiled, helper, local
from ..native.cpython import (
    Py_DecRef,
    PyErr_Clear,
    PyErr_Occurred,
    PyEval_RestoreThread,
    PyEval_SaveThread,
    PyLong_AsLongLong,
    PyLong_FromLongLong,
    PySequence_GetItem,
    PySequence_Size,
    is_int,
)
from .calls import (
    BARE_ADDRESS,
    CALL_VERSION,
    UNREADABLE,
    Call,
    Integers,
    Pointer,
    perform_by,
    report_failure,
    result_of,
)


@helper
def must_raise(error: int) -> bool:
    return error in (ENODEV, EINTR)


@helper
def _read_integer(integer: int) -> int:
    value = PyLong_AsLongLong(integer) if integer else -1
    if value == -1 and PyErr_Occurred():
        PyErr_Clear()
        return UNREADABLE
    return value


@compiled
def _read_integers(integers: Integers, sequence: int) -> None:
    integers.length = PySequence_Size(sequence)
    if integers.length < 0:
        PyErr_Clear()
    for position in range(min(integers.length, MAX_RANK)):
        item = PySequence_GetItem(sequence, position)
        integers.values[position] = _read_integer(item)
        Py_DecRef(item)


@compiled
def _read_pointer(pointer: Pointer, given: int, offsets: int, dimensions: int, device_num: int) -> None:
    _read_integers(pointer.offsets, offsets)
    _read_integers(pointer.dimensions, dimensions)
    pointer.device_num = _read_integer(device_num)
    if is_int(given):
        pointer.address, pointer.nbytes, pointer.stream = PyLong_AsLongLong(given), BARE_ADDRESS, 0
        return
    view = local(View)
    read_view(view, given)
    pointer.address, pointer.device, pointer.stream = view.address, view.device, view.stream
    pointer.nbytes, pointer.is_writable, pointer.is_contiguous = view.itemsize, view.is_writable, True
    for axis in range(view.rank - 1, -1, -1):
        if view.shape[axis] > 1 and view.strides[axis] != pointer.nbytes:
            pointer.is_contiguous = False
        pointer.nbytes *= view.shape[axis]


@compiled
def _entry(_: int, arguments: list[int], count: int) -> int:
    """Takes the arguments of `submit`. A negative result is an errno to raise."""
    call = local(Call)
    call.version, call.routine = CALL_VERSION, _read_integer(arguments[0])
    call.element_size, call.num_dims = _read_integer(arguments[3]), _read_integer(arguments[4])
    _read_integers(call.volume, arguments[5])
    _read_pointer(call.dst, arguments[1], arguments[6], arguments[8], arguments[10])
    _read_pointer(call.src, arguments[2], arguments[7], arguments[9], arguments[11])
    task = _read_integer(arguments[12]) if count > 12 else 0
    thread = PyEval_SaveThread()
    result = perform_by(call, task)
    PyEval_RestoreThread(thread)
    return PyLong_FromLongLong(-call.error if must_raise(call.error) else result)


def submit(routine: int, dst: Any, src: Any, *rest: Any) -> int:
    """Perform a routine. The arguments after the first are those of `omp_target_memcpy_rect`."""
    try:
        dst, src = as_pointer(dst), as_pointer(src)
    except (TypeError, ValueError):
        return refusal(routine)
    return submit_read(routine, dst, src, *rest)


def submit_read(*arguments: Any) -> int:
    """`submit`, for pointers from `as_pointer`. A Task's address may follow the other arguments."""
    result: int = builtin(_entry)(*arguments)
    if result < 0:
        raise exception_for(-result)
    return result


def refusal(routine: int) -> int:
    """The routine's result for the bad argument whose exception is being handled."""
    with recording_failure():
        raise
    return result_of(routine, report_failure(routine), 0)
