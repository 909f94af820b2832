"""Making a Block, and its normal form.

Everything that changes geometry takes a BlockBuilder. That has room for one Block and all that it points to,
and lives on the stack, so a single copy allocates nothing. Code that wants to reshape a Block that it was
given, such as a chunk of it or its axes in another order, first copies it into a builder of its own.
"""

from typing import Annotated

from ..native import Struct, compiled, copy_struct, helper, inline
from .blocks import WIDE_ROW, Block, Paging, Region, Side, is_paged, regular_rank
from .layouts import DST, SRC, Axis, Layout, conversion_of, row_bytes, stride


class BlockBuilder(Struct):
    block: Block
    regions: Annotated[list[Region], 2]  # by DST and SRC
    layout: Layout


@inline
def write_axis(axis: Axis, extent: int, dst_stride: int, src_stride: int) -> None:
    axis.extent, axis.dst_stride, axis.src_stride = extent, dst_stride, src_stride


@inline
def set_axis(builder: BlockBuilder, number: int, extent: int, dst_stride: int, src_stride: int) -> None:
    write_axis(builder.layout.axes[number], extent, dst_stride, src_stride)


@inline
def add_axis(builder: BlockBuilder, extent: int, dst_stride: int, src_stride: int) -> None:
    set_axis(builder, builder.layout.rank, extent, dst_stride, src_stride)
    builder.layout.rank += 1


@helper
def swap_axes(builder: BlockBuilder, one: int, other: int) -> None:
    axes = builder.layout.axes
    extent, dst_stride, src_stride = axes[one].extent, axes[one].dst_stride, axes[one].src_stride
    copy_struct(axes[one], axes[other])
    set_axis(builder, other, extent, dst_stride, src_stride)


@helper
def begin(builder: BlockBuilder, nbytes: int) -> None:
    """Start a Block as one row, such as a single item. The caller adds axes, and places both sides."""
    builder.block.layout, builder.layout.rank, builder.layout.paged_axis = builder.layout, 0, 0
    builder.block.dst.region, builder.block.src.region = builder.regions[DST], builder.regions[SRC]
    builder.layout.conversion = 0
    add_axis(builder, nbytes, 1, 1)


@helper
def set_conversion(builder: BlockBuilder, address: int) -> None:
    """Make a row of the destination's bytes one of converted items."""
    builder.layout.conversion = address
    conversion = conversion_of(builder.layout)
    set_axis(
        builder, 0, row_bytes(builder.layout) // conversion.dst_size, conversion.dst_size, conversion.src_size
    )


@helper
def drop_conversion(builder: BlockBuilder, side: int) -> None:
    """Make it copy the items of that side's type as bytes."""
    set_axis(builder, 0, row_bytes(builder.layout, side), 1, 1)
    builder.layout.conversion = 0


@helper
def place(side: Side, device: int, address: int, is_bare: bool = False) -> None:
    """Say where a side of a Block from `begin` lies."""
    side.address, side.pages = address, 0
    side.region.device, side.region.is_bare, side.region.is_value = device, is_bare, False


@inline
def place_in(side: Side, region: Region, address: int) -> None:
    """Put a side in memory that has a Region already."""
    side.address, side.pages, side.region = address, 0, region


@helper
def list_pages(builder: BlockBuilder, paging: Paging, dst_positions: int, src_positions: int) -> None:
    """Make the last axis visit the positions at these addresses. A side with 0 takes them in order."""
    builder.block.paging, builder.layout.paged_axis = paging, builder.layout.rank - 1
    builder.block.dst.pages, builder.block.src.pages = dst_positions, src_positions


@helper
def put_pages_last(builder: BlockBuilder) -> None:
    for number in range(regular_rank(builder.block), builder.layout.rank - 1):
        swap_axes(builder, number, number + 1)
    builder.layout.paged_axis = builder.layout.rank - 1 if is_paged(builder.block) else 0


@helper
def begin_from(builder: BlockBuilder, block: Block) -> None:
    """Start as a copy of `block`, with a Layout of its own but the same Regions."""
    copy_struct(builder.block, block)
    builder.block.layout, builder.layout.rank = builder.layout, block.layout.rank
    builder.layout.paged_axis, builder.layout.conversion = block.layout.paged_axis, block.layout.conversion
    for number in range(block.layout.rank):
        copy_struct(builder.layout.axes[number], block.layout.axes[number])


@inline
def _continues(outer: Axis, inner: Axis) -> bool:
    """Whether each step along `outer` starts where a whole run of `inner` ended, on both sides."""
    return (
        outer.dst_stride == inner.extent * inner.dst_stride
        and outer.src_stride == inner.extent * inner.src_stride
    )


@helper
def _sort_pages_in(builder: BlockBuilder, lead: int) -> None:
    """Narrow rows need it. Visited page by page, `a[:, index]` would use one item of each cache line."""
    layout = builder.layout
    number = layout.rank - 1
    if row_bytes(layout) < WIDE_ROW and not builder.block.paging.are_offsets:
        while number > 1 and stride(layout.axes[number - 1], lead) > abs(stride(layout.axes[number], lead)):
            swap_axes(builder, number - 1, number)
            number -= 1
    layout.paged_axis = number


@compiled
def normalise(builder: BlockBuilder, lead: int) -> None:
    """Describe the same bytes with as few axes as possible, ordered so that `lead` moves forward in memory.

    Axes of length 1 are dropped, those that run backwards on the leading side are flipped, and the rest are
    sorted by that side's stride and merged where they are adjacent. The row stays first, and a paged
    axis is never flipped or merged. The block must not be empty. Plugins get blocks that DST leads.
    """
    block, axes = builder.block, builder.layout.axes
    put_pages_last(builder)
    regular = regular_rank(block)

    kept = 1
    for number in range(1, regular):
        axis = axes[number]
        if axis.extent == 1:
            continue
        if stride(axis, lead) < 0:
            block.dst.address += (axis.extent - 1) * axis.dst_stride
            block.src.address += (axis.extent - 1) * axis.src_stride
            axis.dst_stride, axis.src_stride = -axis.dst_stride, -axis.src_stride
        copy_struct(axes[kept], axis)
        position = kept
        while position > 1 and stride(axes[position - 1], lead) > stride(axes[position], lead):
            swap_axes(builder, position - 1, position)
            position -= 1
        kept += 1

    rank = 1
    for number in range(1, kept):
        if _continues(axes[number], axes[rank - 1]):
            axes[rank - 1].extent *= axes[number].extent
        else:
            copy_struct(axes[rank], axes[number])
            rank += 1
    builder.layout.rank = rank + is_paged(block)
    if is_paged(block):
        copy_struct(axes[rank], axes[regular])
        _sort_pages_in(builder, lead)
