"""The adapters through which users' compiled code enters the entry points, with no GIL.

Each takes a Link, a struct of Values named as the public function's first parameters, and room for a result.
It may decline whatever is unusual, having done nothing: the public function is then called, in Python.
"""

from typing import Annotated

from ..conversion.table import ITEMS_PER_STEP
from ..device.contract import DECLINED, DONE, FAILED
from ..dispatch.submission import BLOCKING
from ..entry.batches import execute_prepared
from ..entry.copying import copy_views, may_take_long
from ..entry.indexed import RECTANGLES, IndexedCopy, add_layer, begin_selection, copy_selected, take_index
from ..entry.rectangles import Rectangle, copy_rectangle
from ..native import Struct, Text, Word, address_of, at, call, compiled, helper, libc, local, size_of, words
from ..native.links import Link
from ..native.waiting import begin_long_wait, end_long_wait
from ..transfer.batches import Batch, clear
from ..transfer.blocks import HOST
from ..transfer.layouts import DST, MAX_RANK, SIZE_LIMIT, SRC, Conversion
from ..transfer.views import View, view_bytes
from .outboxes import Gatherer, as_policy, begin_for_queue, outcome_of
from .values import ABSENT, Value, integer_at, integer_in, length_of, read_pointer, read_view

_MAGNITUDE, INFINITY_BITS = (1 << 63) - 1, 0x7FF << 52


class CopyLink(Link):
    conversion: int  # from the source's type to the destination's; the address of one, or 0
    # For `fill`: the values that the destination is sure to hold. A float counts by its bits, less the sign.
    is_float: bool
    lowest: int
    highest: int


class Pair(Struct):
    dst: Value
    src: Value


class Fill(Struct):
    dst: Value
    value: Value


class Indexed(Pair):
    dst_index: Value
    src_index: Value
    axis: Value
    padding: Value


class Rects(Pair):
    volume: Value
    dst_offsets: Value
    src_offsets: Value


class Receiver(Struct):
    self: Value


class QueuedPair(Receiver):
    dst: Value
    src: Value


class QueuedRows(Receiver):
    dst: Value
    dst_pitch: Value
    src: Value
    src_pitch: Value
    width: Value
    height: Value


class _Items(Struct):
    """Room for the fewest that a Conversion takes, of the widest type."""

    words: Annotated[list[int], 2 * ITEMS_PER_STEP]


@helper
def _copy_now(dst: View, src: View, is_fill: bool, conversion: int) -> int:
    """An `@njit` function may hold the GIL, which the work that the copy waits for may need."""
    thread = begin_long_wait() if may_take_long(dst, src, view_bytes(dst), BLOCKING) else 0
    is_copied = copy_views(dst, src, BLOCKING, is_fill, conversion)
    end_long_wait(thread)
    return DONE if is_copied else FAILED


@compiled
def enter_copy(link: CopyLink, given: Pair, result: Word) -> int:
    dst, src = local(View), local(View)
    read_view(dst, given.dst)
    read_view(src, given.src)
    return _copy_now(dst, src, False, link.conversion)


@helper
def _is_sure_to_fit(link: CopyLink, value: Value) -> bool:
    word = words(value.address)[0]
    if link.is_float:
        return word & _MAGNITUDE <= link.highest or word & _MAGNITUDE >= INFINITY_BITS
    return link.lowest <= word <= link.highest


@compiled
def enter_fill(link: CopyLink, given: Fill, result: Word) -> int:
    dst, value, number, item = local(View), local(View), local(_Items), local(_Items)
    read_view(dst, given.dst)
    read_view(value, given.value)
    if link.conversion:
        if not _is_sure_to_fit(link, given.value):
            return DECLINED
        libc.memset(number, 0, size_of(_Items))
        number.words[0] = integer_in(given.value)
        call(at(Conversion, link.conversion).loop, item, number, ITEMS_PER_STEP, 0, 0)
        value.address, value.itemsize = address_of(item), dst.itemsize
    return _copy_now(dst, value, True, 0)


@helper
def _take_index(copy: IndexedCopy, side: int, index: Value, name: Text) -> bool:
    table = local(View)
    if index.rank == ABSENT:
        return True
    read_view(table, index)
    return take_index(copy, side, table, index.is_signed, name)


