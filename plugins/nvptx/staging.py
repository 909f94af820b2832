"""The `staged` route: chunks cross the bus through a ring of pinned slots.

Threads pack one chunk while the GPU scatters those before it, or the reverse. A chunk keeps the host's
axis order, so that any transposing falls to the GPU, and only the block's own bytes cross the bus. Each
chunk makes up to three moves:

    host array <-- host leg --> pinned slot <-- hop --> scratch <-- GPU leg --> device array

The hop is there only when the GPU leg would use the bus badly; otherwise that leg works on the pinned slot.
When the host array is itself pinned and in order, the GPU does the host leg too, straight to the scratch.
"""

from offload.core.boxes import Split, ceil_div, packed_size, plan_split, take_box, via_buffer
from offload.core.contract import DECLINED, DONE, FAILED
from offload.core.mover import move
from offload.core.transfer import (
    HOST,
    Side,
    Transfer,
    clone_into,
    normalise,
    place,
    set_row,
)
from offload.core.tuning import HOST_TUNING
from offload.native import Struct, address_of, at, compiled, helper, libc, local

from . import driver
from .driver import ok
from .gpus import Gpu, finish
from .launch import enqueue
from .pointers import DEVICE, RING_SLOT
from .ring import MAX_PARTS, RING_SLOTS, SLOT_BYTES, Ring, Slot, has_scratch, is_ready
from .routes import wasteful_bytes
from .tuning import TUNING

_PART_ALIGNMENT = 128


class _Feed(Struct):
    """Cuts Transfers into boxes, and deals them out chunk by chunk."""

    is_upload: bool
    by_gpu_alone: bool
    streaming: bool
    chunk_bytes: int
    transfers: int
    count: int
    number: int  # of the Transfer that `current` came from
    box_number: int
    current: Transfer
    split: Split


@helper
def _open_next(feed: _Feed) -> None:
    feed.number += 1
    feed.box_number = 0
    if feed.number < feed.count:
        current = feed.current
        clone_into(current, at(Transfer, feed.transfers)[feed.number])
        host = current.src if feed.is_upload else current.dst
        normalise(current, host)
        plan_split(feed.split, current, host, feed.chunk_bytes)


@helper
def _aligned(nbytes: int) -> int:
    return ceil_div(nbytes, _PART_ALIGNMENT) * _PART_ALIGNMENT


@helper
def _packs(slot: Slot) -> Transfer:
    return at(Transfer, slot.legs)


@helper
def _unpacks(slot: Slot) -> Transfer:
    return at(Transfer, slot.legs)[MAX_PARTS]


@helper
def _deal(slot: Slot, feed: _Feed) -> None:
    slot.parts = slot.nbytes = 0
    box = local(Transfer)
    while feed.number < feed.count and slot.parts < MAX_PARTS:
        take_box(box, feed.current, feed.split, feed.box_number)
        start = _aligned(slot.nbytes)
        if slot.parts and start + packed_size(box) > feed.chunk_bytes:
            return
        pack, unpack = _packs(slot)[slot.parts], _unpacks(slot)[slot.parts]
        via_buffer(pack, unpack, box, HOST, slot.pinned + start)
        pack.dst.memory = unpack.src.memory = RING_SLOT
        slot.parts, slot.nbytes = slot.parts + 1, start + packed_size(box)
        feed.box_number += 1
        if feed.box_number == feed.split.count:
            _open_next(feed)


@helper
def _move_to_scratch(slot: Slot, side: Side) -> None:
    side.origin, side.memory = side.origin + slot.scratch - slot.pinned, DEVICE


@helper
def _point_at_scratch(slot: Slot, packs: bool, unpacks: bool) -> None:
    for number in range(slot.parts):
        if packs:
            _move_to_scratch(slot, _packs(slot)[number].dst)
        if unpacks:
            _move_to_scratch(slot, _unpacks(slot)[number].src)


@helper
def _hop(gpu: Gpu, slot: Slot, is_upload: bool) -> bool:
    hop = local(Transfer)
    place(hop.dst, HOST, slot.pinned)
    place(hop.src, HOST, slot.pinned)
    hop.dst.memory = hop.src.memory = RING_SLOT
    _move_to_scratch(slot, hop.dst if is_upload else hop.src)
    set_row(hop, _aligned(slot.nbytes))
    hop.is_queued = _packs(slot).is_queued
    return enqueue(gpu, hop, 1, slot.stream)


