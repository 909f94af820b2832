"""A View, which is any library's array as plain words, and the Block for assigning one View to another."""

from errno import EINVAL
from typing import Annotated

from ..core.errors import fail
from ..native import Struct, compiled, helper, inline
from .blocks import HOST, Span
from .builder import BlockBuilder, add_axis, begin, normalise, place, set_conversion
from .layouts import DST, MAX_RANK, row_length
from .overlap import may_write_twice


class View(Struct):
    address: int  # of the first item
    rank: int
    itemsize: int
    device: int
    stream: int  # with work that a copy must follow; 0 is the device's default
    is_writable: bool
    is_bare: bool  # only an address, for the operations that take one; it has no device, shape or item size
    shape: Annotated[list[int], MAX_RANK]
    strides: Annotated[list[int], MAX_RANK]  # in bytes


@helper
def view_bytes(view: View) -> int:
    nbytes = view.itemsize
    for axis in range(view.rank):
        nbytes *= view.shape[axis]
    return nbytes


@helper
def copy_view(copied: View, view: View) -> None:
    """`copy_struct`, without the unused axes."""
    copied.address, copied.rank, copied.itemsize = view.address, view.rank, view.itemsize
    copied.device, copied.stream = view.device, view.stream
    copied.is_writable, copied.is_bare = view.is_writable, view.is_bare
    for axis in range(view.rank):
        copied.shape[axis], copied.strides[axis] = view.shape[axis], view.strides[axis]


@helper
def have_same_form(one: View, other: View) -> bool:
    """Whether they differ at most in their addresses and streams."""
    if one.rank != other.rank or one.itemsize != other.itemsize:
        return False
    if one.device != other.device or one.is_writable != other.is_writable:
        return False
    for axis in range(one.rank):
        if one.shape[axis] != other.shape[axis] or one.strides[axis] != other.strides[axis]:
            return False
    return True


@helper
def find_view_span(span: Span, view: View) -> None:
    """An empty view's ends just before it starts."""
    span.first, span.last = view.address, view.address + view.itemsize - 1
    for axis in range(view.rank):
        if view.shape[axis] == 0:
            span.first, span.last = view.address, view.address - 1
            return
        reach = (view.shape[axis] - 1) * view.strides[axis]
        span.first, span.last = span.first + min(reach, 0), span.last + max(reach, 0)


@compiled
def build_from_view(builder: BlockBuilder, view: View) -> bool:
    """Build a normalised Block that has the view on both sides. False means that it is empty."""
    begin(builder, view.itemsize)
    place(builder.block.dst, view.device, view.address)
    place(builder.block.src, view.device, view.address)
    if view_bytes(view) == 0:
        return False
    for axis in range(view.rank):
        add_axis(builder, view.shape[axis], view.strides[axis], view.strides[axis])
    normalise(builder, DST)
    return True


@inline
def is_empty(builder: BlockBuilder) -> bool:
    return row_length(builder.layout) == 0


@compiled
def pair_views(builder: BlockBuilder, dst: View, src: View, conversion: int = 0) -> bool:
    """Build the normalised Block for `dst[...] = src`, or fail. If it `is_empty`, it must not be used.

    `conversion` is the address of one; or 0, for items of one size whose bytes are copied.
    """
    if not dst.is_writable:
        return fail(EINVAL, "dst is read-only")
    begin(builder, dst.itemsize)
    if conversion:
        set_conversion(builder, conversion)
    place(builder.block.dst, dst.device, dst.address)
    place(builder.block.src, src.device, src.address)
    for from_end in range(1, max(dst.rank, src.rank) + 1):
        length = dst.shape[dst.rank - from_end] if from_end <= dst.rank else 1
        src_length = src.shape[src.rank - from_end] if from_end <= src.rank else 1
        if src_length not in (1, length):
            template = (
                "cannot broadcast src to the shape of dst: axis -%ld has length %ld in src and %ld in dst"
            )
            return fail(EINVAL, template, from_end, src_length, length)
        if length == 0:
            builder.layout.axes[0].extent = 0
        elif length > 1:
            src_stride = src.strides[src.rank - from_end] if src_length > 1 else 0
            add_axis(builder, length, dst.strides[dst.rank - from_end], src_stride)
    if is_empty(builder):
        return True
    if (dst.address == 0 and dst.device == HOST) or (src.address == 0 and src.device == HOST):
        return fail(EINVAL, "an array that is not empty has a null address")
    normalise(builder, DST)
    if may_write_twice(builder.block):
        return fail(EINVAL, "dst overlaps itself, as a broadcast or sliding-window view does")
    return True
