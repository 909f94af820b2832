"""Many copies as one Batch: `collect` the blocks, then `prepare` it once.

While it is collected, each side has a Region of its own. Preparing refuses conflicts, and leaves one Region
for each allocation and use, and as few blocks as will do.
"""

from errno import ENOMEM
from typing import Annotated

from ..core.errors import blame_item, fail
from ..device.registry import MAX_DEVICES
from ..hostcopy.pages import load_page_loops
from ..native import Pointer, Struct, Text, at, compiled, copy_struct, helper, libc, local, words
from ..transfer.batches import (
    Batch,
    add_block,
    add_region,
    add_with_regions,
    begin_batch,
    clear,
    sorted_region,
    take_annexes,
)
from ..transfer.blocks import HOST, Region, is_ordinary
from ..transfer.builder import BlockBuilder
from ..transfer.coalescing import FEWEST_IN_A_RUN, may_coalesce, page_blocks, stack_blocks, suits_pages
from ..transfer.conflicts import refuse_conflicts
from ..transfer.layouts import DST, SIZE_LIMIT, SRC
from ..transfer.overlap import may_overlap_itself
from ..transfer.sorting import Key, allocate_keys, set_key, sort_keys
from .validation import lies_with, look_for_pinning, resolve, validate

_WINDOW = 128  # Regions that go to the plugins together
_SHORT_SPAN = 64 << 10  # a single copy takes so much host memory to be all of one kind, too
_OVERLAPS = 1 << 60  # in the Key of a block that overlaps its own source


class _Preparation(Struct):
    collected: Pointer[Batch]
    noun: Text  # what an error calls a pair
    keys: Pointer[Key]
    homes: int  # the address of a number for each collected Region: that of the prepared one which covers it
    prepared: Batch
    window: Annotated[list[Region], _WINDOW]
    window_ends: Annotated[
        list[int], _WINDOW
    ]  # for each of those, the place after the last key that it covers


@compiled
def collect(batch: Batch, builder: BlockBuilder, pair: int) -> bool:
    """Add a normalised Block for the caller's pair with this number. Its memory is not validated yet."""
    builder.regions[DST].pair = builder.regions[SRC].pair = pair
    return resolve(builder) and add_with_regions(batch, builder.block)


@helper
def _class_of(first: int, second: int, third: int) -> int:
    """One number that orders by three, each a flag or a device's number."""
    return ((first + 1) * (MAX_DEVICES + 1) + second + 1) * (MAX_DEVICES + 1) + third + 1


