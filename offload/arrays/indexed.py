"""`copy_indexed`: scattered pages along one axis, as a single paged Transfer."""

from errno import EINVAL, ENOMEM
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..core.errors import fail, last_exception
from ..core.transfer import Side, Transfer, add_axis
from ..native import Text, at, builtin, compiled, helper, libc, local, words
from ..native.cpython import PyArrayObject, PyBool_FromLong, PyLong_AsLongLong
from .copying import carry_out
from .pairs import byte_pairs
from .readers import describe
from .views import View, pair_views, read_view

Positions = np.ndarray[Any, Any]

_NO_INDEX = np.empty(0, np.int64)


@helper
def _adopt_index(side: Side, index: PyArrayObject, length: int, name: Text) -> bool:
    """Make negative positions count from the end, and refuse those out of range."""
    positions, count = words(index.data), words(index.dimensions)[0]
    lowest, highest = length, -1
    for number in range(count):
        position = positions[number]
        positions[number] = position = position + length if position < 0 else position
        lowest, highest = min(lowest, position), max(highest, position)
    if lowest < 0 or highest >= length:
        culprit = lowest - length if lowest < 0 else highest
        return fail(EINVAL, "%s holds %ld, but the axis has length %ld", name, culprit, length)
    side.index, side.lowest_index, side.highest_index = index.data if count else 0, lowest, highest
    return True


@helper
def _has_no_repeat(positions: list[int], count: int, length: int) -> bool:
    bitmap = libc.calloc(length // 64 + 1, 8)
    if not bitmap:
        return fail(ENOMEM, "cannot allocate host memory to check dst_index")
    seen, checked = words(bitmap), 0
    while checked < count and not seen[positions[checked] // 64] & (1 << positions[checked] % 64):
        seen[positions[checked] // 64] |= 1 << positions[checked] % 64
        checked += 1
    libc.free(bitmap)
    return checked == count or fail(EINVAL, "dst_index names position %ld twice", positions[checked])


@compiled
def _entry(_: int, arguments: list[int], argument_count: int) -> int:
    """The arguments are dst, src, dst_index, src_index, axis, the number of pages and a Task or 0."""
    transfer, dst, src = local(Transfer), local(View), local(View)
    read_view(dst, arguments[0])
    read_view(src, arguments[1])
    dst_index, src_index = at(PyArrayObject, arguments[2]), at(PyArrayObject, arguments[3])
    axis, pages = PyLong_AsLongLong(arguments[4]), PyLong_AsLongLong(arguments[5])
    dst_length, src_length = dst.shape[axis], src.shape[axis]

    is_valid = pair_views(transfer, dst, dst)  # that no two pages of dst overlap
    dst.shape[axis], src.shape[axis] = min(pages, 1), min(pages, 1)
    is_valid = (
        is_valid
        and pair_views(transfer, dst, src)
        and _adopt_index(transfer.dst, dst_index, dst_length, "dst_index")
        and _adopt_index(transfer.src, src_index, src_length, "src_index")
        and (transfer.dst.index == 0 or _has_no_repeat(words(dst_index.data), pages, dst_length))
    )
    if is_valid:
        add_axis(transfer, pages, dst.strides[axis], src.strides[axis] if src_length > 1 else 0)
    return PyBool_FromLong(is_valid and carry_out(transfer, dst, src, PyLong_AsLongLong(arguments[6])))


def _positions(name: str, index: Any) -> Positions:
    if index is None:
        return _NO_INDEX
    try:
        given = np.asarray(index)
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"copy_indexed: {name} must be in host memory ({error})") from None
    if given.ndim != 1 or (given.dtype.kind not in "iu" and given.size):
        raise TypeError(
            f"copy_indexed: {name} must be a sequence of integers, not {given.ndim}-D {given.dtype}"
        )
    if given.dtype.kind == "u" and given.itemsize == 8:
        given = np.minimum(given, 2**63 - 1)  # still out of range, where a cast would wrap to negative
    return given


def _private_copies(first: Positions, second: Positions) -> tuple[Positions, Positions]:
    """No other thread can change these between the check and the copy.

    They share one block, since malloc would hand a freed pair back to the system, to be faulted in again.
    """
    both = np.concatenate((first, second), dtype=np.int64, casting="unsafe")
    return both[: len(first)], both[len(first) :]


def copy_indexed(dst: Any, src: Any, *, dst_index: Any = None, src_index: Any = None, axis: int = 0) -> None:
    """`dst[dst_index] = src[src_index]` along `axis`, in place and with no temporary.

    An index is a sequence of integers on the host, and None takes the whole axis. A position out of
    range, or repeated in `dst_index`, is a ValueError. All else is as in `copy`.
    """
    copy_pages(0, dst, src, dst_index, src_index, axis)


def copy_pages(task: int, dst: Any, src: Any, dst_index: Any, src_index: Any, axis: int) -> object:
    """`copy_indexed` now, or by the Task at a nonzero address. Returns what has to stay alive for that."""
    dst, src = describe(dst), describe(src)
    if len(dst.shape) != len(src.shape):
        raise ValueError(
            f"copy_indexed: dst has shape {dst.shape} and src {src.shape}; they need equally many axes"
        )
    axis = normalize_axis_index(axis, len(dst.shape), "copy_indexed")
    dst_positions, src_positions = _positions("dst_index", dst_index), _positions("src_index", src_index)
    pages = dst.shape[axis] if dst_index is None else len(dst_positions)
    src_pages = src.shape[axis] if src_index is None else len(src_positions)
    if src_pages not in (pages, 1):
        raise ValueError(f"copy_indexed: {src_pages} positions of src cannot fill {pages} of dst")
    if src_index is not None and src_pages < pages:
        src_positions = np.broadcast_to(src_positions, pages)
    dst_positions, src_positions = _private_copies(dst_positions, src_positions)
    for run in byte_pairs("copy_indexed", dst, src):
        if not builtin(_entry)(*run, dst_positions, src_positions, axis, pages, task):
            raise last_exception("copy_indexed")
    return dst, src, dst_positions, src_positions
