"""Visiting a Block's rows, planes or pages in turn."""

from typing import Annotated

from ..native import Struct, copy_struct, helper
from .blocks import Block, is_paged, position_of, regular_rank
from .layouts import DST, SRC, Axis, Layout, PerAxis


class Walk(Struct):
    """An odometer over a Block's outer axes. `dst` and `src` are the addresses where it stands."""

    dst: int
    src: int
    first_axis: int
    positions: Annotated[list[int], 2]  # of the present page, by DST and SRC
    step: PerAxis


@helper
def start_walk(walk: Walk, block: Block, inner_axes: int) -> None:
    """The caller handles the first `inner_axes` at each stop; a paged axis and those after it are walked."""
    walk.dst, walk.src = block.dst.address, block.src.address
    if is_paged(block):
        pages = block.layout.axes[block.layout.paged_axis]
        walk.positions[DST], walk.positions[SRC] = position_of(block, DST, 0), position_of(block, SRC, 0)
        walk.dst += walk.positions[DST] * pages.dst_stride
        walk.src += walk.positions[SRC] * pages.src_stride
    walk.first_axis = min(inner_axes, regular_rank(block))
    for number in range(walk.first_axis, block.layout.rank):
        walk.step[number] = 0


@helper
def read_axis(loop: Axis, layout: Layout, walk: Walk, number: int) -> None:
    """For the caller's own loops. An axis that is missing, or is the walk's, becomes a loop of one step."""
    loop.extent, loop.dst_stride, loop.src_stride = 1, 0, 0
    if number < walk.first_axis:
        copy_struct(loop, layout.axes[number])


@helper
def advance(walk: Walk, block: Block) -> bool:
    """Move to the next stop, or return False after the last."""
    for number in range(walk.first_axis, block.layout.rank):
        axis, old = block.layout.axes[number], walk.step[number]
        new = walk.step[number] = old + 1 if old + 1 < axis.extent else 0
        dst_steps = src_steps = new - old
        if number == regular_rank(block):
            dst_steps = position_of(block, DST, new) - walk.positions[DST]
            src_steps = position_of(block, SRC, new) - walk.positions[SRC]
            walk.positions[DST] += dst_steps
            walk.positions[SRC] += src_steps
        walk.dst += dst_steps * axis.dst_stride
        walk.src += src_steps * axis.src_stride
        if new:
            return True
    return False
