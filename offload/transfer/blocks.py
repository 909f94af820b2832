"""The one description of a copy: a Block, which is a Layout at two addresses.

A Block is eight words, and points to the rest. Blocks of one shape can share their Layout, and blocks in one
allocation their Region. The executor, the plugins and the mover only read Blocks; `builder` makes them.

In a *paged* Block, one axis visits the positions that a side lists, rather than 0, 1, 2, ...
"""

from typing import Annotated

from ..native import Pointer, Struct, Text, helper, inline, words
from .layouts import DST, Layout, are_equal, item_size, row_bytes, stride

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
    pair: int  # while a batch is being collected, the number of the caller's pair of arrays

    # The dispatcher fills in the rest.
    accessor: int  # the device whose plugin will touch the bytes; for the host side of an upload, the GPU
    ordinal: int  # the plugin's own number for `device`
    space: int  # two regions can share bytes only if this is equal
    kind: int  # what the accessor's plugin found it to be, such as pinned memory
    continues: bool  # its plugin found it in the same allocation as the Region that was validated before it
    allocation: Span  # a plugin that finds it in a device allocation may note that here


class Listing(Struct):
    """What is known of one side's positions without reading them."""

    lowest: int
    highest: int
    bits: int  # the bitwise or of them all, which shows their alignment


class Paging(Struct):
    """It is shared by the paged Blocks that have the same lists, and by their chunks."""

    listings: Annotated[list[Listing], 2]  # by DST and SRC
    # The positions count bytes, so the paged axis's strides say nothing of how far apart the pages are.
    are_offsets: bool
    are_disjoint: bool  # no position is in both lists
    # There are no lists yet, since an index is on a device. This Paging then begins a `Selection`, and
    # `Side.pages` counts its entries from FIRST_UNREAD on, as if they were listed there.
    is_unread: bool


FIRST_UNREAD = 8


class Side(Struct):
    # That of the first row, with every offset folded in. This is the bias correction: a caller's base
    # pointer may lie outside its allocation, and is never kept or passed on.
    address: int
    pages: int  # the address of the paged axis's positions, or 0
    region: Pointer[Region]


class Block(Struct):
    layout: Pointer[Layout]
    dst: Side
    src: Side
    paging: Pointer[Paging]  # only if it is paged


@inline
def side_of(block: Block, side: int) -> Side:
    return block.dst if side == DST else block.src


@inline
def is_ordinary(region: Region) -> bool:
    return region.device == HOST and region.kind == ORDINARY


@inline
def converts(block: Block) -> bool:
    return block.layout.conversion != 0


@inline
def is_paged(block: Block) -> bool:
    return block.dst.pages | block.src.pages != 0


@inline
def regular_rank(block: Block) -> int:
    """How many axes come before the paged one; all, if there is none."""
    return block.layout.paged_axis if is_paged(block) else block.layout.rank


@inline
def is_unread(block: Block) -> bool:
    return is_paged(block) and block.paging.is_unread != 0


@inline
def first_row(block: Block) -> int:
    """The entry of the indices at which a chunk of an unread Block starts."""
    return ((block.dst.pages or block.src.pages) - FIRST_UNREAD) // 8


@inline
def page_count(block: Block) -> int:
    return block.layout.axes[block.layout.paged_axis].extent if is_paged(block) else 1


@inline
def is_listed(block: Block, side: int, number: int) -> bool:
    """Whether that side has a list for this axis."""
    return side_of(block, side).pages != 0 and number == block.layout.paged_axis


@inline
def position_of(block: Block, side: int, page: int) -> int:
    """A list may be the caller's own array. If a thread changes that, it still leads to checked memory."""
    listed = side_of(block, side).pages
    if not listed:
        return page
    listing = block.paging.listings[side]
    return min(max(words(listed)[page], listing.lowest), listing.highest)


@inline
def lowest_step(block: Block, side: int, number: int) -> int:
    return block.paging.listings[side].lowest if is_listed(block, side, number) else 0


@inline
def highest_step(block: Block, side: int, number: int) -> int:
    if is_listed(block, side, number):
        return block.paging.listings[side].highest
    return block.layout.axes[number].extent - 1


@helper
def are_alike(one: Block, other: Block, alignment: int) -> bool:
    """Whether two Blocks of a batch differ only by multiples of `alignment` in their addresses.

    Then what was decided for the one holds for the other, as for the layers of a model.
    """
    for side in range(2):
        here, there = side_of(one, side), side_of(other, side)
        if (
            here.pages != there.pages
            or (here.address ^ there.address) & alignment - 1
            or here.region.kind != there.region.kind
            or here.region.ordinal != there.region.ordinal
        ):
            return False
    return are_equal(one.layout, other.layout)


@helper
def has_one_source_row(block: Block) -> bool:
    """Whether the source is a single row in host memory, which is copied as it is."""
    for number in range(1, block.layout.rank):
        if block.layout.axes[number].src_stride != 0:
            return False
    return block.src.region.device == HOST and not is_paged(block) and not converts(block)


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
def find_span(span: Span, block: Block, side: int) -> None:
    """The bytes that one side touches."""
    first = last = side_of(block, side).address
    for number in range(block.layout.rank):
        step = stride(block.layout.axes[number], side)
        one, other = lowest_step(block, side, number) * step, highest_step(block, side, number) * step
        first, last = first + min(one, other), last + max(one, other)
    span.first, span.last = first, last + item_size(block.layout, side) - 1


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
