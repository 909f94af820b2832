"""SYCL's 2-D operations as Transfers: `height` rows of `width` elements, a pitch apart."""

import operator
from errno import EINVAL
from typing import Any

import numpy as np

from ..arrays.creation import to_host
from ..arrays.dtypes import PLAIN_VALUES, ItemType, as_items, refuse_objects, require_same_type
from ..arrays.operand import Described, as_operand
from ..arrays.readers import as_pointer, describe
from ..arrays.views import View, read_view
from ..core.errors import fail, last_exception
from ..core.locating import place_address
from ..core.tasks import Task, add_stream, add_transfer
from ..core.transfer import Side, Transfer, add_axis, begin, normalise, overflows, place
from ..native import Struct, Text, address_of, at, builtin, compiled, helper, local, words
from ..native.cpython import PyBool_FromLong, PyErr_Occurred, PyLong_AsLongLong, PyNumber_AsSsize_t, is_int


class _Sizes(Struct):
    element: int  # in bytes; the others count elements
    width: int
    height: int
    dst_pitch: int
    src_pitch: int
    is_fill: bool


class _Rows(Struct):
    """One side's, in bytes."""

    width: int
    height: int
    pitch: int


@helper
def _require_within(view: View, rows: _Rows, name: Text) -> bool:
    """An array stands for its first byte's address. The rows must stay inside it, and out of its gaps."""
    whole = local(Transfer)
    begin(whole, view.itemsize)
    place(whole.dst, view.device, view.address)
    place(whole.src, view.device, view.address)
    for axis in range(view.rank):
        if view.shape[axis] == 0:
            return fail(EINVAL, "%s is empty", name)
        add_axis(whole, view.shape[axis], view.strides[axis], view.strides[axis])
    normalise(whole, whole.dst)
    run, last_start = whole.extent[0], (rows.height - 1) * rows.pitch
    if whole.rank == 1 and whole.dst.offset == 0:
        template = "the rows end at byte %ld of %s, which has only %ld"
        return last_start + rows.width <= run or fail(EINVAL, template, last_start + rows.width, name, run)
    stride = whole.dst.stride[1]
    is_window = whole.rank == 2 and whole.dst.offset == 0 and stride > 0 and rows.width <= run
    if (
        is_window
        and (rows.height == 1 or rows.pitch % stride == 0)
        and last_start // stride < whole.extent[1]
    ):
        return True
    template = "%s is not contiguous, and the rows do not lie within it; pass the whole array, or use `copy`"
    return fail(EINVAL, template, name)


@compiled
def _place(side: Side, task: Task, given: int, rows: _Rows, device: int, is_dst: bool, name: Text) -> bool:
    if is_int(given):
        return place_address(side, PyLong_AsLongLong(given), device, name)
    view = local(View)
    read_view(view, given)
    if is_dst and not view.is_writable:
        return fail(EINVAL, "dst is read-only")
    place(side, view.device, view.address)
    return _require_within(view, rows, name) and add_stream(task, view.device, view.stream)


@helper
def _measure(rows: _Rows, element: int, width: int, height: int, pitch: int, name: Text) -> bool:
    if width > pitch:
        return fail(EINVAL, "the width, %ld, is greater than the pitch of %s, %ld", width, name, pitch)
    if overflows(pitch, element) or overflows(height, pitch * element):
        return fail(EINVAL, "%ld rows at a pitch of %ld are too large for any memory", height, pitch)
    rows.width, rows.height, rows.pitch = element * width, height, element * pitch
    return True


@compiled
def _add_rectangle(task: Task, device: int, dst: int, src: int, sizes: _Sizes) -> bool:
    element, width, height = sizes.element, sizes.width, sizes.height
    if width < 0 or height < 0:
        return fail(EINVAL, "the width is %ld and the height %ld; neither may be negative", width, height)
    transfer, dst_rows, src_rows = local(Transfer), local(_Rows), local(_Rows)
    src_rows.width, src_rows.height, src_rows.pitch = element, 1, 0
    if not _measure(dst_rows, element, width, height, sizes.dst_pitch, "dst"):
        return False
    if not (sizes.is_fill or _measure(src_rows, element, width, height, sizes.src_pitch, "src")):
        return False
    if dst_rows.width == 0 or height == 0:
        return True
    begin(transfer, element)
    add_axis(transfer, width, element, 0 if sizes.is_fill else element)
    add_axis(transfer, height, dst_rows.pitch, src_rows.pitch)
    if not _place(transfer.dst, task, dst, dst_rows, device, True, "dst"):
        return False
    if not _place(transfer.src, task, src, src_rows, device, False, "src"):
        return False
    normalise(transfer, transfer.dst)
    return add_transfer(task, transfer)


