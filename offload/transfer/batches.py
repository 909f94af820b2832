"""A Batch: the blocks of one operation, with the layouts and regions that they share.

A single copy is a batch of one, which borrows its BlockBuilder's storage. A batch that outlives the call, a
plan's or a queued task's, starts as zeros, grows by `extend` or `add_block`, and owns one piece of the heap:

    | blocks ...   | regions ...   | layouts ...   |

It may own further pieces, its *annexes*, for what its paged Blocks point to.
"""

from errno import ENOMEM

from ..core.errors import fail
from ..native import (
    Pointer,
    Struct,
    address_of,
    at,
    compiled,
    copy_struct,
    helper,
    inline,
    libc,
    local,
    size_of,
    words,
)
from .blocks import Block, Region, is_unread
from .builder import BlockBuilder
from .layouts import Layout, are_equal, stored_size
from .sorting import Key, prefetch_ahead

_ANNEX_HEADER = 16  # it keeps malloc's alignment


class Batch(Struct):
    blocks: Pointer[Block]
    count: int
    # So many blocks come first that can be copied together, in any order. The others follow one by one, and
    # each of them is read whole before it is written, since it may overlap its own source.
    direct_count: int
    regions: Pointer[Region]
    region_count: int
    layouts: int  # the address of the first; they lie end to end
    layout_bytes: int
    end: int  # of the storage
    annexes: int  # the address of the latest, whose first word leads to the one before; or 0


@helper
def borrow(batch: Batch, builder: BlockBuilder, is_direct: bool) -> None:
    """Make a batch of the builder's one Block, which must lie in the builder's own Regions."""
    batch.blocks, batch.count, batch.direct_count = builder.block, 1, is_direct
    batch.regions, batch.region_count = builder.regions[0], 2
    batch.layouts, batch.layout_bytes = address_of(builder.layout), stored_size(builder.layout)


@helper
def is_batch_unread(batch: Batch) -> bool:
    """If one block is, all are. Then the batch ends with the Regions of the indices that are on devices."""
    return batch.count != 0 and is_unread(batch.blocks[0])


@inline
def sorted_region(batch: Batch, keys: Key, place: int, count: int) -> Region:
    """The Region that the Key at this place numbers, for a loop over `count` of them."""
    prefetch_ahead(keys, place, count, address_of(batch.regions), size_of(Region))
    return batch.regions[keys[place].number]


@helper
def begin_batch(batch: Batch) -> None:
    libc.memset(batch, 0, size_of(Batch))


@compiled
def clear(batch: Batch) -> None:
    """Free all that it owns."""
    while batch.annexes:
        annex = batch.annexes
        batch.annexes = words(annex)[0]
        libc.free(annex)
    libc.free(batch.blocks)
    begin_batch(batch)


@compiled
def add_annex(batch: Batch, nbytes: int) -> int:
    """The address of memory that lasts until the batch is cleared; or 0, and it fails."""
    annex = libc.allocate_working_memory(_ANNEX_HEADER + nbytes)
    if not annex:
        return fail(ENOMEM, "cannot allocate %ld bytes of host memory to list the pages", nbytes)
    words(annex)[0], batch.annexes = batch.annexes, annex
    return annex + _ANNEX_HEADER


@helper
def take_annexes(batch: Batch, other: Batch) -> None:
    """The batch must have none of its own."""
    batch.annexes, other.annexes = other.annexes, 0


@compiled
def _append(batch: Batch, other: Batch) -> None:
    """There must be room."""
    regions = batch.regions[batch.region_count]
    libc.memmove(regions, other.regions, other.region_count * size_of(Region))
    region_shift = address_of(regions) - address_of(other.regions)
    layout_shift = batch.layouts + batch.layout_bytes - other.layouts
    libc.memmove(batch.layouts + batch.layout_bytes, other.layouts, other.layout_bytes)
    for number in range(other.count):
        block = batch.blocks[batch.count + number]
        copy_struct(block, other.blocks[number])
        block.layout = at(Layout, address_of(block.layout) + layout_shift)
        block.dst.region = at(Region, address_of(block.dst.region) + region_shift)
        block.src.region = at(Region, address_of(block.src.region) + region_shift)
    if batch.direct_count == batch.count:
        batch.direct_count += other.direct_count
    batch.count += other.count
    batch.region_count += other.region_count
    batch.layout_bytes += other.layout_bytes