@helper
def _sort_by_use(batch: Batch, keys: Key) -> None:
    """And within each use by address. Destinations and sources start apart, as each are often in order."""
    for number in range(batch.region_count):
        side = number % 2
        set_key(
            keys[side * batch.count + number // 2],
            side * SIZE_LIMIT + batch.regions[number].span.first,
            number,
        )
    sort_keys(keys, batch.region_count)
    for place in range(batch.region_count):
        region = sorted_region(batch, keys, place, batch.region_count)
        keys[place].value = _class_of(not region.is_written, region.accessor, region.device)
    sort_keys(keys, batch.region_count)


@helper
def _sort_by_address(batch: Batch, keys: Key) -> None:
    has_several_spaces = False
    for place in range(batch.region_count):
        region = sorted_region(batch, keys, place, batch.region_count)
        keys[place].value = region.span.first
        has_several_spaces |= region.space != batch.regions[0].space
    sort_keys(keys, batch.region_count)
    if has_several_spaces:
        for place in range(batch.region_count):
            keys[place].value = batch.regions[keys[place].number].space
        sort_keys(keys, batch.region_count)


@helper
def _validate_window(work: _Preparation, count: int) -> bool:
    if validate(work.window[0], count):
        for number in range(count):  # a graph capture needs pinned arrays to keep Regions of their own
            look_for_pinning(work.window[number])
        return True
    for number in range(count):
        if not validate(work.window[number], 1):
            return blame_item(work.noun, work.window[number].pair)
    return False


@helper
def _is_same_array(region: Region, before: Region) -> bool:
    """Whether one question will do for both, as for an array's columns, or its short rows on the host."""
    is_next_row = region.device == HOST and region.span.last - before.span.first < _SHORT_SPAN
    return region.span.first <= before.span.last + is_next_row


@helper
def _fill_window(work: _Preparation, count: int, place: int) -> int:
    """Add to the `count` Regions there, from the key at `place` on. Returns how many there are then."""
    keys, total, carried = work.keys, work.collected.region_count, count
    while place < total and count < _WINDOW:
        region = sorted_region(work.collected, keys, place, total)
        if (
            count > carried
            and keys[place].value == keys[place - 1].value
            and _is_same_array(region, work.window[count - 1])
        ):
            work.window[count - 1].span.last = max(work.window[count - 1].span.last, region.span.last)
        else:
            copy_struct(work.window[count], region)
            count += 1
        work.window_ends[count - 1] = place = place + 1
    return count


@helper
def _share_regions(work: _Preparation) -> bool:
    """Validate the Regions, in the order of the keys, and merge those of one allocation and use.

    Ordinary host memory has no allocations that a driver knows, and so all of it becomes one Region. Each
    window starts with the last Region of the one before.
    """
    keys, window, prepared, place, carried = work.keys, work.window, work.prepared, 0, 0
    while place < work.collected.region_count:
        count = _fill_window(work, carried, place)
        if not _validate_window(work, count):
            return False
        for number in range(carried, count):
            region, before = window[number], window[number - 1]
            has_same_use = number > 0 and keys[place].value == keys[place - 1].value
            if has_same_use and (is_ordinary(before) if is_ordinary(region) else lies_with(region, before)):
                latest = prepared.regions[prepared.region_count - 1]
                latest.span.last = max(latest.span.last, region.span.last)
            elif not add_region(prepared, region):
                return False
            while place < work.window_ends[number]:
                words(work.homes)[keys[place].number], place = prepared.region_count - 1, place + 1
        copy_struct(window[0], window[count - 1])
        carried = 1
    return True


@helper
def _home(work: _Preparation, place: int, side: int) -> int:
    return words(work.homes)[2 * work.keys[place].number + side]


@helper
def _end_of_run(work: _Preparation, start: int) -> int:
    blocks, keys, end = work.collected.blocks, work.keys, start + 1
    while (
        end < work.collected.count
        and keys[end].value < _OVERLAPS
        and may_coalesce(blocks[keys[start].number], blocks[keys[end].number])
        and _home(work, end, DST) == _home(work, start, DST)
        and _home(work, end, SRC) == _home(work, start, SRC)
    ):
        end += 1
    return end


@helper
def _add_run(work: _Preparation, start: int, count: int) -> bool:
    blocks, run, merged = work.collected.blocks, work.keys[start], local(BlockBuilder)
    dst_home, src_home = _home(work, start, DST), _home(work, start, SRC)
    if count >= FEWEST_IN_A_RUN and stack_blocks(merged, blocks, run, count):
        return add_block(work.prepared, merged.block, dst_home, src_home)
    if count >= FEWEST_IN_A_RUN and suits_pages(blocks[run.number]):
        return page_blocks(merged, blocks, run, count, work.collected) and add_block(
            work.prepared, merged.block, dst_home, src_home
        )
    for place in range(count):
        if not add_block(work.prepared, blocks[run[place].number], dst_home, src_home):
            return False
    return True


@helper
def _group_blocks(work: _Preparation) -> bool:
    """Add the blocks by their devices, with those that overlap their own source last."""
    for number in range(work.collected.count):
        block = work.collected.blocks[number]
        devices = _class_of(0, block.dst.region.device, block.src.region.device)
        set_key(work.keys[number], devices + _OVERLAPS * may_overlap_itself(block), number)
    sort_keys(work.keys, work.collected.count)
    start = 0
    while start < work.collected.count:
        end = _end_of_run(work, start)
        if not _add_run(work, start, end - start):
            return False
        if work.keys[start].value < _OVERLAPS:
            work.prepared.direct_count = work.prepared.count
        start = end
    return True


@helper
def _arrange(work: _Preparation) -> bool:
    _sort_by_use(work.collected, work.keys)
    if not _share_regions(work):
        return False
    _sort_by_address(work.collected, work.keys)
    return refuse_conflicts(work.collected, work.keys, work.noun) and _group_blocks(work)


@compiled
def prepare(batch: Batch, noun: Text) -> bool:
    """Make a collected batch ready to execute. After a failure it can only be cleared."""
    load_page_loops()
    if batch.count < 2:
        batch.direct_count = batch.count and not may_overlap_itself(batch.blocks[0])
        return validate(batch.regions, batch.region_count)
    work, keys = local(_Preparation), allocate_keys(batch.region_count)
    work.collected, work.noun, work.keys = batch, noun, at(Key, keys)
    work.homes = libc.allocate_working_memory(8 * batch.region_count)
    begin_batch(work.prepared)
    if keys and work.homes:
        is_prepared = _arrange(work)
    else:
        is_prepared = fail(ENOMEM, "cannot allocate host memory to sort %ld blocks", batch.count)
    libc.free(keys)
    libc.free(work.homes)
    take_annexes(work.prepared, batch)
    clear(batch)
    copy_struct(batch, work.prepared)
    return is_prepared
