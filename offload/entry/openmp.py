"""The OpenMP routines that touch memory, compiled once for callers in Python and in `@njit` code alike.

Both kinds of caller fill in a `Call`. `perform` checks it and turns it into a Block.
"""

import ctypes
from errno import EINVAL
from typing import Annotated

from ..core.errors import fail, report
from ..device.contract import ExecutionPolicy
from ..device.device_table import entry_of, open_device, read_default_device
from ..device.registry import DEFAULT_DEVICE
from ..dispatch.submission import BLOCKING, execute_block
from ..dispatch.validation import validate_range
from ..native import Struct, Text, Word, address_of, compiled, helper, local, static
from ..transfer.blocks import HOST, side_of
from ..transfer.builder import BlockBuilder, add_axis, begin, normalise, place
from ..transfer.layouts import DST, MAX_RANK, SIZE_LIMIT, SRC, overflows

# Users' cached machine code holds the layout of Call, and the routines' numbers. Raise this when they change.
CALL_VERSION = 1

MEMCPY_RECT, MEMCPY, MEMSET, IS_ACCESSIBLE = range(4)

BARE_ADDRESS = -1  # in place of an array's size
UNREADABLE = -(2**63)  # in place of a value that is no integer of 64 bits


class _EveryByte(Struct):
    """All 256 values. A memset is a fill from one of them, which must stay valid while it is queued."""

    values: Annotated[list[int], 256 // 8]


_EVERY_BYTE = static(_EveryByte)
ctypes.memmove(address_of(_EVERY_BYTE), bytes(range(256)), 256)


class Integers(Struct):
    length: int
    values: Annotated[list[int], MAX_RANK]


class Argument(Struct):
    """One side's pointer, and the arguments that go with it."""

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
    dst: Argument
    src: Argument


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
    # The outermost dimension takes no part in an address, so it is not checked. Programs that libgomp
    # accepts, its own tests among them, pass wrong values for it.
    return (
        _are_sizes(call.volume, 0, rank, "volume")
        and _are_sizes(call.dst.offsets, 0, rank, "dst_offsets")
        and _are_sizes(call.src.offsets, 0, rank, "src_offsets")
        and _are_sizes(call.dst.dimensions, 1, rank, "dst_dimensions")
        and _are_sizes(call.src.dimensions, 1, rank, "src_dimensions")
    )


@compiled
def _lay_out(builder: BlockBuilder, side: int, call: Call, element_size: int, name: Text) -> bool:
    """Set one side's address and strides, or fail."""
    argument = call.dst if side == DST else call.src
    is_array = argument.nbytes != BARE_ADDRESS
    if not is_array and argument.address == 0:
        return fail(EINVAL, "%s is NULL", name)
    if is_array and not argument.is_contiguous:
        return fail(EINVAL, "%s is not C-contiguous; pass the whole array with offsets, or use `copy`", name)
    if is_array and argument.device != entry_of(argument.device_num).device:
        return fail(
            EINVAL,
            "%s is an array on device %ld, not on device %ld",
            name,
            argument.device,
            argument.device_num,
        )

    start, stride, reach = 0, element_size, element_size
    for axis in range(call.num_dims - 1, -1, -1):
        volume, offset, dimension = (
            call.volume.values[axis],
            argument.offsets.values[axis],
            argument.dimensions.values[axis],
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
        if side == DST:
            builder.layout.axes[call.num_dims - axis].dst_stride = stride
        else:
            builder.layout.axes[call.num_dims - axis].src_stride = stride
        start += offset * stride
        if start >= SIZE_LIMIT:
            return fail(EINVAL, "the offsets of %s overflow", name)
        reach += (volume - 1) * stride
        stride *= dimension

    if is_array and start + reach > argument.nbytes:
        return fail(
            EINVAL,
            "the block ends at byte %ld of %s, which has only %ld",
            start + reach,
            name,
            argument.nbytes,
        )
    # The bias correction. A caller's pointer may be a virtual origin outside any allocation, which a driver
    # would refuse, so from here on there is only the address of the block's own first byte.
    first_byte = argument.address + start
    if not 0 < first_byte < SIZE_LIMIT:
        return fail(EINVAL, "the offsets lead %s to %#lx, which is no address", name, first_byte)
    place(side_of(builder.block, side), argument.device_num, first_byte, not is_array)
    return True


@helper
def _opens(argument: Argument) -> bool:
    """It replaces `omp_default_device` by a real number, since a task runs on another thread."""
    if argument.device_num == UNREADABLE:
        return fail(EINVAL, "a device number is not an integer of 64 bits")
    if argument.device_num == DEFAULT_DEVICE:
        default = local(Word)
        if not read_default_device(default):
            return False
        argument.device_num = default.value
    return open_device(argument.device_num)


@helper
def _is_null(argument: Argument) -> bool:
    return argument.address == 0 and argument.nbytes == BARE_ADDRESS


@helper
def _has_no_volume(call: Call) -> bool:
    for axis in range(call.num_dims):
        if call.volume.values[axis] == 0:
            return True
    return False


@helper
def _carry_out(call: Call, policy: ExecutionPolicy) -> bool:
    dst, src = call.dst, call.src
    if not (_opens(dst) and _opens(src) and _has_valid_lists(call)):
        return False
    # A flat call of no bytes may well get NULL, from `omp_target_alloc(0, ...)`.
    if _has_no_volume(call) and not (call.routine == MEMCPY_RECT and (_is_null(dst) or _is_null(src))):
        return True
    if call.routine == MEMCPY_RECT and _is_null(src):
        return fail(EINVAL, "src is NULL")
    if call.routine != IS_ACCESSIBLE and dst.nbytes != BARE_ADDRESS and not dst.is_writable:
        return fail(EINVAL, "dst is read-only")

    builder, element_size = local(BlockBuilder), call.element_size if call.routine == MEMCPY_RECT else 1
    begin(builder, element_size)
    for axis in range(call.num_dims - 1, -1, -1):
        add_axis(builder, call.volume.values[axis], 0, 0)
    if not _lay_out(builder, DST, call, element_size, "dst"):
        return False
    if call.routine == IS_ACCESSIBLE:
        return validate_range(
            dst.device_num, dst.address, call.volume.values[0], dst.nbytes == BARE_ADDRESS, "ptr"
        )
    if call.routine == MEMSET:
        if call.element_size == UNREADABLE:
            return fail(EINVAL, "the value is not an integer of 64 bits")
        place(builder.block.src, HOST, address_of(_EVERY_BYTE) + (call.element_size & 0xFF))
        builder.block.src.region.is_value = True
    elif not _lay_out(builder, SRC, call, element_size, "src"):
        return False
    normalise(builder, DST)
    return execute_block(builder, dst.stream, src.stream, policy)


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
def perform(call: Call, policy: ExecutionPolicy) -> int:
    """The routine's return value."""
    call.error = 0
    if call.version != CALL_VERSION:
        fail(EINVAL, "the caller was compiled for another release of offload; delete its numba cache")
        call.error = report("omp_target")
        return call.error
    if call.routine == MEMCPY_RECT and _is_null(call.dst) and _is_null(call.src):
        return MAX_RANK
    if not _carry_out(call, policy):
        call.error = report_failure(call.routine)
    elif call.routine == IS_ACCESSIBLE and _has_no_volume(call):
        return 0
    return result_of(call.routine, call.error, call.dst.address)


@compiled
def perform_blocking(call: Call) -> int:
    """What users' `@njit` functions call."""
    return perform(call, BLOCKING)
