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
from ..inflight.callers_streams import start, start_task
from ..inflight.detached import DetachedTask, adapter_with_tasks, give_task_back, new_task, take_task
from ..interop.destinations import (
    describe_destination,
    describe_pair,
    is_temporary,
    note_written,
    require_same_unit,
    temporary_error,
)
from ..interop.dtypes import PLAIN_VALUES, ItemType, as_items, field_runs, require_same_type
from ..interop.operand import Described, Operand, first_run
from ..interop.readers import NotAnArrayError, describe
from ..interop.streams import read_stream_quickly
from ..interop.tensors import increment_version, is_plain_tensor
from ..interop.views import may_be_temporary, read_plain_array, read_view
from ..native import Object, at, builtin, compiled, local, with_gil
from ..native.cpython import Py_DecRef, PyLong_FromLongLong, PyTuple_Pack, release_gil, restore_gil
from ..transfer.views import View, view_bytes
from .awaiting import before_reading
from .many import copy_together


@compiled
def copy_views_for_python(dst: View, src: View, policy: ExecutionPolicy, is_fill: bool) -> int:
    """`copy_views`, for an adapter, which holds the GIL. Returns DONE or FAILED."""
    thread = release_gil(may_take_long(dst, src, view_bytes(dst), policy))
    copied = copy_views(dst, src, policy, is_fill)
    restore_gil(thread)
    return DONE if copied else FAILED


@builtin
def _copy_described(dst: Object, src: Object, policy: ExecutionPolicy, is_fill: bool) -> int:
    dst_view, src_view = local(View), local(View)
    read_view(dst_view, dst)
    read_view(src_view, src)
    return copy_views_for_python(dst_view, src_view, policy, is_fill)


@compiled
def _copy_plain_arrays(dst: Object, src: Object, policy: ExecutionPolicy) -> int:
    """Copy between NumPy's, PyTorch's, CuPy's and our arrays of one plain dtype. It declines the rest."""
    dst_view, src_view = local(View), local(View)
    dtype = read_plain_array(dst_view, dst, True)
    if not dtype or dtype != read_plain_array(src_view, src, False) or may_be_temporary(dst):
        return DECLINED
    outcome = copy_views_for_python(dst_view, src_view, policy, False)
    if outcome == DONE and is_plain_tensor(dst):
        increment_version(dst)
    return outcome


_copy_plain = with_gil(_copy_plain_arrays)


@adapter_with_tasks
def _start_plain(dst: Object, src: Object, stream: Object) -> Object:
    """`copy` with a stream, in one call. Returns None; or a true value, for the general way to take over."""
    handle = read_stream_quickly(stream)
    if handle < 0:
        return PyLong_FromLongLong(DECLINED)
    taken = take_task("copy")
    if not taken:
        return 0
    task = at(DetachedTask, taken)
    if _copy_plain_arrays(dst, src, at(ExecutionPolicy, taken)) != DONE:
        give_task_back(task)
        return PyLong_FromLongLong(DECLINED)
    owner, operands = task.python_object, PyTuple_Pack(2, dst, src)
    result = operands and start_task(task, stream, handle, operands)
    Py_DecRef(operands)
    Py_DecRef(owner)
    return result


def copy_bytes(
    operation: str, dst: Described, src: Described, policy: ExecutionPolicy = BLOCKING, is_fill: bool = False
) -> None:
    """Copy whole items, whatever their types."""
    if _copy_described(dst, src, policy, is_fill) == FAILED:
        raise last_exception(operation)
    note_written(dst)


def copy_items(
    operation: str, dst: Described, src: Described, policy: ExecutionPolicy = BLOCKING, is_fill: bool = False
) -> None:
    """Copy items of one type, and leave the gaps in records alone."""
    dtype = dst.dtype
    # The next branch would give the same answer, but add a third to the time of a small fill.
    if dtype is src.dtype and not dtype.hasobject and dtype.names is None:
        copy_bytes(operation, dst, src, policy, is_fill)
    elif dtype.names is None or len(field_runs(dtype)) < 2:
        require_same_type(operation, dtype, src.dtype)
        copy_bytes(operation, first_run(dst), first_run(src), policy, is_fill)
    else:
        copy_together(operation.encode(), (dst,), (src,), policy, is_lone=True)


def copy_arrays(dst: Any, src: Any, policy: ExecutionPolicy) -> tuple[object, ...]:
    outcome = _copy_plain(dst, src, policy)
    if outcome == DECLINED:
        dst, src = describe_pair("copy", dst, src)
        copy_items("copy", dst, src, policy)
    elif outcome == FAILED:
        raise last_exception("copy")
    return dst, src


def copy(dst: Any, src: Any, *, stream: Any = None) -> None:
    """`dst[...] = src`, for any two views in any memory. Returns when `dst` is complete.

    The rule is `numpy.copyto` without casting: `src` broadcasts, overlap behaves as if `src` were read
    first, and no byte outside `dst` is written. The copy follows the work on the default stream,
    on PyTorch's and CuPy's current streams, and in our own queues on the same bytes.

    With a numba, CuPy or PyTorch `stream`, or a handle, it is ordered on that stream alone, and returns at
    once unless it needs host threads, as pageable memory does. If that stream, or else the current one, is
    being captured, the copy is recorded in the graph.

    Raises TypeError or ValueError, having written nothing, for bad arguments, and OffloadError if a
    device fails.
    """
    if stream is not None:
        if _start_plain(dst, src, stream):
            task = new_task(b"copy")
            start(stream, task, is_temporary(dst), copy_arrays(dst, src, task))
        return
    # This repeats `copy_arrays`, since one more Python call would add an eighth to a small copy's time.
    outcome = _copy_plain(dst, src, BLOCKING)
    if outcome == DECLINED:
        copy_items("copy", *describe_pair("copy", dst, src))
        if is_temporary(dst):
            raise temporary_error("copy")
    elif outcome == FAILED:
        raise last_exception("copy")


def _fill_source(value: Any, dtype: ItemType, policy: ExecutionPolicy) -> Described:
    """A device's or another library's array is copied as it is, and never converted."""
    if not isinstance(value, PLAIN_VALUES):
        with contextlib.suppress(NotAnArrayError):
            if isinstance(array := describe(value), Operand):
                return array
            if policy is BLOCKING:
                before_reading("fill", array)
    items = describe(as_items(value, dtype))
    # The caller may change its value as soon as a queued fill returns.
    return items.copy() if policy is not BLOCKING and isinstance(items, np.ndarray) else items


def fill_array(dst: Any, value: Any, policy: ExecutionPolicy) -> tuple[object, ...]:
    require_same_unit("fill", dst, value)
    dst = describe_destination(dst)
    items = _fill_source(value, dst.dtype, policy)
    copy_items("fill", dst, items, policy, True)
    return dst, items


def fill(dst: Any, value: Any, *, stream: Any = None) -> None:
    """Set every item of `dst` to `value`, which is one item or broadcasts, as an RGB colour does.

    A value that the dtype cannot hold, such as 1.5 or 300 for uint8, is an error. Floats are rounded.
    `stream` is as in `copy`.
    """
    if stream is not None:
        task = new_task(b"fill")
        start(stream, task, is_temporary(dst), fill_array(dst, value, task))
        return
    fill_array(dst, value, BLOCKING)
    if is_temporary(dst):
        raise temporary_error("fill")
