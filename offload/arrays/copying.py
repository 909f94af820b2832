"""`copy` and `fill`, for callers in Python.

The functions that take a policy serve queues too. They return what has to stay alive until the copy is over.
"""

import contextlib
from typing import Any

import numpy as np

from ..core.errors import last_exception
from ..device.contract import DECLINED, DONE, FAILED, ExecutionPolicy
from ..dispatch.submission import BLOCKING
from ..entry.copying import copy_views, may_take_long
from ..interop.dtypes import PLAIN_VALUES, ItemType, as_items
from ..interop.operand import Described, Operand, byte_pairs
from ..interop.readers import NotAnArrayError, describe
from ..interop.views import read_plain_array, read_view
from ..native import Object, builtin, compiled, local
from ..native.cpython import release_gil, restore_gil
from ..transfer.views import View, view_bytes
from .plans import Plan, run_plan


@compiled
def copy_views_for_python(dst: View, src: View, policy: ExecutionPolicy) -> int:
    """`copy_views`, for an adapter, which holds the GIL. Returns DONE or FAILED."""
    thread = release_gil(may_take_long(dst, src, view_bytes(dst), policy))
    copied = copy_views(dst, src, policy)
    restore_gil(thread)
    return DONE if copied else FAILED


@builtin
def _copy_described(dst: Object, src: Object, policy: ExecutionPolicy) -> int:
    dst_view, src_view = local(View), local(View)
    read_view(dst_view, dst)
    read_view(src_view, src)
    return copy_views_for_python(dst_view, src_view, policy)


@builtin
def _copy_plain(dst: Object, src: Object, policy: ExecutionPolicy) -> int:
    """Copy between NumPy's, PyTorch's and our arrays of one plain dtype. It declines the rest."""
    dst_view, src_view = local(View), local(View)
    dtype = read_plain_array(dst_view, dst)
    if not dtype or dtype != read_plain_array(src_view, src):
        return DECLINED
    return copy_views_for_python(dst_view, src_view, policy)


def copy_bytes(operation: str, dst: Described, src: Described, policy: ExecutionPolicy = BLOCKING) -> None:
    """Copy whole items, whatever their types."""
    if _copy_described(dst, src, policy) == FAILED:
        raise last_exception(operation)


def copy_items(operation: str, dst: Described, src: Described, policy: ExecutionPolicy = BLOCKING) -> None:
    """Copy items of one type, and leave the gaps in records alone."""
    dtype = dst.dtype
    # `byte_pairs` would give the same answer, but add a third to the time of a small fill.
    if dtype is src.dtype and not dtype.hasobject and dtype.names is None:
        copy_bytes(operation, dst, src, policy)
    elif len(pairs := byte_pairs(operation, dst, src)) == 1:
        copy_bytes(operation, *pairs[0], policy)
    else:
        run_plan(Plan([(dst, src)], operation=operation), policy)


def copy_arrays(dst: Any, src: Any, policy: ExecutionPolicy) -> object:
    outcome = _copy_plain(dst, src, policy)
    if outcome == DECLINED:
        dst, src = describe(dst), describe(src)
        copy_items("copy", dst, src, policy)
    elif outcome == FAILED:
        raise last_exception("copy")
    return dst, src


def copy(dst: Any, src: Any) -> None:
    """`dst[...] = src`, for any two views in any memory. Returns when `dst` is complete.

    The rule is `numpy.copyto` without casting: `src` broadcasts, overlap behaves as if `src` were read
    first, and no byte outside `dst` is written. The copy follows the work already queued on each
    operand's current stream.

    Raises TypeError or ValueError, having written nothing, for bad arguments, and OffloadError if a
    device fails.
    """
    # This repeats `copy_arrays`, since one more Python call would add an eighth to a small copy's time.
    outcome = _copy_plain(dst, src, BLOCKING)
    if outcome == DECLINED:
        copy_items("copy", describe(dst), describe(src))
    elif outcome == FAILED:
        raise last_exception("copy")


def _fill_source(value: Any, dtype: ItemType) -> Described:
    """A device's or another library's array is copied as it is, and never converted."""
    if not isinstance(value, PLAIN_VALUES):
        with contextlib.suppress(NotAnArrayError):
            if isinstance(array := describe(value), Operand):
                return array
    return describe(as_items(value, dtype))


def fill(dst: Any, value: Any) -> None:
    """Set every item of `dst` to `value`, which is one item or broadcasts, as an RGB colour does.

    A value that the dtype cannot hold, such as 1.5 or 300 for uint8, is an error. Floats are rounded.
    """
    dst = describe(dst)
    copy_items("fill", dst, _fill_source(value, dst.dtype))


def fill_from_snapshot(dst: Any, value: Any, policy: ExecutionPolicy) -> object:
    """`fill`, with a private copy of a NumPy value, which the caller may change as soon as this returns."""
    dst = describe(dst)
    items = _fill_source(value, dst.dtype)
    items = items.copy() if isinstance(items, np.ndarray) else items
    copy_items("fill", dst, items, policy)
    return dst, items
