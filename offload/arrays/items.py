"""Copying between two arrays that have been described."""

from ..core.errors import last_exception
from ..device.contract import DONE, FAILED, ExecutionPolicy
from ..dispatch.submission import BLOCKING
from ..entry.copying import copy_views, may_take_long
from ..interop.casting import EXACT, runs_between
from ..interop.destinations import note_written
from ..interop.operand import Described, part_of_items
from ..interop.views import read_view
from ..native import Object, builtin, compiled, local
from ..native.cpython import release_gil, restore_gil
from ..transfer.views import View, view_bytes
from .many import copy_together


@compiled
def copy_views_for_python(
    dst: View, src: View, policy: ExecutionPolicy, is_fill: bool, conversion: int = 0
) -> int:
    """`copy_views`, for an adapter, which holds the GIL. Returns DONE or FAILED."""
    thread = release_gil(may_take_long(dst, src, view_bytes(dst), policy))
    copied = copy_views(dst, src, policy, is_fill, conversion)
    restore_gil(thread)
    return DONE if copied else FAILED


@builtin
def _copy_described(dst: Object, src: Object, policy: ExecutionPolicy, is_fill: bool, conversion: int) -> int:
    dst_view, src_view = local(View), local(View)
    read_view(dst_view, dst)
    read_view(src_view, src)
    return copy_views_for_python(dst_view, src_view, policy, is_fill, conversion)


def copy_bytes(
    operation: str,
    dst: Described,
    src: Described,
    policy: ExecutionPolicy = BLOCKING,
    is_fill: bool = False,
    conversion: int = 0,
) -> None:
    """Copy whole items, whatever their types."""
    if _copy_described(dst, src, policy, is_fill, conversion) == FAILED:
        raise last_exception(operation)
    note_written(dst)


def copy_items(
    operation: str,
    dst: Described,
    src: Described,
    policy: ExecutionPolicy = BLOCKING,
    is_fill: bool = False,
    casting: str = EXACT,
) -> None:
    """Convert the items as far as `casting` allows, and leave the gaps in records alone."""
    dtype = dst.dtype
    # The rest would give the same answer, but add a third to the time of a small fill.
    if dtype is src.dtype and casting is EXACT and not dtype.hasobject and dtype.names is None:
        copy_bytes(operation, dst, src, policy, is_fill)
        return
    (offset, dst_size, src_size, conversion), *other_runs = runs_between(operation, dtype, src.dtype, casting)
    if other_runs:
        copy_together(operation.encode(), (dst,), (src,), policy, casting, is_lone=True)
    else:
        dst, src = part_of_items(dst, offset, dst_size), part_of_items(src, offset, src_size)
        copy_bytes(operation, dst, src, policy, is_fill, conversion)
