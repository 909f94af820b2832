"""Filling in a `Call` from Python's arguments."""

from errno import EINTR, ENODEV
from typing import Any

from ..core.errors import exception_for, recording_failure
from ..device.allocation import share
from ..device.contract import ExecutionPolicy
from ..dispatch.submission import BLOCKING
from ..entry.openmp import (
    BARE_ADDRESS,
    CALL_VERSION,
    IS_ACCESSIBLE,
    MEMSET,
    UNREADABLE,
    Argument,
    Call,
    Integers,
    perform,
    report_failure,
    result_of,
)
from ..interop.destinations import as_destination_pointer, note_written
from ..interop.operand import Operand
from ..interop.readers import as_pointer
from ..interop.views import read_pointer
from ..native import Object, builtin, compiled, helper, local
from ..native.cpython import (
    Py_DecRef,
    PyErr_Clear,
    PyErr_Occurred,
    PyLong_AsLong,
    PySequence_GetItem,
    PySequence_Size,
    release_gil,
    restore_gil,
)
from ..transfer.layouts import MAX_RANK
from ..transfer.views import View


@helper
def must_raise(error: int) -> bool:
    return error in (ENODEV, EINTR)


@helper
def _read_integer(integer: Object) -> int:
    """OpenMP's routines report a bad argument by their result, so Python's exception is dropped."""
    value = PyLong_AsLong(integer) if integer else -1
    if value == -1 and PyErr_Occurred():
        PyErr_Clear()
        return UNREADABLE
    return value


@compiled
def _read_integers(integers: Integers, sequence: Object) -> None:
    integers.length = PySequence_Size(sequence)
    if integers.length < 0:
        PyErr_Clear()
    for position in range(min(integers.length, MAX_RANK)):
        item = PySequence_GetItem(sequence, position)
        integers.values[position] = _read_integer(item)
        Py_DecRef(item)


@helper
def take_pointer(argument: Argument, view: View) -> None:
    argument.address, argument.stream = view.address, view.stream
    if view.is_bare:
        argument.nbytes = BARE_ADDRESS
        return
    argument.device, argument.is_writable = view.device, view.is_writable
    argument.nbytes, argument.is_contiguous = view.itemsize, True
    for axis in range(view.rank - 1, -1, -1):
        if view.shape[axis] > 1 and view.strides[axis] != argument.nbytes:
            argument.is_contiguous = False
        argument.nbytes *= view.shape[axis]


@compiled
def _read_argument(
    argument: Argument, pointer: Object, offsets: Object, dimensions: Object, device_num: Object
) -> None:
    _read_integers(argument.offsets, offsets)
    _read_integers(argument.dimensions, dimensions)
    view = local(View)
    read_pointer(view, pointer)
    take_pointer(argument, view)
    argument.device_num = _read_integer(device_num)


@builtin
def _perform(
    policy: ExecutionPolicy,
    routine: int,
    dst: Object,
    src: Object,
    element_size: Object,
    num_dims: Object,
    volume: Object,
    dst_offsets: Object,
    src_offsets: Object,
    dst_dimensions: Object,
    src_dimensions: Object,
    dst_device_num: Object,
    src_device_num: Object,
) -> int:
    """A negative result is an errno to raise."""
    call = local(Call)
    call.version, call.routine = CALL_VERSION, routine
    call.element_size, call.num_dims = _read_integer(element_size), _read_integer(num_dims)
    _read_integers(call.volume, volume)
    _read_argument(call.dst, dst, dst_offsets, dst_dimensions, dst_device_num)
    _read_argument(call.src, src, src_offsets, src_dimensions, src_device_num)
    thread = release_gil(True)
    result = perform(call, policy)
    restore_gil(thread)
    return -call.error if must_raise(call.error) else result


def submit(routine: int, dst: Any, src: Any, *rest: Any) -> int:
    """Perform a routine. The arguments after the first are those of `omp_target_memcpy_rect`."""
    try:
        dst, src = (as_pointer if routine == IS_ACCESSIBLE else as_destination_pointer)(dst), as_pointer(src)
    except (TypeError, ValueError):
        return refusal(routine)
    return submit_pointers(BLOCKING, routine, dst, src, *rest)


def has_started(routine: int, result: int) -> bool:
    """Whether a writing routine's result says that its arguments were good, and no mere question."""
    return (result == 0) != (routine == MEMSET)


def submit_pointers(policy: ExecutionPolicy, routine: int, dst: Any, *rest: Any) -> int:
    """`submit`, after a policy, and for pointers from `as_pointer`."""
    result = _perform(policy, routine, dst, *rest)
    if result < 0:
        raise exception_for(-result)
    if isinstance(dst, Operand) and routine != IS_ACCESSIBLE and has_started(routine, result):
        note_written(dst)
        if routine == MEMSET:  # its result is the address
            share(dst.owner)
    return result


def refusal(routine: int) -> int:
    """The routine's result for the bad argument whose exception is being handled."""
    with recording_failure():
        raise
    return result_of(routine, report_failure(routine), 0)
