"""Dealing Blocks out into a buffer, one load after another: a staging slot, or scratch memory on the GPU.

Each chunk keeps the host's axis order in the buffer, so that any transposing falls to the GPU. The buffer
holds a converting Block's narrower items, unless that would need threads which the route does not have.
"""

from typing import Annotated

from offload.native import Pointer, Struct, compiled, copy_struct, helper, local, static
from offload.transfer.blocks import HOST, Block, Region
from offload.transfer.builder import BlockBuilder, begin_from, normalise
from offload.transfer.chunks import Split, plan_split, take_chunk, via_buffer
from offload.transfer.layouts import DST, SRC, ceil_div, item_size, packed_size

from .kinds import DEVICE, PINNED

_MOST_CHUNKS = 256  # in one load
_CHUNK_ALIGNMENT = 128


class _OwnMemory(Struct):
    """The Regions of all our buffers. They need no validation, so only these fields are ever read."""

    slot: Region
    scratch: Region


OWN_MEMORY = static(_OwnMemory)
OWN_MEMORY.slot.kind, OWN_MEMORY.slot.ordinal, OWN_MEMORY.scratch.kind = PINNED, HOST, DEVICE


class Legs(Struct):
    """For each chunk of one load, the copy into the buffer and the copy out of it."""

    count: int
    nbytes: int
    packs: Annotated[list[Block], _MOST_CHUNKS]
    unpacks: Annotated[list[Block], _MOST_CHUNKS]
    builders: Annotated[list[BlockBuilder], 2 * _MOST_CHUNKS]  # they hold those blocks' layouts


class Feed(Struct):
    """Cuts Blocks, which all cross the bus in one direction, into chunks."""

    load_bytes: int
    has_threads: bool
    blocks: Pointer[Block]
    count: int
    number: int  # of the Block that `current` came from
    chunk_number: int
    current: BlockBuilder  # in the host's axis order
    split: Split


@helper
def is_upload(block: Block) -> bool:
    return block.src.region.ordinal == HOST


@helper
def are_threads_converting(block: Block) -> bool:
    """For a staged Block. Between items of one size it costs them nothing, since they copy it anyway."""
    host = SRC if is_upload(block) else DST
    return item_size(block.layout, 1 - host) <= item_size(block.layout, host)


@helper
def _held_side(block: Block, has_threads: bool) -> int:
    """The side whose type of item crosses the bus."""
    host = SRC if is_upload(block) else DST
    return 1 - host if has_threads and are_threads_converting(block) else host


@helper
def _in_hosts_order(builder: BlockBuilder, block: Block) -> int:
    """Returns the host's side."""
    host = SRC if is_upload(block) else DST
    begin_from(builder, block)
    normalise(builder, host)
    return host


@compiled
def _find_legs(
    pack: BlockBuilder, unpack: BlockBuilder, block: Block, buffer: Region, has_threads: bool
) -> None:
    """The shapes that a whole Block's legs would have, for choosing a route."""
    ordered = local(BlockBuilder)
    _in_hosts_order(ordered, block)
    via_buffer(pack, unpack, ordered.block, buffer, 0, _held_side(block, has_threads))


@helper
def find_gpu_leg(leg: BlockBuilder, block: Block) -> None:
    """Between a staging slot and the device."""
    other = local(BlockBuilder)
    _find_legs(
        other if is_upload(block) else leg, leg if is_upload(block) else other, block, OWN_MEMORY.slot, True
    )


@helper
def find_host_leg(leg: BlockBuilder, block: Block) -> None:
    """Between pinned memory and scratch memory."""
    other = local(BlockBuilder)
    _find_legs(
        leg if is_upload(block) else other,
        other if is_upload(block) else leg,
        block,
        OWN_MEMORY.scratch,
        False,
    )


@helper
def _aligned(nbytes: int) -> int:
    return ceil_div(nbytes, _CHUNK_ALIGNMENT) * _CHUNK_ALIGNMENT


@helper
def bytes_to_deal(blocks: Block, count: int, has_threads: bool) -> int:
    nbytes = 0
    for number in range(count):
        nbytes += _aligned(packed_size(blocks[number].layout, _held_side(blocks[number], has_threads)))
    return nbytes


@helper
def has_more(feed: Feed) -> bool:
    return feed.number < feed.count


@helper
def _open_next(feed: Feed) -> None:
    feed.number += 1
    feed.chunk_number = 0
    if has_more(feed):
        block = feed.blocks[feed.number]
        host, items = (
            _in_hosts_order(feed.current, block),
            feed.load_bytes // item_size(block.layout, _held_side(block, feed.has_threads)),
        )
        plan_split(feed.split, feed.current.block, host, items * item_size(block.layout, host))


@compiled
def begin_feed(feed: Feed, blocks: Block, count: int, load_bytes: int, has_threads: bool) -> None:
    feed.has_threads = has_threads
    feed.load_bytes, feed.blocks, feed.count, feed.number = load_bytes, blocks, count, -1
    _open_next(feed)


@compiled
def deal(legs: Legs, feed: Feed, region: Region, buffer: int) -> None:
    """Make the legs for as many of the next chunks as fit in the buffer."""
    legs.count = legs.nbytes = 0
    chunk = local(BlockBuilder)
    while has_more(feed) and legs.count < _MOST_CHUNKS:
        take_chunk(chunk, feed.current.block, feed.split, feed.chunk_number)
        held = _held_side(chunk.block, feed.has_threads)
        start, nbytes = _aligned(legs.nbytes), packed_size(chunk.layout, held)
        if legs.count and start + nbytes > feed.load_bytes:
            return
        pack, unpack = legs.builders[2 * legs.count], legs.builders[2 * legs.count + 1]
        via_buffer(pack, unpack, chunk.block, region, buffer + start, held)
        copy_struct(legs.packs[legs.count], pack.block)
        copy_struct(legs.unpacks[legs.count], unpack.block)
        legs.count, legs.nbytes = legs.count + 1, start + nbytes
        feed.chunk_number += 1
        if feed.chunk_number == feed.split.count:
            _open_next(feed)
