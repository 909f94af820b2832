"""`copy` and `fill`, for callers in Python.

The functions that take a policy serve queues too. They return what has to stay alive until the copy is over.
"""

import contextlib
from typing import Any

import numpy as np

from ..core.errors import last_exception
from ..device.contract import DECLINED, DONE, FAILED, ExecutionPolicy
from ..dispatch.submission import BLOCKING
from ..inflight.callers_streams import start, start_task
from ..inflight.detached import DetachedTask, adapter_with_tasks, give_task_back, new_task, take_task
from ..interop.casting import EXACT, UNKNOWN, known_conversion
from ..interop.destinations import (
    describe_destination,
    describe_pair,
    is_temporary,
    require_same_unit,
    temporary_error,
)
from ..interop.dtypes import ItemType
from ..interop.operand import Described, Operand
from ..interop.readers import NotAnArrayError, describe, is_dataset
from ..interop.sources import without_mask
from ..interop.streams import read_stream_quickly
from ..interop.tensors import increment_version, is_plain_tensor
from ..interop.values import PLAIN_VALUES, as_items
from ..interop.views import may_be_temporary, read_plain_array
from ..native import Object, at, compiled, local, with_gil
from ..native.cpython import Py_DecRef, PyLong_FromLongLong, PyTuple_Pack
from ..transfer.views import View
from .awaiting import before_reading
from .datasets import copy_with_dataset
from .items import copy_items, copy_views_for_python


@compiled
def _copy_plain_arrays(dst: Object, src: Object, policy: ExecutionPolicy, casting: Object) -> int:
    """Copy between the arrays that `read_plain_array` knows. It declines the rest."""
    dst_view, src_view = local(View), local(View)
    dtype = read_plain_array(dst_view, dst, True)
    conversion = known_conversion(dtype, read_plain_array(src_view, src, False), casting)
    if conversion == UNKNOWN or may_be_temporary(dst):
        return DECLINED
    outcome = copy_views_for_python(dst_view, src_view, policy, False, conversion)
    if outcome == DONE and is_plain_tensor(dst):
        increment_version(dst)
    return outcome


_copy_plain = with_gil(_copy_plain_arrays)


@adapter_with_tasks
def _start_plain(dst: Object, src: Object, stream: Object, casting: Object) -> Object:
    """`copy` with a stream, in one call. Returns None; or DECLINED, for the general way to take over."""
    handle = read_stream_quickly(stream)
    if handle < 0:
        return PyLong_FromLongLong(DECLINED)
    taken = take_task("copy")
    if not taken:
        return 0
    task = at(DetachedTask, taken)
    if _copy_plain_arrays(dst, src, at(ExecutionPolicy, taken), casting) != DONE:
        give_task_back(task)
        return PyLong_FromLongLong(DECLINED)
    owner, operands = task.python_object, PyTuple_Pack(2, dst, src)
    result = operands and start_task(task, stream, handle, operands)
    Py_DecRef(operands)
    Py_DecRef(owner)
    return result


def copy_arrays(dst: Any, src: Any, policy: ExecutionPolicy, casting: str = EXACT) -> tuple[object, ...]:
    outcome = _copy_plain(dst, src, policy, casting)
    if outcome == DECLINED:
        dst, src = describe_pair("copy", dst, src, casting)
        copy_items("copy", dst, src, policy, False, casting)
    elif outcome == FAILED:
        raise last_exception("copy")
    return dst, src


def _wait_for(stream: Any) -> None:
    """A copy of pageable memory does so, and refuses a stream that is being captured."""
    dst, src = np.zeros((2, 1))
    copy(dst, src, stream=stream)


def copy(dst: Any, src: Any, *, casting: str = EXACT, stream: Any = None) -> None:
    """`dst[...] = src`, for any two views in any memory. Returns when `dst` is complete.

    The rule is `numpy.copyto`'s: `src` broadcasts, overlap behaves as if `src` were read first, and no byte
    outside `dst` is written. By default, items are converted only where no value can change; the other
    values of `casting` are NumPy's. The copy follows the work on the default stream, on PyTorch's and CuPy's
    current streams, and in our own queues on the same bytes.

    With a numba, CuPy or PyTorch `stream`, or a handle, it is ordered on that stream alone, and returns at
    once unless it needs host threads, as pageable memory does. If that stream, or else the current one, is
    being captured, the copy is recorded in the graph.

    Raises TypeError or ValueError, having written nothing, for bad arguments, and OffloadError if a
    device fails.
    """
    # This repeats `copy_arrays`, since one more Python call would add an eighth to a small copy's time.
    if stream is None:
        outcome = _copy_plain(dst, src, BLOCKING, casting)
    else:
        outcome = _start_plain(dst, src, stream, casting)
    if outcome != DECLINED:
        if outcome == FAILED:
            raise last_exception("copy")
    elif is_dataset(dst) or is_dataset(src):
        if is_temporary(dst):
            raise temporary_error("copy")
        if stream is not None:
            _wait_for(stream)
        copy_with_dataset("copy", dst, src, casting)
    elif stream is not None:
        task = new_task(b"copy")
        start(stream, task, is_temporary(dst), copy_arrays(dst, src, task, casting))
    else:
        copy_items("copy", *describe_pair("copy", dst, src, casting), BLOCKING, False, casting)
        if is_temporary(dst):
            raise temporary_error("copy")


def _fill_source(value: Any, dtype: ItemType, policy: ExecutionPolicy) -> Described:
    """A device's or another library's array is copied as `copy` would, whatever its values."""
    if not isinstance(value, PLAIN_VALUES):
        value = without_mask(value)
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
