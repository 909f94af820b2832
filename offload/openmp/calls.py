"""The routines that touch memory, compiled once for callers in Python and in `@njit` code alike.

Both kinds of caller fill in a `Call`, and `perform` checks it and turns it into a Transfer.
"""

import ctypes
from errno import EINVAL
from typing import Annotated

from ..core.checks import check
from ..core.errors import fail, report
from ..core.slots import open_device, slot_of
from ..core.tasks import execute_or_add
from ..core.transfer import (
    HOST,
    MAX_RANK,
    SIZE_LIMIT,
    Side,
    Transfer,
    begin,
    first_byte,
    normalise,
    overflows,
    place,
)
from ..native import Struct, Text, address_of, compiled, helper, local, static

# Callers' cached machine code holds the layout of Call. Raise this when the layout changes.
CALL_VERSION = 1

MEMCPY_RECT, MEMCPY, MEMSET, IS_ACCESSIBLE = range(4)

BARE_ADDRESS = -1  # in place of an array's size
UNREADABLE = -(2**63)  # in place of a value that is no integer of 64 bits


class _EveryByte(Struct):
    """The sources of memsets, which must outlive a call that is queued."""

    values: Annotated[list[int], 256 // 8]


_EVERY_BYTE = static(_EveryByte)
ctypes.memmove(address_of(_EVERY_BYTE), bytes(range(256)), 256)


class Integers(Struct):
    length: int
    values: Annotated[list[int], MAX_RANK]


class Pointer(Struct):
    """One side's arguments."""

    address: int
    device_num: int
    nbytes: int
    # Of an array only:
    device: int
    stream: int
    is_contiguous: bool
    is_writable: bool

    offsets: Integers
    dimensions: Integers


class Call(Struct):
    version: int
    error: int  # set by `perform`: 0, or an errno
    routine: int
    element_size: int  # for MEMSET, the value
    num_dims: int
    volume: Integers
    dst: Pointer
    src: Pointer


@helper
def _is_size(value: int, lowest: int, name: Text, axis: int = -1) -> bool:
    if value >= lowest:
        return True
    if value == UNREADABLE:
        return fail(EINVAL, "%s holds a value that is not an integer below 2**63", name)
    if axis < 0:
        return fail(EINVAL, "%s is %ld, but must be at least %ld", name, value, lowest)
    return fail(EINVAL, "%s[%ld] is %ld, but must be at least %ld", name, axis, value, lowest)


@compiled
def _are_sizes(integers: Integers, first: int, count: int, name: Text) -> bool:
    if integers.length < count and first < count:
        return fail(EINVAL, "%s must be a sequence of at least %ld integers", name, count)
    for axis in range(first, count):
        if not _is_size(integers.values[axis], 0, name, axis):
            return False
    return True


@helper
def _has_valid_lists(call: Call) -> bool:
    rank = call.num_dims
    if call.routine != MEMCPY_RECT:
        return (
            _is_size(call.volume.values[0], 0, "the length")
            and _is_size(call.dst.offsets.values[0], 0, "dst_offset")
            and _is_size(call.src.offsets.values[0], 0, "src_offset")
        )
    if not (_is_size(call.element_size, 1, "element_size") and _is_size(rank, 1, "num_dims")):
        return False
    if rank > MAX_RANK:
        return fail(EINVAL, "num_dims is %ld, but at most %ld are supported", rank, MAX_RANK)
    # The outermost dimension takes no part in an address, and libgomp's own tests get it wrong.
    return (
        _are_sizes(call.volume, 0, rank, "volume")
        and _are_sizes(call.dst.offsets, 0, rank, "dst_offsets")
        and _are_sizes(call.src.offsets, 0, rank, "src_offsets")
        and _are_sizes(call.dst.dimensions, 1, rank, "dst_dimensions")
        and _are_sizes(call.src.dimensions, 1, rank, "src_dimensions")
    )


@compiled
def _lay_out(side: Side, pointer: Pointer, call: Call, element_size: int, name: Text) -> bool:
    """Set one side's origin, offset and strides, or fail."""
    is_array = pointer.nbytes != BARE_ADDRESS
    if not is_array and pointer.address == 0:
        return fail(EINVAL, "%s is NULL", name)
    if is_array and not pointer.is_contiguous:
        return fail(EINVAL, "%s is not C-contiguous; pass the whole array with offsets, or use `copy`", name)
    if is_array and pointer.device != slot_of(pointer.device_num).device:
        return fail(
            EINVAL,
            "%s is an array on device %ld, not on device %ld",
            name,
            pointer.device,
            pointer.device_num,
        )

    place(side, pointer.device_num, pointer.address, not is_array)
    stride = reach = element_size
    for axis in range(call.num_dims - 1, -1, -1):
        volume, offset, dimension = (
            call.volume.values[axis],
            pointer.offsets.values[axis],
            pointer.dimensions.values[axis],
        )
        if axis > 0 and (volume > dimension or (is_array and offset > dimension - volume)):
            template = "on axis %ld of %s, the block needs a dimension of %lu, but it is %ld"
            return fail(EINVAL, template, axis, name, volume + (offset if is_array else 0), dimension)
        if (
            overflows(offset, stride)
            or overflows(volume, stride)
            or (axis > 0 and overflows(dimension, stride))
        ):
            return fail(EINVAL, "the sizes on axis %ld of %s overflow", axis, name)
        side.stride[call.num_dims - axis] = stride
        side.offset += offset * stride
        if side.offset >= SIZE_LIMIT:
            return fail(EINVAL, "the offsets of %s overflow", name)
        reach += (volume - 1) * stride
        stride *= dimension

    if is_array and side.offset + reach > pointer.nbytes:
        return fail(
            EINVAL,
            "the block ends at byte %ld of %s, which has only %ld",
            side.offset + reach,
            name,
            pointer.nbytes,
        )
    if not 0 < first_byte(side) < SIZE_LIMIT:
        return fail(EINVAL, "the offsets lead %s to %#lx, which is no address", name, first_byte(side))
    return True


@helper
def _opens(device_num: int) -> bool:
    if device_num == UNREADABLE:
        return fail(EINVAL, "a device number is not an integer of 64 bits")
    return open_device(device_num)


@helper
def _is_null(pointer: Pointer) -> bool:
    return pointer.address == 0 and pointer.nbytes == BARE_ADDRESS


@helper
def _has_no_volume(call: Call) -> bool:
    for axis in range(call.num_dims):
        if call.volume.values[axis] == 0:
            return True
    return False


@helper
def _carry_out(call: Call, task: int) -> bool:
    dst, src = call.dst, call.src
    if not (_opens(dst.device_num) and _opens(src.device_num) and _has_valid_lists(call)):
        return False
    # A flat call of no bytes may well get NULL, from `omp_target_alloc(0, ...)`.
    if _has_no_volume(call) and not (call.routine == MEMCPY_RECT and (_is_null(dst) or _is_null(src))):
        return True
    if call.routine == MEMCPY_RECT and _is_null(src):
        return fail(EINVAL, "src is NULL")
    if call.routine != IS_ACCESSIBLE and dst.nbytes != BARE_ADDRESS and not dst.is_writable:
        return fail(EINVAL, "dst is read-only")

    transfer = local(Transfer)
    element_size = call.element_size if call.routine == MEMCPY_RECT else 1
    begin(transfer, element_size)
    transfer.rank += call.num_dims
    for axis in range(call.num_dims):
        transfer.extent[call.num_dims - axis] = call.volume.values[axis]
    if not _lay_out(transfer.dst, dst, call, element_size, "dst"):
        return False
    if call.routine == MEMSET:
        if call.element_size == UNREADABLE:
            return fail(EINVAL, "the value is not an integer of 64 bits")
        place(transfer.src, HOST, address_of(_EVERY_BYTE) + (call.element_size & 0xFF))
        transfer.src.stride[1] = 0
    elif not _lay_out(transfer.src, src, call, element_size, "src"):
        return False
    normalise(transfer, transfer.dst)

    if call.routine == IS_ACCESSIBLE:
        return check(transfer)
    return execute_or_add(task, transfer, dst.stream, src.stream)


@compiled
def report_failure(routine: int) -> int:
    if routine == MEMCPY_RECT:
        return report("omp_target_memcpy_rect")
    if routine == MEMCPY:
        return report("omp_target_memcpy")
    if routine == MEMSET:
        return report("omp_target_memset")
    return report("omp_target_is_accessible")


@helper
def result_of(routine: int, error: int, address: int) -> int:
    if routine == MEMSET:
        return 0 if error else address
    return error == 0 if routine == IS_ACCESSIBLE else error


@compiled
def perform_by(call: Call, task: int) -> int:
    """The routine's return value. Given a Task's address, it leaves the copying to that."""
    call.error = 0
    if call.version != CALL_VERSION:
        fail(EINVAL, "the caller was compiled for another release of offload; delete its numba cache")
        call.error = report("omp_target")
        return call.error
    if call.routine == MEMCPY_RECT and _is_null(call.dst) and _is_null(call.src):
        return MAX_RANK
    if not _carry_out(call, task):
        call.error = report_failure(call.routine)
    elif call.routine == IS_ACCESSIBLE and _has_no_volume(call):
        return 0
    return result_of(call.routine, call.error, call.dst.address)


@compiled
def perform(call: Call) -> int:
    return perform_by(call, 0)
