"""SYCL's 2-D operations, for callers in Python. Each returns what has to stay alive until it is over."""

import operator
from typing import Any

import numpy as np

from ..arrays.duplicates import to_host
from ..core.errors import last_exception
from ..device.contract import ExecutionPolicy
from ..entry.rectangles import Rectangle, copy_rectangle
from ..interop.destinations import as_destination_pointer, note_written, require_same_unit
from ..interop.dtypes import ItemType, refuse_objects, require_same_type
from ..interop.operand import Described, as_operand
from ..interop.readers import as_pointer, describe
from ..interop.values import PLAIN_VALUES, as_items
from ..interop.views import read_pointer
from ..native import Object, builtin, local
from ..transfer.views import View


@builtin
def _copy_rectangle(
    policy: ExecutionPolicy,
    device: int,
    dst: Object,
    src: Object,
    is_fill: bool,
    element_bytes: int,
    width: int,
    height: int,
    dst_pitch: int,
    src_pitch: int,
) -> bool:
    dst_view, src_view, rectangle = local(View), local(View), local(Rectangle)
    read_pointer(dst_view, dst)
    read_pointer(src_view, src)
    rectangle.is_fill, rectangle.element_bytes = is_fill, element_bytes
    rectangle.width, rectangle.height = width, height
    rectangle.dst_pitch, rectangle.src_pitch = dst_pitch, src_pitch
    return copy_rectangle(dst_view, src_view, rectangle, device, policy)


def _copy(
    operation: str, policy: ExecutionPolicy, device: int, dst: Any, src: Any, *sizes: int
) -> tuple[object, ...]:
    """The sizes are an element's bytes, the width, the height and the two pitches."""
    if not _copy_rectangle(policy, device, dst, src, False, *sizes):
        raise last_exception(operation)
    note_written(dst)
    return dst, src


def _fill(
    operation: str, policy: ExecutionPolicy, device: int, dst: Any, element: bytes, *sizes: int
) -> tuple[object, ...]:
    """The sizes are the width, the height and the pitch."""
    src, (width, height, pitch) = np.frombuffer(element, "u1"), sizes
    if not _copy_rectangle(policy, device, dst, src, True, len(element), width, height, pitch, 0):
        raise last_exception(operation)
    note_written(dst)
    return dst, src


def memcpy2d(policy: ExecutionPolicy, device: int, dst: Any, src: Any, *sizes: int) -> tuple[object, ...]:
    return _copy("memcpy2d", policy, device, as_destination_pointer(dst), as_pointer(src), 1, *sizes)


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


def copy2d(
    policy: ExecutionPolicy, device: int, dst: Any, src: Any, dtype: Any, *sizes: int
) -> tuple[object, ...]:
    require_same_unit("copy2d", dst, src)
    dst, src = as_destination_pointer(dst), as_pointer(src)
    element = _element_type("copy2d", dtype, dst, src)
    if element is None:
        raise TypeError("copy2d: two addresses do not say what an element is; pass `dtype`")
    return _copy("copy2d", policy, device, dst, src, element.itemsize, *sizes)


def memset2d(policy: ExecutionPolicy, device: int, dst: Any, value: int, *sizes: int) -> tuple[object, ...]:
    return _fill(
        "memset2d", policy, device, as_destination_pointer(dst), bytes([operator.index(value) & 0xFF]), *sizes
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
        return bytes(to_host(array._replace(dtype=np.dtype(f"V{array.itemsize}"))).tobytes())
    raise TypeError(f"fill2d: {pattern!r} has no size; pass bytes, a NumPy scalar, or `dtype`")


def fill2d(
    policy: ExecutionPolicy, device: int, dst: Any, pattern: Any, dtype: Any, *sizes: int
) -> tuple[object, ...]:
    require_same_unit("fill2d", dst, pattern)
    dst = as_destination_pointer(dst)
    item_type = _element_type("fill2d", dtype, dst)
    element = _pattern_bytes(pattern, item_type)
    if not element:
        raise ValueError("fill2d: the pattern is empty")
    if item_type is not None and len(element) % max(item_type.itemsize, 1):
        raise ValueError(f"fill2d: a pattern of {len(element)} bytes is no whole number of {item_type} items")
    return _fill("fill2d", policy, device, dst, element, *sizes)