@helper
def _finish_selection(copy: IndexedCopy, is_ready: bool, dst: Value, src: Value, conversion: int) -> int:
    dst_view, src_view = local(View), local(View)
    read_view(dst_view, dst)
    read_view(src_view, src)
    copy.is_lone = True
    thread = begin_long_wait() if may_take_long(dst_view, src_view, view_bytes(dst_view), BLOCKING) else 0
    is_copied = is_ready and add_layer(copy, dst_view, src_view, 0, conversion) and copy_selected(copy)
    end_long_wait(thread)
    clear(copy.batch)
    return DONE if is_copied else FAILED


@helper
def _is_small(number: Value) -> bool:
    """Python clamps a larger integer, and knows an unsigned one from a negative one."""
    return (
        (-SIZE_LIMIT if number.rank == ABSENT or number.is_signed else 0) <= integer_in(number) < SIZE_LIMIT
    )


@compiled
def enter_copy_indexed(link: CopyLink, given: Indexed, result: Word) -> int:
    if not (_is_small(given.axis) and _is_small(given.padding)):
        return DECLINED
    copy, has_padding = local(IndexedCopy), given.padding.rank != ABSENT
    is_ready = (
        begin_selection(copy, integer_in(given.axis), has_padding, integer_in(given.padding), BLOCKING)
        and _take_index(copy, DST, given.dst_index, "dst_index")
        and _take_index(copy, SRC, given.src_index, "src_index")
    )
    return _finish_selection(copy, is_ready, given.dst, given.src, link.conversion)


@helper
def _is_shape(volume: Value) -> bool:
    if volume.device != HOST or length_of(volume) > MAX_RANK:
        return False
    for axis in range(length_of(volume)):
        if not 0 <= integer_at(volume, axis) < SIZE_LIMIT:
            return False
    return True


@compiled
def enter_copy_rects(link: CopyLink, given: Rects, result: Word) -> int:
    if not (_is_shape(given.volume) and length_of(given.dst_offsets) and length_of(given.src_offsets)):
        return DECLINED
    copy = local(IndexedCopy)
    is_ready = begin_selection(copy, RECTANGLES, False, 0, BLOCKING)
    if is_ready:
        copy.selection.columns = length_of(given.volume)
        for axis in range(copy.selection.columns):
            copy.selection.volume[axis] = integer_at(given.volume, axis)
        is_ready = _take_index(copy, DST, given.dst_offsets, "dst_offsets") and _take_index(
            copy, SRC, given.src_offsets, "src_offsets"
        )
    return _finish_selection(copy, is_ready, given.dst, given.src, link.conversion)


@compiled
def enter_plan(link: CopyLink, given: Receiver, result: Word) -> int:
    if not given.self.address:
        return DECLINED
    thread = begin_long_wait()
    outcome = execute_prepared(at(Batch, given.self.address), BLOCKING)
    end_long_wait(thread)
    return outcome


@compiled
def enter_queued_copy(link: CopyLink, given: QueuedPair, result: Word) -> int:
    dst, src, gatherer = local(View), local(View), local(Gatherer)
    if not begin_for_queue(gatherer, given.self.address, given.dst, given.src):
        return DECLINED
    read_view(dst, given.dst)
    read_view(src, given.src)
    copy_views(dst, src, as_policy(gatherer), False, link.conversion)
    return outcome_of(gatherer, result)


@compiled
def enter_memcpy2d(link: CopyLink, given: QueuedRows, result: Word) -> int:
    dst, src, rectangle, gatherer = local(View), local(View), local(Rectangle), local(Gatherer)
    if not begin_for_queue(gatherer, given.self.address, given.dst, given.src):
        return DECLINED
    read_pointer(dst, given.dst)
    read_pointer(src, given.src)
    rectangle.is_fill, rectangle.element_bytes = False, 1
    rectangle.width, rectangle.height = integer_in(given.width), integer_in(given.height)
    rectangle.dst_pitch, rectangle.src_pitch = integer_in(given.dst_pitch), integer_in(given.src_pitch)
    copy_rectangle(dst, src, rectangle, gatherer.device, as_policy(gatherer))
    return outcome_of(gatherer, result)
