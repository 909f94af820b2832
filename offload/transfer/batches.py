"""A Batch: the blocks of one operation, with the layouts and regions that they share.

A single copy is a batch of one, which borrows its BlockBuilder's storage. A batch that outlives the call, a
plan's or a queued task's, starts as zeros, grows by `extend`, and owns one piece of the heap:

    | blocks ...   | regions ...   | layouts ...   |
"""

from errno import ENOMEM

from ..core.errors import fail
from ..native import Pointer, Struct, address_of, at, compiled, copy_struct, helper, libc, local, size_of
from .blocks import Block, Region
from .builder import BlockBuilder
from .layouts import Layout, stored_size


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


@helper
def borrow(batch: Batch, builder: BlockBuilder, is_direct: bool) -> None:
    """Make a batch of the builder's one Block, which must lie in the builder's own Regions."""
    batch.blocks, batch.count, batch.direct_count = builder.block, 1, is_direct
    batch.regions, batch.region_count = builder.regions[0], 2
    batch.layouts, batch.layout_bytes = address_of(builder.layout), stored_size(builder.layout)


@compiled
def clear(batch: Batch) -> None:
    """Free what `extend` allocated."""
    libc.free(batch.blocks)
    libc.memset(batch, 0, size_of(Batch))


@helper
def _keep_layouts(batch: Batch, other: Batch) -> int:
    """The address of the other's layouts in this batch. A lone one that repeats the last is shared."""
    if batch.count and other.count == 1:
        last, layout = batch.blocks[batch.count - 1].layout, other.blocks.layout
        if last.rank == layout.rank and libc.memcmp(last, layout, stored_size(layout)) == 0:
            return address_of(last)
    kept = batch.layouts + batch.layout_bytes
    libc.memmove(kept, other.layouts, other.layout_bytes)
    batch.layout_bytes += other.layout_bytes
    return kept


@compiled
def _append(batch: Batch, other: Batch) -> None:
    """There must be room."""
    regions = batch.regions[batch.region_count]
    libc.memmove(regions, other.regions, other.region_count * size_of(Region))
    region_shift = address_of(regions) - address_of(other.regions)
    layout_shift = _keep_layouts(batch, other) - other.layouts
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


@helper
def _has_room(batch: Batch, other: Batch) -> bool:
    return (
        address_of(batch.blocks[batch.count + other.count]) <= address_of(batch.regions)
        and address_of(batch.regions[batch.region_count + other.region_count]) <= batch.layouts
        and batch.layouts + batch.layout_bytes + other.layout_bytes <= batch.end
    )


@compiled
def extend(batch: Batch, other: Batch) -> bool:
    """Add copies of the other's blocks, with all that they point to but their lists of pages."""
    if not _has_room(batch, other):
        # Doubling keeps the cost of adding blocks one at a time linear.
        block_bytes = (2 * batch.count + other.count) * size_of(Block)
        region_bytes = (2 * batch.region_count + other.region_count) * size_of(Region)
        nbytes = block_bytes + region_bytes + 2 * batch.layout_bytes + other.layout_bytes
        storage, larger = libc.malloc(nbytes), local(Batch)
        if not storage:
            return fail(ENOMEM, "cannot allocate %ld bytes of host memory to list the blocks", nbytes)
        libc.memset(larger, 0, size_of(Batch))
        larger.blocks, larger.regions = at(Block, storage), at(Region, storage + block_bytes)
        larger.layouts, larger.end = storage + block_bytes + region_bytes, storage + nbytes
        _append(larger, batch)
        clear(batch)
        copy_struct(batch, larger)
    _append(batch, other)
    return True
