"""Turning a run of like Blocks into one, so that whoever copies them pays once rather than for each.

Evenly spaced Blocks, such as an array's rows or columns, gain an axis. Other small ones become pages.
"""

from ..native import address_of, at, compiled, helper, size_of, words
from .batches import Batch, add_annex
from .blocks import HOST, Block, Paging, cross_axis, is_paged, side_of
from .builder import BlockBuilder, add_axis, begin_from, list_pages, normalise
from .layouts import DST, SRC, byte_count
from .overlap import may_write_twice
from .selections import spacing_of, survey, unlist_if_even
from .sorting import Key

FEWEST_IN_A_RUN = 8
# A larger Block repays its own set-up, which for a device is a call of its driver.
_LARGEST_PAGE, _LARGEST_DEVICE_PAGE = 16 << 10, 128 << 10


@helper
def may_coalesce(one: Block, other: Block) -> bool:
    """For Blocks of one batch, which must also lie in the same Regions."""
    return address_of(one.layout) == address_of(other.layout) and not is_paged(one)


@helper
def _step(blocks: Block, run: Key, place: int, side: int) -> int:
    return (
        side_of(blocks[run[place].number], side).address
        - side_of(blocks[run[place - 1].number], side).address
    )


@compiled
def stack_blocks(stacked: BlockBuilder, blocks: Block, run: Key, count: int) -> bool:
    """Make one Block with a further axis, if those that `run` numbers are evenly spaced and apart."""
    dst_step, src_step = _step(blocks, run, 1, DST), _step(blocks, run, 1, SRC)
    for place in range(2, count):
        if _step(blocks, run, place, DST) != dst_step or _step(blocks, run, place, SRC) != src_step:
            return False
    begin_from(stacked, blocks[run[0].number])
    add_axis(stacked, count, dst_step, src_step)
    normalise(stacked, DST)
    return not may_write_twice(stacked.block)


@helper
def suits_pages(block: Block) -> bool:
    """A Block that transposes has quicker routes than a page."""
    is_on_host = block.dst.region.device == block.src.region.device == HOST
    largest = _LARGEST_PAGE if is_on_host or cross_axis(block, SRC) else _LARGEST_DEVICE_PAGE
    return byte_count(block.layout) <= largest


@compiled
def page_blocks(paged: BlockBuilder, blocks: Block, run: Key, count: int, owner: Batch) -> bool:
    """Make one paged Block of those that `run` numbers. It fails if there is no memory for the lists."""
    annex = add_annex(owner, size_of(Paging) + 16 * count)
    if not annex:
        return False
    paging, lists = at(Paging, annex), annex + size_of(Paging)
    paging.are_offsets, paging.are_disjoint, paging.is_unread = True, False, False
    begin_from(paged, blocks[run[0].number])
    add_axis(paged, count, 1, 1)
    list_pages(paged, paging, lists, lists + 8 * count)
    for side in range(2):
        positions, origin = words(side_of(paged.block, side).pages), side_of(paged.block, side).address
        for place in range(count):
            positions[place] = side_of(blocks[run[place].number], side).address - origin
        survey(paging.listings[side], address_of(positions), count)
        if paged.block.dst.pages:  # one side must stay paged, or the Block would need normalising
            unlist_if_even(paged, side, spacing_of(paging.listings[side], positions, count))
    return True
