"""Whether one batch must wait for another: whether either writes a byte that the other touches."""

from ..native import compiled, helper, local
from .batches import Batch, is_batch_unread
from .blocks import Block, Region, is_paged, is_unread, page_count, side_of
from .builder import BlockBuilder
from .chunks import take_page
from .overlap import are_apart, may_overlap
from .selections import is_on_device, selection_of

# It takes a step for each pair of blocks, or of their pages. Past so many, they count as sharing bytes.
_MOST_PAIRS = 1 << 16
_FEW_PAGES = 16  # to compare two longer lists page by page would take longer than most waits


@compiled
def _blocks_may_conflict(one: Block, other: Block) -> bool:
    for side in range(2):
        for other_side in range(2):
            is_written = side_of(one, side).region.is_written or side_of(other, other_side).region.is_written
            if is_written and may_overlap(one, side, other, other_side):
                return True
    return False


@helper
def _pages_conflict(one: Block, other: Block) -> bool:
    page, other_page = local(BlockBuilder), local(BlockBuilder)
    for number in range(page_count(one)):
        take_page(page, one, number)
        for other_number in range(page_count(other)):
            take_page(other_page, other, other_number)
            if _blocks_may_conflict(page.block, other_page.block):
                return True
    return False


@helper
def _count_pages(batch: Batch) -> int:
    pages = 0
    for number in range(batch.count):
        pages += page_count(batch.blocks[number])
    return min(pages, _MOST_PAIRS + 1)


@helper
def writes_into(batch: Batch, table: Region) -> bool:
    """Whether it may, going by spans."""
    for number in range(batch.region_count):
        region = batch.regions[number]
        if region.is_written and region.space == table.space and not are_apart(region.span, table.span):
            return True
    return False


@helper
def _writes_an_index_of(batch: Batch, other: Batch) -> bool:
    for side in range(2 if is_batch_unread(other) else 0):
        index = selection_of(other.blocks).indices[side]
        if is_on_device(index) and writes_into(batch, index.region):
            return True
    return False


@helper
def batches_conflict(one: Batch, other: Batch) -> bool:
    if (
        one.count * other.count > _MOST_PAIRS
        or _writes_an_index_of(one, other)
        or _writes_an_index_of(other, one)
    ):
        return True
    pages, other_pages = _count_pages(one), _count_pages(other)
    has_few_pages = pages * other_pages <= _MOST_PAIRS and min(pages, other_pages) <= _FEW_PAGES
    for number in range(one.count):
        for other_number in range(other.count):
            block, second = one.blocks[number], other.blocks[other_number]
            if _blocks_may_conflict(block, second):
                has_lists = (is_paged(block) or is_paged(second)) and not (
                    is_unread(block) or is_unread(second)
                )
                if not (has_lists and has_few_pages) or _pages_conflict(block, second):
                    return True
    return False
