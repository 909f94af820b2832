"""The entries of the OpenMP routines that touch memory, and of their asynchronous forms."""

from ..device.contract import DECLINED, DONE
from ..dispatch.submission import BLOCKING
from ..entry.openmp import (
    CALL_VERSION,
    IS_ACCESSIBLE,
    MEMCPY,
    MEMCPY_RECT,
    MEMSET,
    Argument,
    Call,
    Integers,
    perform,
)
from ..native import Struct, Word, address_of, at, compiled, helper, local
from ..native.waiting import begin_long_wait, end_long_wait
from ..openmp.from_python import must_raise, take_pointer
from ..transfer.blocks import HOST
from ..transfer.layouts import MAX_RANK
from ..transfer.views import View
from .entries import CopyLink, Pair
from .outboxes import Gatherer, as_policy, begin_for_tasks, outcome_of
from .values import ABSENT, Value, integer_at, integer_in, length_of, read_pointer


class Memcpy(Pair):
    length: Value
    dst_offset: Value
    src_offset: Value
    dst_device_num: Value
    src_device_num: Value


class MemcpyAsync(Memcpy):
    depobj_count: Value


class MemcpyRect(Pair):
    element_size: Value
    num_dims: Value
    volume: Value
    dst_offsets: Value
    src_offsets: Value
    dst_dimensions: Value
    src_dimensions: Value
    dst_device_num: Value
    src_device_num: Value


class MemcpyRectAsync(MemcpyRect):
    depobj_count: Value


class Memset(Struct):
    ptr: Value
    val: Value
    count: Value
    device_num: Value


class IsAccessible(Struct):
    ptr: Value
    size: Value
    device_num: Value


@helper
def _put_integers(integers: Integers, value: Value) -> None:
    is_readable = value.rank == ABSENT or value.device == HOST
    integers.length = length_of(value) if is_readable else -1
    for place in range(min(integers.length, MAX_RANK)):
        integers.values[place] = integer_at(value, place)


@compiled
def _put_pointer(argument: Argument, pointer: Value, device_num: int) -> None:
    """The offset of a flat routine starts as 0."""
    view = local(View)
    read_pointer(view, pointer)
    take_pointer(argument, view)
    argument.device_num, argument.offsets.values[0], argument.dimensions.values[0] = device_num, 0, 0


@helper
def _begin(call: Call, routine: int, element_size: int, num_dims: int, volume: Value) -> None:
    call.version, call.routine = CALL_VERSION, routine
    call.element_size, call.num_dims = element_size, num_dims
    _put_integers(call.volume, volume)


@helper
def _put_memcpy(call: Call, given: Memcpy) -> None:
    _begin(call, MEMCPY, 1, 1, given.length)
    _put_pointer(call.dst, given.dst, integer_in(given.dst_device_num))
    _put_pointer(call.src, given.src, integer_in(given.src_device_num))
    _put_integers(call.dst.offsets, given.dst_offset)
    _put_integers(call.src.offsets, given.src_offset)


@helper
def _put_rect(call: Call, given: MemcpyRect) -> None:
    _begin(call, MEMCPY_RECT, integer_in(given.element_size), integer_in(given.num_dims), given.volume)
    _put_pointer(call.dst, given.dst, integer_in(given.dst_device_num))
    _put_pointer(call.src, given.src, integer_in(given.src_device_num))
    _put_integers(call.dst.offsets, given.dst_offsets)
    _put_integers(call.src.offsets, given.src_offsets)
    _put_integers(call.dst.dimensions, given.dst_dimensions)
    _put_integers(call.src.dimensions, given.src_dimensions)


@helper
def _perform_now(call: Call, result: Word) -> int:
    """What has to be raised has moved nothing, so Python can meet it again."""
    thread = begin_long_wait() if call.dst.device_num != HOST or call.src.device_num != HOST else 0
    result.value = perform(call, BLOCKING)
    end_long_wait(thread)
    return DECLINED if must_raise(call.error) else DONE


@helper
def _gather(call: Call, dst: Value, src: Value, depobj_count: Value, result: Word) -> int:
    gatherer = local(Gatherer)
    if integer_in(depobj_count) or not begin_for_tasks(
        gatherer, call.dst.device_num, call.src.device_num, dst, src
    ):
        return DECLINED
    perform(call, as_policy(gatherer))
    return outcome_of(gatherer, result)


@compiled
def enter_memcpy(link: CopyLink, given: Memcpy, result: Word) -> int:
    call = local(Call)
    _put_memcpy(call, given)
    return _perform_now(call, result)


@compiled
def enter_memcpy_async(link: CopyLink, given: MemcpyAsync, result: Word) -> int:
    call = local(Call)
    _put_memcpy(call, at(Memcpy, address_of(given)))
    return _gather(call, given.dst, given.src, given.depobj_count, result)


@compiled
def enter_memcpy_rect(link: CopyLink, given: MemcpyRect, result: Word) -> int:
    call = local(Call)
    _put_rect(call, given)
    return _perform_now(call, result)


@compiled
def enter_memcpy_rect_async(link: CopyLink, given: MemcpyRectAsync, result: Word) -> int:
    call = local(Call)
    _put_rect(call, at(MemcpyRect, address_of(given)))
    return _gather(call, given.dst, given.src, given.depobj_count, result)


@compiled
def enter_memset(link: CopyLink, given: Memset, result: Word) -> int:
    call = local(Call)
    _begin(call, MEMSET, integer_in(given.val), 1, given.count)
    _put_pointer(call.dst, given.ptr, integer_in(given.device_num))
    _put_pointer(call.src, given.ptr, HOST)
    return _perform_now(call, result)


@compiled
def enter_is_accessible(link: CopyLink, given: IsAccessible, result: Word) -> int:
    call = local(Call)
    _begin(call, IS_ACCESSIBLE, 1, 1, given.size)
    _put_pointer(call.dst, given.ptr, integer_in(given.device_num))
    _put_pointer(call.src, given.ptr, integer_in(given.device_num))
    return _perform_now(call, result)
