"""The one description of a copy: a Block, which is a Layout at two addresses.

A Block is seven words, and points to the rest. Blocks of one shape can share their Layout, and blocks in one
allocation their Region. The executor, the plugins and the mover only read Blocks; `builder` makes them.

In a *paged* Block, the last axis visits the positions that a side lists, rather than 0, 1, 2, ...
"""

from ..native import Pointer, Struct, Text, copy_struct, helper, inline
from .layouts import DST, Layout, row_bytes, stride

HOST = -1

# Rows this wide use whole cache lines and bus packets, in whatever order they are visited.
WIDE_ROW = 256

# A plugin that has no fill of its own gets a pattern repeated into rows of about this many bytes.
PATTERN_RUN = 16 << 10

ORDINARY = 0  # the `Region.kind` of memory that no plugin treats specially
IN_GPU_REACH = -1  # that of pinned or managed memory, where the accessor's plugin does not say what it is


class Span(Struct):
    """The lowest and the highest address of some bytes."""

    first: int
    last: int


class Region(Struct):
    """Memory that blocks lie in. It is what gets validated, however many blocks share it."""

    device: int  # OpenMP's device number
    span: Span
    is_bare: bool  # it was given as an address, so nothing but the caller vouches for `device`
    is_value: bool  # it is what a fill repeats, and may be read at any time from the call on
    is_written: bool
    name: Text  # what an error calls it

    # The dispatcher fills in the rest.
    accessor: int  # the device whose plugin will touch the bytes; for the host side of an upload, the GPU
    ordinal: int  # the plugin's own number for `device`
    space: int  # two regions can share bytes only if this is equal
    kind: int  # what the accessor's plugin found it to be, such as pinned memory


class Side(Struct):
    # That of the first row, with every offset folded in. This is the bias correction: a caller's base
    # pointer may lie outside its allocation, and is never kept or passed on.
    address: int
    pages: int  # the address of the last axis's positions, or 0
    region: Pointer[Region]


class Block(Struct):
    layout: Pointer[Layout]
    dst: Side
    src: Side


@inline
def side_of(block: Block, side: int) -> Side:
    return block.dst if side == DST else block.src


@inline
def is_paged(block: Block) -> bool:
    return block.dst.pages | block.src.pages != 0


@inline
def regular_rank(block: Block) -> int:
    """How many axes have evenly spaced positions."""
    return block.layout.rank - is_paged(block)


@helper
def has_one_source_row(block: Block) -> bool:
    """Whether the source is a single row in host memory."""
    for number in range(1, block.layout.rank):
        if block.layout.axes[number].src_stride != 0:
            return False
    return block.src.region.device == HOST and not is_paged(block)


@helper
def repeats_pattern(block: Block) -> bool:
    """Whether a normalised Block lays one row of the host's side by side, as most fills do."""
    layout = block.layout
    return layout.rank > 1 and layout.axes[1].dst_stride == row_bytes(layout) and has_one_source_row(block)


@helper
def fills_device_with_narrow_rows(block: Block) -> bool:
    """Whether the pattern should be repeated into wide rows, before a plugin copies them one by one."""
    is_narrow = row_bytes(block.layout) <= PATTERN_RUN // 16
    return is_narrow and block.dst.region.device != HOST and repeats_pattern(block)


@helper
def find_span_of_axes(span: Span, block: Block, side: int, rank: int) -> None:
    """The bytes of one side that its first `rank` axes reach."""
    span.first = span.last = side_of(block, side).address
    for number in range(rank):
        axis = block.layout.axes[number]
        reach = (axis.extent - 1) * stride(axis, side)
        span.first += min(reach, 0)
        span.last += max(reach, 0)


@helper
def find_span(span: Span, block: Block, side: int) -> None:
    """The bytes that one side touches. Listed pages may be anywhere in their Region."""
    if side_of(block, side).pages:
        copy_struct(span, side_of(block, side).region.span)
    else:
        find_span_of_axes(span, block, side, block.layout.rank)


@helper
def cross_axis(block: Block, follower: int) -> int:
    """If the copy transposes, the axis along which `follower`, the side that does not lead, moves least.

    Otherwise 0.
    """
    axes, nearest = block.layout.axes, 1
    if row_bytes(block.layout) < WIDE_ROW:
        for number in range(2, regular_rank(block)):
            if 0 < abs(stride(axes[number], follower)) < abs(stride(axes[nearest], follower)):
                nearest = number
    return nearest if nearest > 1 else 0
