"""`copy_indexed` and `copy_rects`, for callers in Python."""

import operator
from collections.abc import Iterable
from typing import Any

from ..core.errors import last_exception
from ..device.contract import ExecutionPolicy
from ..dispatch.submission import BLOCKING
from ..entry.batches import batch_may_take_long
from ..entry.indexed import RECTANGLES, IndexedCopy, add_layer, begin_selection, copy_selected, take_index
from ..inflight.callers_streams import start
from ..inflight.detached import new_task
from ..interop.casting import EXACT
from ..interop.destinations import holds_temporary, is_temporary, temporary_error
from ..interop.indices import SIGNED, read_index
from ..interop.pairs import Pairs, add_pairs, begin_pairs, end_pairs, note_all_written
from ..interop.readers import is_array
from ..interop.sources import first_item
from ..interop.views import may_have_gaps
from ..native import Object, Text, address_of, builtin, compiled, local
from ..native.cpython import PyTuple_GetItem, PyTuple_Size, is_none, release_gil, restore_gil, tuple_int
from ..transfer.batches import clear
from ..transfer.layouts import DST, MAX_RANK, SIZE_LIMIT, SRC
from ..transfer.views import View

_BRIEF_ROWS = 4096
_LISTS = (list, tuple)


@compiled
def _take_index(copy: IndexedCopy, pairs: Pairs, side: int, index: Object, name: Text) -> bool:
    table, rank = local(View), 2 if copy.axis == RECTANGLES else 1
    if is_none(index) and rank == 1:
        return True
    kind = read_index(table, index, rank, copy.selection.columns, pairs.operation, name, pairs.described)
    pairs.is_first_slow |= kind != 0 and table.shape[0] > _BRIEF_ROWS
    return kind != 0 and take_index(copy, side, table, kind == SIGNED, name)


@compiled
def _copy_layers(copy: IndexedCopy, pairs: Pairs) -> bool:
    copy.is_lone = PyTuple_Size(pairs.dsts) == 1 and not may_have_gaps(PyTuple_GetItem(pairs.dsts, 0))
    if not add_pairs(pairs, address_of(add_layer), address_of(copy), address_of(copy.policy)):
        return False
    thread = release_gil(batch_may_take_long(copy.batch, copy.policy))
    is_copied = copy_selected(copy)
    restore_gil(thread)
    return is_copied and note_all_written(pairs)


@builtin
def _copy_indexed(
    dsts: Object,
    srcs: Object,
    are_layers: bool,
    dst_index: Object,
    src_index: Object,
    axis: int,
    policy: ExecutionPolicy,
    casting: Object,
    has_padding: bool = False,
    padding: int = 0,
) -> Object:
    pairs, copy = local(Pairs), local(IndexedCopy)
    is_ready = begin_pairs(pairs, "copy_indexed", "layer", dsts, srcs, casting)
    pairs.noun = pairs.noun if are_layers else 0
    is_copied = (
        begin_selection(copy, max(axis, -SIZE_LIMIT), has_padding, padding, policy)
        and is_ready
        and _take_index(copy, pairs, DST, dst_index, "dst_index")
        and _take_index(copy, pairs, SRC, src_index, "src_index")
        and _copy_layers(copy, pairs)
    )
    clear(copy.batch)
    return end_pairs(pairs, is_copied)


@builtin
def _copy_rects(
    dsts: Object,
    srcs: Object,
    volume: Object,
    dst_offsets: Object,
    src_offsets: Object,
    policy: ExecutionPolicy,
    casting: Object,
) -> Object:
    pairs, copy = local(Pairs), local(IndexedCopy)
    is_ready = begin_pairs(pairs, "copy_rects", 0, dsts, srcs, casting)
    is_copied = begin_selection(copy, RECTANGLES, False, 0, policy) and is_ready
    if is_copied:
        copy.selection.columns = PyTuple_Size(volume)
        for axis in range(copy.selection.columns):
            copy.selection.volume[axis] = tuple_int(volume, axis)
        is_copied = (
            _take_index(copy, pairs, DST, dst_offsets, "dst_offsets")
            and _take_index(copy, pairs, SRC, src_offsets, "src_offsets")
            and _copy_layers(copy, pairs)
        )
    clear(copy.batch)
    return end_pairs(pairs, is_copied)