@compiled
def _entry(_: int, arguments: list[int], count: int) -> int:
    """The arguments are a Task, a device, dst, src, and the integers of _Sizes. A fill has no `src_pitch`."""
    task, device = at(Task, PyLong_AsLongLong(arguments[0])), PyLong_AsLongLong(arguments[1])
    sizes = local(_Sizes)
    for number in range(4, count):
        words(address_of(sizes))[number - 4] = PyNumber_AsSsize_t(arguments[number], 0)
        if PyErr_Occurred():
            return 0
    sizes.is_fill = count < 9
    return PyBool_FromLong(_add_rectangle(task, device, arguments[2], arguments[3], sizes))


def _add(operation: str, task: int, device: int, dst: Any, src: Any, *sizes: int) -> object:
    if not builtin(_entry)(task, device, dst, src, *sizes):
        raise last_exception(operation)
    return dst, src


def add_memcpy2d(task: int, device: int, dst: Any, src: Any, *sizes: int) -> object:
    return _add("memcpy2d", task, device, as_pointer(dst), as_pointer(src), 1, *sizes)


def _element_type(operation: str, dtype: Any, *pointers: int | Described) -> ItemType | None:
    """The given dtype, or else that of the arrays."""
    if dtype is not None:
        given: ItemType = np.dtype(dtype)
        refuse_objects(operation, given)
        return given
    types = [each.dtype for each in pointers if not isinstance(each, int)]
    if types:
        require_same_type(operation, types[0], types[-1])
    return types[0] if types else None


def add_copy2d(task: int, device: int, dst: Any, src: Any, dtype: Any, *sizes: int) -> object:
    dst, src = as_pointer(dst), as_pointer(src)
    element = _element_type("copy2d", dtype, dst, src)
    if element is None:
        raise TypeError("copy2d: two addresses do not say what an element is; pass `dtype`")
    return _add("copy2d", task, device, dst, src, element.itemsize, *sizes)


def add_memset2d(task: int, device: int, dst: Any, value: int, *sizes: int) -> object:
    return _add(
        "memset2d", task, device, as_pointer(dst), np.array(operator.index(value) & 0xFF, "u1"), 1, *sizes
    )


def _pattern_bytes(pattern: Any, item_type: ItemType | None) -> bytes:
    """One element."""
    is_raw = isinstance(pattern, bytes | bytearray | memoryview | np.void)
    if item_type is not None and not (isinstance(pattern, np.void) and pattern.dtype == item_type):
        takes_bytes = isinstance(item_type, np.dtype) and item_type.kind in "SV"
        pattern = as_items(pattern, item_type) if takes_bytes or not is_raw else pattern
    if isinstance(pattern, np.ndarray | np.generic):
        refuse_objects("fill2d", pattern.dtype)
        return bytes(pattern.getfield(f"V{pattern.itemsize}").tobytes())  # with a record's padding
    if not isinstance(pattern, PLAIN_VALUES) or is_raw:
        array = as_operand(describe(pattern))
        return to_host(array._replace(dtype=np.dtype(f"V{array.itemsize}"))).tobytes()
    raise TypeError(f"fill2d: {pattern!r} has no size; pass bytes, a NumPy scalar, or `dtype`")


def add_fill2d(task: int, device: int, dst: Any, pattern: Any, dtype: Any, *sizes: int) -> object:
    dst = as_pointer(dst)
    item_type = _element_type("fill2d", dtype, dst)
    element = _pattern_bytes(pattern, item_type)
    if not element:
        raise ValueError("fill2d: the pattern is empty")
    if item_type is not None and len(element) % max(item_type.itemsize, 1):
        raise ValueError(f"fill2d: a pattern of {len(element)} bytes is no whole number of {item_type} items")
    return _add("fill2d", task, device, dst, np.frombuffer(element, "u1"), len(element), *sizes)
