"""SYCL's 2-D operations: `height` rows of `width` elements, a pitch apart."""

from errno import EINVAL

from ..core.errors import fail
from ..device.contract import ExecutionPolicy
from ..device.ownership import find_owner
from ..dispatch.submission import execute_block
from ..native import Struct, Text, Word, compiled, helper, local
from ..transfer.blocks import Side
from ..transfer.builder import BlockBuilder, add_axis, begin, normalise, place
from ..transfer.layouts import DST, overflows, row_bytes
from ..transfer.views import View, build_from_view


class Rectangle(Struct):
    element_bytes: int  # the other sizes count elements
    width: int
    height: int
    dst_pitch: int
    src_pitch: int
    is_fill: bool  # the source is one element, and has no pitch


class _Rows(Struct):
    """One side's, in bytes."""

    width: int
    height: int
    pitch: int


@helper
def _require_within(view: View, rows: _Rows, name: Text) -> bool:
    """An array stands for its first byte's address. The rows must stay inside it, and out of its gaps."""
    whole = local(BlockBuilder)
    if not build_from_view(whole, view):
        return fail(EINVAL, "%s is empty", name)
    runs_forward, outer = whole.block.dst.address == view.address, whole.layout.axes[1]
    run, last_start = row_bytes(whole.layout), (rows.height - 1) * rows.pitch
    if whole.layout.rank == 1 and runs_forward:
        template = "the rows end at byte %ld of %s, which has only %ld"
        return last_start + rows.width <= run or fail(EINVAL, template, last_start + rows.width, name, run)
    is_window = whole.layout.rank == 2 and runs_forward and outer.dst_stride > 0 and rows.width <= run
    if (
        is_window
        and (rows.height == 1 or rows.pitch % outer.dst_stride == 0)
        and last_start // outer.dst_stride < outer.extent
    ):
        return True
    template = "%s is not contiguous, and the rows do not lie within it; pass the whole array, or use `copy`"
    return fail(EINVAL, template, name)


@compiled
def _place_rows(side: Side, view: View, rows: _Rows, device: int, name: Text) -> bool:
    if not view.is_bare:
        place(side, view.device, view.address)
        return _require_within(view, rows, name)
    owner = local(Word)
    if not find_owner(owner, view.address, device, name):
        return False
    place(side, owner.value, view.address, True)
    return True


@helper
def _measure(rows: _Rows, rectangle: Rectangle, pitch: int, name: Text) -> bool:
    element, width, height = rectangle.element_bytes, rectangle.width, rectangle.height
    if width > pitch:
        return fail(EINVAL, "the width, %ld, is greater than the pitch of %s, %ld", width, name, pitch)
    if overflows(pitch, element) or overflows(height, pitch * element):
        return fail(EINVAL, "%ld rows at a pitch of %ld are too large for any memory", height, pitch)
    rows.width, rows.height, rows.pitch = element * width, height, element * pitch
    return True


@compiled
def copy_rectangle(dst: View, src: View, rectangle: Rectangle, device: int, policy: ExecutionPolicy) -> bool:
    """A bare address may be on `device` or on the host."""
    element, width, height = rectangle.element_bytes, rectangle.width, rectangle.height
    if width < 0 or height < 0:
        return fail(EINVAL, "the width is %ld and the height %ld; neither may be negative", width, height)
    builder, dst_rows, src_rows = local(BlockBuilder), local(_Rows), local(_Rows)
    src_rows.width, src_rows.height, src_rows.pitch = element, 1, 0
    if not _measure(dst_rows, rectangle, rectangle.dst_pitch, "dst"):
        return False
    if not (rectangle.is_fill or _measure(src_rows, rectangle, rectangle.src_pitch, "src")):
        return False
    if dst_rows.width == 0 or height == 0:
        return True
    if not dst.is_writable:
        return fail(EINVAL, "dst is read-only")
    begin(builder, element)
    add_axis(builder, width, element, 0 if rectangle.is_fill else element)
    add_axis(builder, height, dst_rows.pitch, src_rows.pitch)
    if not _place_rows(builder.block.dst, dst, dst_rows, device, "dst"):
        return False
    if not _place_rows(builder.block.src, src, src_rows, device, "src"):
        return False
    builder.block.src.region.is_value = rectangle.is_fill
    normalise(builder, DST)
    return execute_block(builder, dst.stream, src.stream, policy)
