"""Cutting a Block into smaller ones: chunks that tile it, and the two legs of a trip through a buffer."""

from ..native import Struct, compiled, helper
from .blocks import Block, Region, Side, cross_axis, is_paged, position_of, regular_rank
from .builder import BlockBuilder, begin_from, drop_conversion, normalise, place_in
from .layouts import DST, SRC, Layout, PerAxis, ceil_div, item_size, row_bytes, stride

_LONG_RUN = 1024  # bytes; enough for memory to be read or written at full speed


class Split(Struct):
    count: int
    chunk_extent: PerAxis


@helper
def _reserve_runs(split: Split, block: Block, follower: int, most: int) -> int:
    """Start the chunks along the follower's fastest axes, up to `most` rows. Returns how many that took."""
    axes, rows, passed = block.layout.axes, 1, 0
    while True:
        nearest = 0
        for number in range(1, regular_rank(block)):
            distance = abs(stride(axes[number], follower))
            if distance > passed and (nearest == 0 or distance < abs(stride(axes[nearest], follower))):
                nearest = number
        if nearest < 2 or most // rows < 2:
            return rows
        split.chunk_extent[nearest] = min(axes[nearest].extent, most // rows)
        rows *= split.chunk_extent[nearest]
        passed = abs(stride(axes[nearest], follower))


@compiled
def plan_split(split: Split, block: Block, lead: int, limit: int) -> None:
    """Tile a Block, normalised for `lead`, with chunks that touch at most `limit` bytes of that side.

    Chunks grow from the innermost axis, so that they are as contiguous as can be. A transposing copy
    first reserves enough of the outer axes to give the other side long runs too.
    """
    layout, follower, room = (
        block.layout,
        SRC if lead == DST else DST,
        max(limit // item_size(block.layout, lead), 1),
    )
    for number in range(layout.rank):
        split.chunk_extent[number] = 1
    cross = cross_axis(block, follower)
    if cross:
        room //= _reserve_runs(
            split, block, follower, min(_LONG_RUN // row_bytes(layout), limit // _LONG_RUN)
        )
    split.count = 1
    for number in range(layout.rank):
        extent = taken = layout.axes[number].extent
        if stride(layout.axes[number], lead) != 0:
            room *= split.chunk_extent[number]
            if extent > room:
                # An even cut leaves no sliver, and a round one keeps cache lines and tiles whole.
                taken = ceil_div(extent, ceil_div(extent, room))
                grain = 64 if number == 0 else 16
                if room >= 4 * grain or (room >= grain and (cross or number == 0)):
                    taken = min(ceil_div(taken, grain), room // grain) * grain
                split.count *= ceil_div(extent, taken)
                room = taken
            room //= taken
        split.chunk_extent[number] = taken


@helper
def limit_for_both(layout: Layout, nbytes: int) -> int:
    """The limit for chunks that DST leads, at which neither side has more than `nbytes`."""
    return nbytes // max(item_size(layout, DST), item_size(layout, SRC)) * item_size(layout, DST)


@helper
def _skip(side: Side, is_paged_axis: bool, steps: int, step_bytes: int) -> None:
    if side.pages and is_paged_axis:
        side.pages += 8 * steps
    else:
        side.address += steps * step_bytes


@helper
def narrow(builder: BlockBuilder, number: int, start: int, length: int) -> None:
    """Keep at most `length` steps of one axis, from `start` on."""
    axis, is_paged_axis = builder.layout.axes[number], number == builder.layout.paged_axis
    _skip(builder.block.dst, is_paged_axis, start, axis.dst_stride)
    _skip(builder.block.src, is_paged_axis, start, axis.src_stride)
    axis.extent = min(length, axis.extent - start)


@helper
def take_page(chunk: BlockBuilder, block: Block, page: int) -> None:
    """Make an unpaged Block of one page. An unpaged Block is its own only page."""
    begin_from(chunk, block)
    if is_paged(block):
        pages = chunk.layout.axes[block.layout.paged_axis]
        chunk.block.dst.address += position_of(block, DST, page) * pages.dst_stride
        chunk.block.src.address += position_of(block, SRC, page) * pages.src_stride
        chunk.block.dst.pages, chunk.block.src.pages, pages.extent = 0, 0, 1


@compiled
def take_chunk(chunk: BlockBuilder, block: Block, split: Split, chunk_number: int) -> None:
    begin_from(chunk, block)
    for number in range(block.layout.rank):
        length, extent = split.chunk_extent[number], block.layout.axes[number].extent
        if length < extent:
            chunks = ceil_div(extent, length)
            narrow(chunk, number, chunk_number % chunks * length, length)
            chunk_number //= chunks


@compiled
def via_buffer(
    pack: BlockBuilder, unpack: BlockBuilder, block: Block, region: Region, buffer: int, held: int
) -> None:
    """Make the two legs of a trip through `packed_size` bytes at `buffer`, in the present axis order.

    The buffer's items have the type of the side `held`, so it is the other side's leg that converts.
    """
    begin_from(pack, block)
    begin_from(unpack, block)
    place_in(pack.block.dst, region, buffer)
    place_in(unpack.block.src, region, buffer)
    drop_conversion(pack if held == SRC else unpack, held)
    packed = row_bytes(block.layout, held)
    for number in range(1, block.layout.rank):
        packing, unpacking = pack.layout.axes[number], unpack.layout.axes[number]
        if packing.src_stride == 0:  # a broadcast value is stored once, and repeated by the second leg
            packing.extent, packing.dst_stride = 1, 0
        else:
            packing.dst_stride = unpacking.src_stride = packed
            packed *= packing.extent
    normalise(pack, DST)
    normalise(unpack, DST)
