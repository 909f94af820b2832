"""`copy_indexed`, for callers in Python."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..core.errors import last_exception
from ..device.contract import ExecutionPolicy
from ..dispatch.submission import BLOCKING
from ..entry.copying import may_take_long
from ..entry.indexed import copy_pages
from ..inflight.callers_streams import start
from ..inflight.detached import new_task
from ..interop.destinations import describe_pair, is_temporary, note_written, temporary_error
from ..interop.operand import byte_pairs
from ..interop.readers import refuse_masked
from ..interop.views import read_view
from ..native import Object, builtin, local
from ..native.cpython import release_gil, restore_gil
from ..transfer.views import View, view_bytes
from .awaiting import before_reading

Positions = np.ndarray[Any, Any]

_NO_INDEX = np.empty(0, np.int64)


@builtin
def _copy_pages(
    dst: Object,
    src: Object,
    dst_index: Object,
    src_index: Object,
    axis: int,
    pages: int,
    policy: ExecutionPolicy,
) -> bool:
    dst_view, src_view, dst_positions, src_positions = local(View), local(View), local(View), local(View)
    read_view(dst_view, dst)
    read_view(src_view, src)
    read_view(dst_positions, dst_index)
    read_view(src_positions, src_index)
    nbytes = view_bytes(dst_view) // max(dst_view.shape[axis], 1) * pages
    thread = release_gil(may_take_long(dst_view, src_view, nbytes, policy))
    copied = copy_pages(dst_view, src_view, dst_positions, src_positions, axis, pages, policy)
    restore_gil(thread)
    return copied


def _positions(name: str, index: Any, policy: ExecutionPolicy) -> Positions:
    if index is None:
        return _NO_INDEX
    refuse_masked(type(index))
    try:
        given = np.asarray(index)
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"copy_indexed: {name} must be in host memory ({error})") from None
    if given.ndim != 1 or (given.dtype.kind not in "iu" and given.size):
        raise TypeError(
            f"copy_indexed: {name} must be a sequence of integers, not {given.ndim}-D {given.dtype}"
        )
    if policy is BLOCKING:
        before_reading("copy_indexed", given)
    if given.dtype.kind == "u" and given.itemsize == 8:
        given = np.minimum(given, 2**63 - 1)  # still out of range, where a cast would wrap to negative
    return given


def _private_copies(first: Positions, second: Positions) -> tuple[Positions, Positions]:
    """Copies of the indices, which no other thread can change between the check and the copy.

    They share one allocation: malloc would give two large ones back to the system when they are freed, and
    the next call would pay for their page faults again.
    """
    both = np.concatenate((first, second), dtype=np.int64, casting="unsafe")
    return both[: len(first)], both[len(first) :]


def copy_indexed(
    dst: Any, src: Any, *, dst_index: Any = None, src_index: Any = None, axis: int = 0, stream: Any = None
) -> None:
    """`dst[dst_index] = src[src_index]` along `axis`, in place and with no temporary.

    An index is a sequence of integers on the host, and None takes the whole axis. A position out of
    range, or repeated in `dst_index`, is a ValueError. All else is as in `copy`.
    """
    if stream is not None:
        task, is_lost = new_task(b"copy_indexed"), is_temporary(dst)
        start(stream, task, is_lost, copy_by_index(dst, src, dst_index, src_index, axis, task))
        return
    copy_by_index(dst, src, dst_index, src_index, axis, BLOCKING)
    if is_temporary(dst):
        raise temporary_error("copy_indexed")


def copy_by_index(
    dst: Any, src: Any, dst_index: Any, src_index: Any, axis: int, policy: ExecutionPolicy
) -> tuple[object, ...]:
    """Returns what has to stay alive until the copy is over."""
    dst, src = describe_pair("copy_indexed", dst, src)
    if len(dst.shape) != len(src.shape):
        raise ValueError(
            f"copy_indexed: dst has shape {dst.shape} and src {src.shape}; they need equally many axes"
        )
    axis = normalize_axis_index(axis, len(dst.shape), "copy_indexed")
    dst_positions, src_positions = (
        _positions("dst_index", dst_index, policy),
        _positions("src_index", src_index, policy),
    )
    pages = dst.shape[axis] if dst_index is None else len(dst_positions)
    src_pages = src.shape[axis] if src_index is None else len(src_positions)
    if src_pages not in (pages, 1):
        raise ValueError(f"copy_indexed: {src_pages} positions of src cannot fill {pages} of dst")
    if src_index is not None and src_pages < pages:
        src_positions = np.broadcast_to(src_positions, pages)
    dst_positions, src_positions = _private_copies(dst_positions, src_positions)
    for run in byte_pairs("copy_indexed", dst, src):
        if not _copy_pages(*run, dst_positions, src_positions, axis, pages, policy):
            raise last_exception("copy_indexed")
    note_written(dst)
    return dst, src, dst_positions, src_positions
