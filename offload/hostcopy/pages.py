"""The host's innermost loops for small pages, in which the list of positions is what changes fastest."""

from ..native import (
    Struct,
    address_of,
    compiled,
    helper,
    inline,
    local,
    long_list,
    move_bytes,
    prefetch,
    prefetch_to_write,
    static,
    words,
)
from ..transfer.blocks import Block, side_of
from ..transfer.builder import BlockBuilder, swap_axes
from ..transfer.layouts import DST, SRC, Axis, row_bytes, stride
from ..transfer.walk import Walk, advance, read_axis, start_walk
from .rows import move_ends
from .tuning import HOST_TUNING

_PAGES_IN_A_TILE = 256  # their cache lines stay at hand while each of their few rows takes its turn


class _PageLoops(Struct):
    try_copy: int  # the function's address, so that a program without pages need not load it


PAGE_LOOPS = static(_PageLoops)


class _Side(Struct):
    address: int  # of position 0
    stride: int
    positions: int  # or 0
    lowest: int
    highest: int


class _Pages(Struct):
    dst: _Side
    src: _Side
    outer: Axis  # the next after the pages'
    width: int
    count: int
    ahead: int  # how many pages ahead to prefetch; or 0


@inline
def _locate(address: int, step: int, positions: int, lowest: int, highest: int, page: int) -> int:
    """`position_of`, on a _Side's fields, which then stay in registers."""
    return address + step * (min(max(words(positions)[page], lowest), highest) if positions else page)


@inline
def _move_row(dst: int, src: int, width: int, unit: int) -> None:
    """`unit` is a constant: the width; or its negative, for any width up to twice that; or else 0."""
    if unit > 0:
        move_bytes(dst, src, unit)
    elif unit < 0:
        move_ends(dst, src, width, -unit)
    else:
        for offset in range(0, width - 64, 64):
            move_bytes(dst + offset, src + offset, 64)
        move_bytes(dst + width - 64, src + width - 64, 64)


@inline
def _copy_items(dst: int, src: int, listed: _Side, first: int, end: int, unit: int, gathers: bool) -> None:
    """For cached items that are adjacent on one side, where every instruction counts."""
    positions, step, lowest, highest = (
        long_list(listed.positions),
        listed.stride,
        listed.lowest,
        listed.highest,
    )
    for page in range(first, end):
        position = positions[page]
        if not lowest <= position <= highest:  # see `position_of`
            return
        if gathers:
            move_bytes(dst + page * unit, src + position * step, unit)
        else:
            move_bytes(dst + position * step, src + page * unit, unit)


@inline
def _copy_any_rows(dst: int, src: int, pages: _Pages, first: int, end: int, unit: int) -> None:
    dst_step, dst_list, dst_low, dst_high = (
        pages.dst.stride,
        pages.dst.positions,
        pages.dst.lowest,
        pages.dst.highest,
    )
    src_step, src_list, src_low, src_high = (
        pages.src.stride,
        pages.src.positions,
        pages.src.lowest,
        pages.src.highest,
    )
    width, ahead, last = pages.width, pages.ahead, pages.count - 1
    for page in range(first, end):
        if ahead:
            later = min(page + ahead, last)
            prefetch_to_write(_locate(dst, dst_step, dst_list, dst_low, dst_high, later))
            prefetch(_locate(src, src_step, src_list, src_low, src_high, later))
        to = _locate(dst, dst_step, dst_list, dst_low, dst_high, page)
        _move_row(to, _locate(src, src_step, src_list, src_low, src_high, page), width, unit)


@inline
def _copy_rows(pages: _Pages, first: int, end: int, unit: int) -> None:
    dst, src, outer = pages.dst.address, pages.src.address, pages.outer
    are_items = unit > 0 and pages.ahead == 0
    gathers = are_items and pages.dst.positions == 0 and pages.dst.stride == unit
    scatters = are_items and pages.src.positions == 0 and pages.src.stride == unit
    for _ in range(outer.extent):
        if gathers:
            _copy_items(dst, src, pages.src, first, end, unit, True)
        elif scatters:
            _copy_items(dst, src, pages.dst, first, end, unit, False)
        else:
            _copy_any_rows(dst, src, pages, first, end, unit)
        dst, src = dst + outer.dst_stride, src + outer.src_stride


@compiled
def _copy_listed_rows(pages: _Pages, first: int, end: int) -> None:
    width = pages.width
    if width == 4:
        _copy_rows(pages, first, end, 4)
    elif width == 8:
        _copy_rows(pages, first, end, 8)
    elif width == 16:
        _copy_rows(pages, first, end, 16)
    elif width == 2:
        _copy_rows(pages, first, end, 2)
    elif width == 1:
        _copy_rows(pages, first, end, 1)
    elif width < 4:
        _copy_rows(pages, first, end, -2)
    elif width < 8:
        _copy_rows(pages, first, end, -4)
    elif width < 16:
        _copy_rows(pages, first, end, -8)
    elif width <= 32:
        _copy_rows(pages, first, end, -16)
    elif width <= 64:
        _copy_rows(pages, first, end, -32)
    else:
        _copy_rows(pages, first, end, 0)


@helper
def _take_side(pages: _Pages, taken: _Side, block: Block, side: int) -> None:
    listing = block.paging.listings[side]
    taken.stride, taken.positions = stride(block.layout.axes[1], side), side_of(block, side).pages
    taken.lowest, taken.highest = listing.lowest, listing.highest
    if taken.positions and (listing.highest - listing.lowest) * abs(taken.stride) > HOST_TUNING.cached_span:
        pages.ahead = HOST_TUNING.prefetch_pages


@compiled
def _try_copy(chunk: BlockBuilder) -> bool:
    """Copy a paged chunk, if each page is one short row or a few. It reorders the chunk's axes."""
    block, layout, pages, walk = chunk.block, chunk.layout, local(_Pages), local(Walk)
    pages.width, pages.count, pages.ahead = row_bytes(layout), layout.axes[layout.paged_axis].extent, 0
    rows = layout.axes[1].extent if layout.paged_axis == 2 else 1
    is_short = pages.width < (HOST_TUNING.libc_width if rows == 1 else HOST_TUNING.short_width + 1)
    if layout.paged_axis > 2 or rows > min(HOST_TUNING.rows_in_a_small_page, pages.count) or not is_short:
        return False
    swap_axes(chunk, 1, layout.paged_axis)
    _take_side(pages, pages.dst, block, DST)
    _take_side(pages, pages.src, block, SRC)
    block.dst.pages = block.src.pages = 0  # the walk takes only the other axes
    tile = _PAGES_IN_A_TILE if rows > 1 else pages.count
    for first in range(0, pages.count, tile):
        start_walk(walk, block, 3)
        read_axis(pages.outer, layout, walk, 2)
        while True:
            pages.dst.address, pages.src.address = walk.dst, walk.src
            _copy_listed_rows(pages, first, min(first + tile, pages.count))
            if not advance(walk, block):
                break
    return True


@helper
def load_page_loops() -> None:
    """Whoever makes paged Blocks calls it."""
    PAGE_LOOPS.try_copy = address_of(_try_copy)
