"""`copy`, `fill` and `explain`."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.contract import DECLINED, DONE, FAILED
from ..core.errors import last_exception
from ..core.overlap import may_overlap
from ..core.tasks import execute_or_add
from ..core.transfer import HOST, Transfer, byte_count
from ..native import builtin, compiled, helper, local
from ..native.cpython import PyEval_RestoreThread, PyEval_SaveThread, PyLong_AsLongLong, PyLong_FromLongLong
from .dtypes import PLAIN_VALUES, ItemType, as_items
from .operand import Described, Operand
from .pairs import byte_pairs, checked_transfer
from .plans import Plan, run_plan
from .readers import NotAnArrayError, describe
from .tensors import read_tensor_quickly
from .views import View, described_already, is_empty, pair_views, plain_dtype, read_view

_BRIEF_BYTES = 128 << 10  # taking the GIL back from a busy thread would cost far more than such a host copy


@helper
def carry_out(transfer: Transfer, dst: View, src: View, task: int) -> bool:
    """Copy, or add to the Task at a nonzero address. Called with the GIL, which a long copy lets go of."""
    if is_empty(transfer):
        return True
    if task or (dst.device == HOST and src.device == HOST and byte_count(transfer) <= _BRIEF_BYTES):
        return execute_or_add(task, transfer, dst.stream, src.stream)
    thread = PyEval_SaveThread()
    copied = execute_or_add(0, transfer, dst.stream, src.stream)
    PyEval_RestoreThread(thread)
    return copied


@compiled
def copy_views(dst: View, src: View, task: int) -> int:
    """Returns a new Python integer."""
    transfer = local(Transfer)
    is_done = pair_views(transfer, dst, src) and carry_out(transfer, dst, src, task)
    return PyLong_FromLongLong(DONE if is_done else FAILED)


@compiled
def _bytes_entry(_: int, arguments: list[int], count: int) -> int:
    dst, src = local(View), local(View)
    read_view(dst, arguments[0])
    read_view(src, arguments[1])
    return copy_views(dst, src, PyLong_AsLongLong(arguments[2]))


@helper
def _read_quickly(view: View, array: int) -> int:
    """The address of the array's dtype object, if that is plain and reading takes no Python; else 0."""
    described = described_already(array)
    if not described:
        return read_tensor_quickly(view, array)
    read_view(view, described)
    return plain_dtype(described)


@compiled
def _quick_entry(_: int, arguments: list[int], count: int) -> int:
    """Copy between NumPy's, PyTorch's and our arrays of one plain dtype. It declines the rest."""
    dst, src = local(View), local(View)
    dtype = _read_quickly(dst, arguments[0])
    if dtype and dtype == _read_quickly(src, arguments[1]):
        return copy_views(dst, src, PyLong_AsLongLong(arguments[2]))
    return PyLong_FromLongLong(DECLINED)


def copy_bytes(operation: str, dst: Described, src: Described, task: int = 0) -> None:
    """Copy whole items, whatever their types."""
    if not builtin(_bytes_entry)(dst, src, task):
        raise last_exception(operation)


def copy_checked(operation: str, dst: Described, src: Described, task: int = 0) -> None:
    dtype = dst.dtype
    # `byte_pairs` would give the same answer, but add a third to the time of a small fill.
    if dtype is src.dtype and not dtype.hasobject and dtype.names is None:
        copy_bytes(operation, dst, src, task)
    elif len(pairs := byte_pairs(operation, dst, src)) == 1:
        copy_bytes(operation, *pairs[0], task)
    else:
        run_plan(Plan([(dst, src)], operation=operation), task)


def add_copy(task: int, dst: Any, src: Any) -> object:
    """Leave `copy` to a Task. Returns what has to stay alive until that has finished."""
    outcome = builtin(_quick_entry)(dst, src, task)
    if outcome == DECLINED:
        dst, src = describe(dst), describe(src)
        copy_checked("copy", dst, src, task)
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
    outcome = builtin(_quick_entry)(dst, src, 0)
    if outcome == DECLINED:
        copy_checked("copy", describe(dst), describe(src))
    elif outcome == FAILED:
        raise last_exception("copy")


def fill(dst: Any, value: Any) -> None:
    """Set every item of `dst` to `value`, which is one item or broadcasts, as an RGB colour does.

    A value that the dtype cannot hold, such as 1.5 or 300 for uint8, is an error. Floats are rounded.
    """
    dst = describe(dst)
    copy_checked("fill", dst, _fill_source(value, dst.dtype))


def add_fill(task: int, dst: Any, value: Any) -> object:
    """As `add_copy`. The caller may change a value on the host as soon as this returns."""
    dst = describe(dst)
    items = _fill_source(value, dst.dtype)
    items = items.copy() if isinstance(items, np.ndarray) else items
    copy_checked("fill", dst, items, task)
    return dst, items


def _fill_source(value: Any, dtype: ItemType) -> Described:
    """A device's or another library's array is copied as it is, and never converted."""
    if not isinstance(value, PLAIN_VALUES):
        with contextlib.suppress(NotAnArrayError):
            if isinstance(array := describe(value), Operand):
                return array
    return describe(as_items(value, dtype))


@dataclass(frozen=True)
class Explanation:
    """A copy in normal form: an array of `shape` whose items are rows of `row_bytes`. Strides are bytes."""

    route: str
    reason: str
    row_bytes: int
    shape: tuple[int, ...]
    dst_strides: tuple[int, ...]
    src_strides: tuple[int, ...]

    def __str__(self) -> str:
        block = " x ".join(map(str, (*self.shape, self.row_bytes))) + " bytes"
        strides = f", dst strides {self.dst_strides}, src strides {self.src_strides}" if self.shape else ""
        return f"{block}{strides}\nroute {self.route}: {self.reason}"


def explain(dst: Any, src: Any) -> Explanation:
    """How `copy(dst, src)` would go. It raises the same errors, but copies nothing. Wording may change."""
    transfer = checked_transfer("explain", *byte_pairs("explain", describe(dst), describe(src))[0])
    if is_empty(transfer):
        return Explanation("none", "the block is empty", 0, (), (), ())
    reason = transfer.reason.decode()
    if may_overlap(transfer, transfer.dst, transfer, transfer.src):
        reason += "; the source overlaps the destination, so it is read into a temporary first"
    outer = slice(transfer.rank - 1, 0, -1)
    axes = (tuple(values[outer]) for values in (transfer.extent, transfer.dst.stride, transfer.src.stride))
    return Explanation(transfer.route.decode(), reason, transfer.extent[0], *axes)