@helper
def _wants_hop(slot: Slot, gpu_legs: Transfer) -> bool:
    wasteful = 0
    for number in range(slot.parts):
        wasteful += wasteful_bytes(gpu_legs[number])
    return wasteful >= TUNING.wasteful_bytes and has_scratch(slot)


@compiled
def _start_chunk(gpu: Gpu, ring: Ring, slot: Slot, feed: _Feed, turn: int) -> bool:
    """Deal a chunk into a free slot, pack it if that is the threads' part, and queue the GPU's part."""
    slot.by_gpu_alone = feed.by_gpu_alone and has_scratch(slot)
    _deal(slot, feed)
    packs, unpacks, is_upload = _packs(slot), _unpacks(slot), feed.is_upload
    hops = not slot.by_gpu_alone and _wants_hop(slot, unpacks if is_upload else packs)
    # A second stream fills the gaps between chunks. Plain downloads do without, to arrive in order.
    slot.stream = stream = ring.streams[turn % 2 if hops or is_upload or slot.by_gpu_alone else 0]

    if slot.by_gpu_alone:
        _point_at_scratch(slot, True, True)
        started = enqueue(gpu, packs, slot.parts, stream) and enqueue(gpu, unpacks, slot.parts, stream)
    elif is_upload:
        _point_at_scratch(slot, False, hops)
        move(packs, slot.parts, False, False)
        started = not hops or _hop(gpu, slot, True)
        started = started and enqueue(gpu, unpacks, slot.parts, stream)
    else:
        _point_at_scratch(slot, hops, False)
        started = enqueue(gpu, packs, slot.parts, stream)
        started = started and (not hops or _hop(gpu, slot, False))
    slot.has_event = feed.number < feed.count  # for the last chunk, its stream will do
    return started and (not slot.has_event or ok(driver.cuEventRecord(slot.event, stream), "cuEventRecord"))


@helper
def _finish_chunk(slot: Slot, feed: _Feed) -> bool:
    if slot.has_event:
        arrived = ok(driver.cuEventSynchronize(slot.event), "cuEventSynchronize")
    else:
        arrived = finish(slot.stream, True)
    if arrived and not (feed.is_upload or slot.by_gpu_alone):
        move(_unpacks(slot), slot.parts, feed.streaming, False)
    return arrived


@helper
def _run_ring(gpu: Gpu, ring: Ring, feed: _Feed) -> int:
    started = finished = 0
    while finished < started or feed.number < feed.count:
        if feed.number < feed.count and started - finished < RING_SLOTS:
            slot = ring.slots[started % RING_SLOTS]
            if not is_ready(ring, slot):
                return DECLINED
            if not _start_chunk(gpu, ring, slot, feed, started):
                return FAILED
            started += 1
        else:
            if not _finish_chunk(ring.slots[finished % RING_SLOTS], feed):
                return FAILED
            finished += 1
    return DONE


@compiled
def copy_staged(gpu: Gpu, transfers: Transfer, count: int, by_gpu_alone: bool) -> int:
    """Copy between the host and `gpu`, in one direction. It declines if there is no memory for the ring."""
    nbytes = 0
    for number in range(count):
        nbytes += packed_size(transfers[number]) + _PART_ALIGNMENT
    feed = local(_Feed)
    feed.is_upload, feed.by_gpu_alone = transfers.src.ordinal == HOST, by_gpu_alone
    feed.streaming = nbytes >= HOST_TUNING.streaming_bytes
    chunk_bytes = max(ceil_div(nbytes, TUNING.chunks), TUNING.smallest_chunk)
    feed.chunk_bytes = min(chunk_bytes, SLOT_BYTES)
    feed.transfers, feed.count, feed.number = address_of(transfers), count, -1
    _open_next(feed)

    ring = gpu.upload if feed.is_upload else gpu.download
    libc.pthread_mutex_lock(ring.mutex)
    outcome = _run_ring(gpu, ring, feed)
    if outcome != DONE:  # chunks may still be in flight
        for number in range(2):
            finish(ring.streams[number], False)
    libc.pthread_mutex_unlock(ring.mutex)
    return outcome
