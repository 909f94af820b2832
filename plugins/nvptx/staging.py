"""The `staged` route: chunks cross the bus through a ring of pinned slots.

Threads pack one slot while the GPU scatters those before it, or the reverse. A chunk keeps the host's axis
order, so that any transposing falls to the GPU, and only the block's own bytes cross the bus. Each chunk
makes up to three moves:

    host array <-- host leg --> pinned slot <-- hop --> scratch <-- GPU leg --> device array

The hop is there only when the GPU leg would use the bus badly; otherwise that leg works on the pinned slot.
When the host array is itself pinned and in order, the GPU does the host leg too, straight to the scratch.
"""

from offload.device.contract import DECLINED, DONE, FAILED, ExecutionPolicy
from offload.hostcopy.mover import move
from offload.hostcopy.tuning import HOST_TUNING
from offload.native import Pointer, Struct, atomic_load, compiled, copy_struct, helper, libc, local, static
from offload.transfer.blocks import HOST, Block, Region, Side
from offload.transfer.builder import BlockBuilder, begin, begin_from, normalise, place_in
from offload.transfer.chunks import Split, plan_split, take_chunk, via_buffer
from offload.transfer.layouts import DST, SRC, ceil_div, packed_size

from . import driver
from .contexts import finish
from .driver import ok
from .gpus import Gpu
from .launch import enqueue
from .pointers import DEVICE, RING_SLOT
from .ring import (
    MAX_CHUNKS,
    RING_SLOTS,
    SLOT_BYTES,
    SMALL_SLOT_BYTES,
    Ring,
    Slot,
    await_turn,
    has_scratch,
    is_ready,
)
from .routes import wasteful_bytes
from .tuning import TUNING

_CHUNK_ALIGNMENT = 128
_SLOTS_IN_A_TURN = 16  # after so many, a long copy lets another have the ring


class _SlotMemory(Struct):
    """The Regions of every slot. Our own memory needs no validation, so only their kinds are ever read."""

    pinned: Region
    scratch: Region


_SLOT_MEMORY = static(_SlotMemory)
_SLOT_MEMORY.pinned.kind, _SLOT_MEMORY.scratch.kind = RING_SLOT, DEVICE


class _Feed(Struct):
    """Cuts Blocks into chunks, and deals those out slot by slot."""

    policy: Pointer[ExecutionPolicy]
    is_upload: bool
    by_gpu_alone: bool
    streaming: bool
    slot_bytes: int  # how much of each slot to fill
    blocks: Pointer[Block]
    count: int
    number: int  # of the Block that `current` came from
    chunk_number: int
    current: BlockBuilder  # in the host's axis order
    split: Split


@helper
def _open_next(feed: _Feed) -> None:
    feed.number += 1
    feed.chunk_number = 0
    if feed.number < feed.count:
        host = SRC if feed.is_upload else DST
        begin_from(feed.current, feed.blocks[feed.number])
        normalise(feed.current, host)
        plan_split(feed.split, feed.current.block, host, feed.slot_bytes)


@helper
def _aligned(nbytes: int) -> int:
    return ceil_div(nbytes, _CHUNK_ALIGNMENT) * _CHUNK_ALIGNMENT


@helper
def _deal(slot: Slot, feed: _Feed) -> None:
    """Give a free slot as many of the next chunks as fit in it."""
    slot.chunks = slot.nbytes = 0
    chunk, legs = local(BlockBuilder), slot.legs
    while feed.number < feed.count and slot.chunks < MAX_CHUNKS:
        take_chunk(chunk, feed.current.block, feed.split, feed.chunk_number)
        start, nbytes = _aligned(slot.nbytes), packed_size(chunk.layout)
        if slot.chunks and start + nbytes > feed.slot_bytes:
            return
        pack, unpack = legs.builders[2 * slot.chunks], legs.builders[2 * slot.chunks + 1]
        via_buffer(pack, unpack, chunk.block, _SLOT_MEMORY.pinned, slot.pinned + start)
        copy_struct(legs.packs[slot.chunks], pack.block)
        copy_struct(legs.unpacks[slot.chunks], unpack.block)
        slot.chunks, slot.nbytes = slot.chunks + 1, start + nbytes
        feed.chunk_number += 1
        if feed.chunk_number == feed.split.count:
            _open_next(feed)


@helper
def _move_to_scratch(slot: Slot, side: Side) -> None:
    place_in(side, _SLOT_MEMORY.scratch, side.address - slot.pinned + slot.scratch)


@helper
def _point_at_scratch(slot: Slot, packs: bool, unpacks: bool) -> None:
    for number in range(slot.chunks):
        if packs:
            _move_to_scratch(slot, slot.legs.packs[number].dst)
        if unpacks:
            _move_to_scratch(slot, slot.legs.unpacks[number].src)


@helper
def _hop(gpu: Gpu, slot: Slot, feed: _Feed) -> bool:
    hop = local(BlockBuilder)
    begin(hop, _aligned(slot.nbytes))
    place_in(hop.block.dst, _SLOT_MEMORY.pinned, slot.pinned)
    place_in(hop.block.src, _SLOT_MEMORY.pinned, slot.pinned)
    _move_to_scratch(slot, hop.block.dst if feed.is_upload else hop.block.src)
    return enqueue(gpu, hop.block, 1, slot.stream, feed.policy)


