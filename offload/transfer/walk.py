"""Visiting a Block's rows, planes or pages in turn."""

from ..native import Struct, helper, words
from .blocks import Block, Side, regular_rank
from .layouts import PerAxis


class Walk(Struct):
    """An odometer over a Block's outer axes. `dst` and `src` are the addresses where it stands."""

    dst: int
    src: int
    first_axis: int
    step: PerAxis


@helper
def _position(side: Side, is_last_axis: bool, step: int) -> int:
    return words(side.pages)[step] if side.pages and is_last_axis else step


@helper
def start_walk(walk: Walk, block: Block, inner_axes: int) -> None:
    """The caller handles the first `inner_axes` at each stop; a paged axis is always walked."""
    last = block.layout.axes[block.layout.rank - 1]
    walk.dst = block.dst.address + _position(block.dst, True, 0) * last.dst_stride
    walk.src = block.src.address + _position(block.src, True, 0) * last.src_stride
    walk.first_axis = min(inner_axes, regular_rank(block))
    for number in range(walk.first_axis, block.layout.rank):
        walk.step[number] = 0


@helper
def advance(walk: Walk, block: Block) -> bool:
    """Move to the next stop, or return False after the last."""
    dst, src, rank = block.dst, block.src, block.layout.rank
    for number in range(walk.first_axis, rank):
        axis, is_last, old = block.layout.axes[number], number == rank - 1, walk.step[number]
        new = walk.step[number] = old + 1 if old + 1 < axis.extent else 0
        walk.dst += (_position(dst, is_last, new) - _position(dst, is_last, old)) * axis.dst_stride
        walk.src += (_position(src, is_last, new) - _position(src, is_last, old)) * axis.src_stride
        if new:
            return True
    return False