def _as_layers(dst: Any, src: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    if not (isinstance(dst, _LISTS) and isinstance(src, _LISTS)):
        raise TypeError("copy_indexed: dst and src must be two arrays, or two lists of arrays")
    dsts, srcs = tuple(dst), tuple(src)
    if len(dsts) != len(srcs):
        raise ValueError(f"copy_indexed: dst has {len(dsts)} layers, but src has {len(srcs)}")
    return dsts, srcs


def copy_by_index(
    dst: Any,
    src: Any,
    dst_index: Any,
    src_index: Any,
    axis: int,
    padding: int | None,
    policy: ExecutionPolicy,
    casting: str,
) -> tuple[object, ...]:
    """Returns what has to stay alive until the copy is over."""
    are_layers = isinstance(dst, _LISTS) or (isinstance(src, _LISTS) and is_array(first_item(src)))
    dsts, srcs = _as_layers(dst, src) if are_layers else ((dst,), (src,))
    held = _copy_indexed(
        dsts,
        srcs,
        are_layers,
        dst_index,
        src_index,
        axis,
        policy,
        casting,
        padding is not None,
        0 if padding is None else padding,
    )
    if held is None:
        raise last_exception("copy_indexed")
    return () if policy is BLOCKING else (*dsts, *srcs, *held)


def copy_indexed(
    dst: Any,
    src: Any,
    *,
    dst_index: Any = None,
    src_index: Any = None,
    axis: int = 0,
    padding: int | None = None,
    casting: str = EXACT,
    stream: Any = None,
) -> None:
    """`dst[dst_index] = src[src_index]` along `axis`, in place; for two lists of arrays, in each layer.

    An index is a sequence of integers, on the host or a device, and None takes the whole axis. Where either
    holds `padding`, nothing is copied. A position out of range, or repeated in `dst_index`, is a ValueError,
    and nothing is written. But with `stream`, or in a graph, an index on a device is read only when the copy
    runs, and its entries out of range are skipped. All else is as in `copy`.
    """
    if type(dst) in _LISTS and holds_temporary(dst):
        raise temporary_error("copy_indexed")
    if stream is not None:
        task, is_lost = new_task(b"copy_indexed"), is_temporary(dst)
        start(
            stream, task, is_lost, copy_by_index(dst, src, dst_index, src_index, axis, padding, task, casting)
        )
        return
    copy_by_index(dst, src, dst_index, src_index, axis, padding, BLOCKING, casting)
    if is_temporary(dst):
        raise temporary_error("copy_indexed")


def copy_by_offsets(
    dst: Any,
    src: Any,
    volume: Iterable[int],
    dst_offsets: Any,
    src_offsets: Any,
    policy: ExecutionPolicy,
    casting: str,
) -> tuple[object, ...]:
    """Returns what has to stay alive until the copy is over."""
    lengths = tuple(map(operator.index, volume))
    if len(lengths) > MAX_RANK or (lengths and not 0 <= min(lengths) <= max(lengths) < SIZE_LIMIT):
        raise ValueError(f"copy_rects: volume {lengths} is the shape of no array")
    held = _copy_rects((dst,), (src,), lengths, dst_offsets, src_offsets, policy, casting)
    if held is None:
        raise last_exception("copy_rects")
    return dst, src, *held


def copy_rects(
    dst: Any,
    src: Any,
    *,
    volume: Iterable[int],
    dst_offsets: Any,
    src_offsets: Any,
    casting: str = EXACT,
    stream: Any = None,
) -> None:
    """Copy n rectangles of shape `volume` between two arrays of that rank, as for crops, patches and tiles.

    The offsets are (n, rank) integers, on the host or a device: where each rectangle starts. One that sticks
    out of its array, or overlaps another in `dst`, is a ValueError. All else is as in `copy_indexed`.
    """
    if stream is not None:
        task, is_lost = new_task(b"copy_rects"), is_temporary(dst)
        start(
            stream, task, is_lost, copy_by_offsets(dst, src, volume, dst_offsets, src_offsets, task, casting)
        )
        return
    copy_by_offsets(dst, src, volume, dst_offsets, src_offsets, BLOCKING, casting)
    if is_temporary(dst):
        raise temporary_error("copy_rects")