@helper
def _wants_hop(ring: Ring, slot: Slot, gpu_legs: Block) -> bool:
    wasteful = 0
    for number in range(slot.chunks):
        wasteful += wasteful_bytes(gpu_legs[number])
    return wasteful >= TUNING.wasteful_bytes and has_scratch(ring, slot)


@compiled
def _start_slot(gpu: Gpu, ring: Ring, slot: Slot, feed: _Feed, turn: int) -> bool:
    """Deal chunks into a free slot, pack them if that is the threads' part, and queue the GPU's part."""
    slot.by_gpu_alone = feed.by_gpu_alone and has_scratch(ring, slot)
    _deal(slot, feed)
    packs, unpacks, count, policy = slot.legs.packs[0], slot.legs.unpacks[0], slot.chunks, feed.policy
    hops = not slot.by_gpu_alone and _wants_hop(ring, slot, unpacks if feed.is_upload else packs)
    # A second stream fills the gaps between slots. Plain downloads do without, so that they arrive in order.
    slot.stream = stream = ring.streams[turn % 2 if hops or feed.is_upload or slot.by_gpu_alone else 0]

    if slot.by_gpu_alone:
        _point_at_scratch(slot, True, True)
        started = enqueue(gpu, packs, count, stream, policy) and enqueue(gpu, unpacks, count, stream, policy)
    elif feed.is_upload:
        _point_at_scratch(slot, False, hops)
        move(packs, count, False, False)
        started = (not hops or _hop(gpu, slot, feed)) and enqueue(gpu, unpacks, count, stream, policy)
    else:
        _point_at_scratch(slot, hops, False)
        started = enqueue(gpu, packs, count, stream, policy) and (not hops or _hop(gpu, slot, feed))
    slot.has_event = feed.number < feed.count  # for the last slot, waiting for its stream will do
    return started and (not slot.has_event or ok(driver.cuEventRecord(slot.event, stream), "cuEventRecord"))


@helper
def _finish_slot(slot: Slot, feed: _Feed) -> bool:
    if slot.has_event:
        arrived = ok(driver.cuEventSynchronize(slot.event), "cuEventSynchronize")
    else:
        arrived = finish(slot.stream, True)
    if arrived and not (feed.is_upload or slot.by_gpu_alone):
        move(slot.legs.unpacks[0], slot.chunks, feed.streaming, False)
    return arrived


@helper
def _run_ring(gpu: Gpu, ring: Ring, feed: _Feed) -> int:
    """Copy until the feed is empty or the turn is over, and leave no slot in flight."""
    started = finished = 0
    while True:
        is_turn_over = started >= _SLOTS_IN_A_TURN and atomic_load(ring.waiting) != 0
        if feed.number < feed.count and started - finished < RING_SLOTS and not is_turn_over:
            slot = ring.slots[started % RING_SLOTS]
            if not is_ready(ring, slot):
                return DECLINED
            if not _start_slot(gpu, ring, slot, feed, started):
                return FAILED
            started += 1
        elif finished == started:
            return DONE
        elif _finish_slot(ring.slots[finished % RING_SLOTS], feed):
            finished += 1
        else:
            return FAILED


@helper
def _ring_for(gpu: Gpu, feed: _Feed) -> Ring:
    """Each direction has a ring for brief copies and one for long ones, so a brief one never waits long."""
    is_brief = feed.slot_bytes <= SMALL_SLOT_BYTES
    ring = gpu.rings[2 * feed.is_upload + is_brief]
    ring.slot_bytes = SMALL_SLOT_BYTES if is_brief else SLOT_BYTES
    return ring


@compiled
def copy_staged(gpu: Gpu, blocks: Block, count: int, by_gpu_alone: bool, policy: ExecutionPolicy) -> int:
    """Copy between the host and `gpu`, in one direction. It declines if there is no memory for the ring."""
    nbytes = 0
    for number in range(count):
        nbytes += packed_size(blocks[number].layout) + _CHUNK_ALIGNMENT
    feed = local(_Feed)
    feed.policy, feed.is_upload, feed.by_gpu_alone = policy, blocks.src.region.ordinal == HOST, by_gpu_alone
    feed.streaming = nbytes >= HOST_TUNING.streaming_bytes
    feed.slot_bytes = min(max(ceil_div(nbytes, TUNING.chunks), TUNING.smallest_chunk), SLOT_BYTES)
    feed.blocks, feed.count, feed.number = blocks, count, -1
    _open_next(feed)

    ring, outcome = _ring_for(gpu, feed), DONE
    while outcome == DONE and feed.number < feed.count:
        await_turn(ring)
        outcome = _run_ring(gpu, ring, feed)
        if outcome != DONE:  # slots may still be in flight, and the next copy would overwrite them
            for number in range(2):
                if ring.streams[number]:
                    finish(ring.streams[number], False)
        libc.pthread_mutex_unlock(ring.mutex)
    return outcome