@compiled
def reserve(batch: Batch, blocks: int, regions: int, layout_bytes: int) -> bool:
    """Move the batch to storage with room for so much in all."""
    block_bytes, region_bytes = blocks * size_of(Block), regions * size_of(Region)
    nbytes = block_bytes + region_bytes + layout_bytes
    storage, larger = libc.allocate_working_memory(nbytes), local(Batch)
    if not storage:
        return fail(ENOMEM, "cannot allocate %ld bytes of host memory to list the blocks", nbytes)
    begin_batch(larger)
    larger.blocks, larger.regions = at(Block, storage), at(Region, storage + block_bytes)
    larger.layouts, larger.end = storage + block_bytes + region_bytes, storage + nbytes
    _append(larger, batch)
    take_annexes(larger, batch)
    clear(batch)
    copy_struct(batch, larger)
    return True


@helper
def _make_room(batch: Batch, blocks: int, regions: int, layout_bytes: int) -> bool:
    """For so much more. Doubling keeps the cost of adding blocks one at a time linear."""
    block_room = (address_of(batch.regions) - address_of(batch.blocks)) // size_of(Block)
    region_room, layout_room = (
        (batch.layouts - address_of(batch.regions)) // size_of(Region),
        batch.end - batch.layouts,
    )
    return (
        batch.count + blocks <= block_room
        and batch.region_count + regions <= region_room
        and batch.layout_bytes + layout_bytes <= layout_room
    ) or reserve(
        batch,
        max(block_room, 2 * batch.count + blocks),
        max(region_room, 2 * batch.region_count + regions),
        max(layout_room, 2 * batch.layout_bytes + layout_bytes),
    )


@compiled
def extend(batch: Batch, other: Batch) -> bool:
    """Add copies of the other's blocks, with all that they point to but its annexes."""
    if not _make_room(batch, other.count, other.region_count, other.layout_bytes):
        return False
    _append(batch, other)
    return True


@compiled
def add_region(batch: Batch, region: Region) -> bool:
    if not _make_room(batch, 0, 1, 0):
        return False
    copy_struct(batch.regions[batch.region_count], region)
    batch.region_count += 1
    return True


@compiled
def add_block(batch: Batch, block: Block, dst_region: int, src_region: int) -> bool:
    """Add a copy that lies in the batch's Regions with these numbers. It may share the last one's Layout."""
    is_alike = batch.count != 0 and are_equal(batch.blocks[batch.count - 1].layout, block.layout)
    layout_bytes = 0 if is_alike else stored_size(block.layout)
    if not _make_room(batch, 1, 0, layout_bytes):
        return False
    added = batch.blocks[batch.count]
    copy_struct(added, block)
    added.dst.region, added.src.region = batch.regions[dst_region], batch.regions[src_region]
    if is_alike:
        added.layout = batch.blocks[batch.count - 1].layout
    else:
        added.layout = at(Layout, batch.layouts + batch.layout_bytes)
        libc.memmove(added.layout, block.layout, layout_bytes)
    batch.count, batch.layout_bytes = batch.count + 1, batch.layout_bytes + layout_bytes
    return True


@helper
def add_with_regions(batch: Batch, block: Block) -> bool:
    """Add a Block, and a copy of each of its two Regions."""
    return (
        add_region(batch, block.dst.region)
        and add_region(batch, block.src.region)
        and add_block(batch, block, batch.region_count - 2, batch.region_count - 1)
    )
